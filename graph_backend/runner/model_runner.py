"""`ModelRunner`: the public face of the engine."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from graph_backend._errors import InputError
from graph_backend.runner.engine import Engine
from graph_backend.runner.request import Completion, Sampling
from graph_backend.settings import load, parse_options


class ModelRunner:
    """Generates text with a transformers model, from a hub name or a folder.

    `additional_config={"enable_graph_mode": True}` serves decode steps from cached graphs.
    `options` are those of `graph-cache warm`, such as `max_num_seqs`: see docs/settings.md.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        additional_config: Mapping[str, Any] | str | None = None,
        **options: Any,
    ) -> None:
        given = {"model": model, "additional_config": additional_config, **options}
        self._engine = Engine(load(parse_options(given) | {"graph_mode_by_default": False}))
        self._engine.load()
        self._engine.prepare()

    def generate(
        self,
        prompts: str | Iterable[str | Sequence[int]],
        max_tokens: int = 16,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_token_ids: Iterable[int] | None = None,
        ignore_eos: bool = False,
        chat: bool = False,
    ) -> list[Completion]:
        """One result a prompt, in order. A prompt is text or token ids. Greedy by default."""
        sampling = Sampling.create(max_tokens, temperature, top_p, seed, stop_token_ids, ignore_eos)
        if not isinstance(prompts, Iterable):
            raise InputError(f"prompts is {prompts!r:.60}; pass a list of texts")
        listed = [prompts] if isinstance(prompts, str) else list(prompts)
        return self._engine.generate(self._engine.encode(listed, chat=chat), sampling)
