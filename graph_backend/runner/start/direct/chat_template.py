"""A record has only the digest of a chat template, since that may hold a private system prompt."""

import json
from collections.abc import Iterator

from graph_backend.cache.key import digest
from graph_backend.runner.start.base import NotDirectError
from graph_backend.runner.start.checkpoint_files import CheckpointFiles


def all_in(files: CheckpointFiles) -> Iterator[str]:
    """Each text that transformers may have taken as the template."""
    for name in files.stamps:
        path = files.folder / name
        if name.endswith(".jinja"):
            yield path.read_text(encoding="utf-8")
        elif name in ("tokenizer_config.json", "chat_template.json"):
            stated = json.loads(path.read_bytes()).get("chat_template") or []
            if isinstance(stated, list):
                yield from (each["template"] for each in stated)
            else:
                yield from stated.values() if isinstance(stated, dict) else [stated]


def find(files: CheckpointFiles, wanted: str | None) -> str | None:
    """The template with this digest."""
    template = wanted and next((each for each in all_in(files) if digest(each) == wanted), None)
    if wanted and not template:
        raise NotDirectError("the chat template changed during the start")
    return template
