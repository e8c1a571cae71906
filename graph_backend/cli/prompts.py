"""A prompts file: a text on each line, or a JSON object if the name ends in .jsonl."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from graph_backend._errors import InputError, SettingError
from graph_backend._log import warn_once
from graph_backend.runner.serve.text import checked_message
from graph_backend.settings import text_file

MAX_PROMPTS_BYTES = 64 * 2**20
_KEYS = ("prompt", "messages", "id")
_KEYS_SHOWN = 8
_FIX = 'write one JSON object on each line, with "prompt" or "messages"'

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class GivenPrompt:
    content: str | Messages
    id: str | int | float | None = None
    place: str | None = None  # of a JSON line, for errors

    def with_system(self, system: str | None) -> str | Messages:
        """A conversation that has a system message keeps its own."""
        content = self.content
        if system is None:
            return content
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        if any(message["role"] == "system" for message in messages):
            return messages
        return [{"role": "system", "content": system}, *messages]


def read_prompts(path: str) -> list[GivenPrompt]:
    lines = dict(_numbered_lines(path))
    if not path.lower().endswith(".jsonl"):
        if lines and _is_json_prompt(next(iter(lines.values()))):
            warn_once(f"each line of {path} is taken as text; for JSON lines, name it *.jsonl")
        return list(map(GivenPrompt, lines.values()))
    prompts, keys = [], dict[str, Any]()
    for number, line in lines.items():
        place = f"line {number} of {path}"
        try:
            fields = _fields(line)
            prompts.append(GivenPrompt(_content(fields), _id(fields), place))
        except InputError as error:
            raise SettingError(f"{place}: {error}") from error
        keys |= fields
    if unused := [f"{key!r:.40}" for key in keys if key not in _KEYS]:
        shown = ", ".join(unused[:_KEYS_SHOWN]) + ", ..." * (len(unused) > _KEYS_SHOWN)
        warn_once(f"ignoring {shown} in {path}; only 'prompt', 'messages' and 'id' are read")
    return prompts


def _numbered_lines(path: str) -> Iterator[tuple[int, str]]:
    # Not by `splitlines`, which also splits at characters that a JSON string may hold.
    lines = text_file.read("the prompts file", path, MAX_PROMPTS_BYTES).split("\n")
    for number, line in enumerate(lines, 1):
        if line.strip("\ufeff").strip():
            yield number, line.lstrip("\ufeff")  # files that were joined have a mark each


def _is_json_prompt(line: str) -> bool:
    try:
        return bool(_content(_fields(line)))
    except InputError:
        return False


def _fields(line: str) -> dict[str, Any]:
    """Leaves out those that are null, which is how a table's export writes an empty cell."""
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise InputError(f"column {error.colno} is not JSON ({error.msg}); {_FIX}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"it has too long a number, or is nested too deeply; {_FIX}") from error
    if not isinstance(value, dict):
        raise InputError(f"it is no object; {_FIX}")
    return {key: each for key, each in value.items() if each is not None}


def _content(fields: dict[str, Any]) -> str | Messages:
    if ("prompt" in fields) == ("messages" in fields):
        has = 'both "prompt" and' if "prompt" in fields else 'neither "prompt" nor'
        raise InputError(f'it has {has} "messages"; give one of them')
    content: str | Messages
    if "prompt" in fields:
        content = fields["prompt"]
        if not (isinstance(content, str) and content):
            raise InputError(f'"prompt" is {content!r:.60}; give a text that is not empty')
    elif isinstance(messages := fields["messages"], list) and messages:
        content = list(map(checked_message, messages))
    else:
        raise InputError(f'"messages" is {messages!r:.60}; give a list of one message or more')
    try:
        json.dumps(content, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = error.object[error.start]
        raise InputError(f"{half!a} is half of a character; remove or complete it") from error
    return content


def _id(fields: dict[str, Any]) -> str | int | float | None:
    given = fields.get("id")
    is_number = type(given) is int or (type(given) is float and math.isfinite(given))
    if not (given is None or is_number or isinstance(given, str)):
        raise InputError(f'"id" is {given!r:.60}; give a text or a number')
    return given
