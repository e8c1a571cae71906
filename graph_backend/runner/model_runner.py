"""`ModelRunner`: the public face of the engine."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from graph_backend._errors import InputError
from graph_backend.runner.serve.request import Completion, Sampling
from graph_backend.runner.serve.text import Prompt
from graph_backend.runner.start.start import start
from graph_backend.settings import load, parse_options
from graph_backend.settings import parsing as parse


class ModelRunner:
    """Generates text with a transformers model, from a hub name or a folder.

    `additional_config={"enable_graph_mode": True}` serves every step from cached graphs.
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
        self._engine = start(load(parse_options(given) | {"graph_mode_by_default": False}))

    def generate(
        self,
        prompts: str | Iterable[Prompt],
        max_tokens: int | Sequence[int] = 16,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        repetition_penalty: float = 1.0,
        seed: int | Sequence[int | None] | None = None,
        stop: str | Iterable[str] | None = None,
        stop_token_ids: Iterable[int] | None = None,
        ignore_eos: bool = False,
        logprobs: int | None = None,
        chat: bool = False,
    ) -> list[Completion]:
        """Returns a result for each prompt, which is text, token ids or a list of messages.

        The options are those of vLLM's `SamplingParams`, but greedy by default. `max_tokens` and
        `seed` may be lists, with a value for each prompt.
        """
        if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping):
            raise InputError(f"prompts is {prompts!r:.60}; pass a list of texts or conversations")
        listed: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
        if listed and isinstance(listed[0], Mapping):
            listed = [listed]  # one conversation
        samplings = Sampling.for_prompts(
            len(listed),
            max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            repetition_penalty=repetition_penalty,
            seed=seed,
            stop=stop,
            stop_token_ids=stop_token_ids,
            ignore_eos=ignore_eos,
            logprobs=logprobs,
        )
        encode = self._engine.text.encode
        tokens = [encode(each, f"prompt {at}", chat=chat) for at, each in enumerate(listed, 1)]
        return self._engine.generate(tokens, samplings)

    def stream(
        self, prompt: Prompt, max_tokens: int = 16, *, chat: bool = False, **options: Any
    ) -> Iterator[Completion]:
        """Yields one reply in parts that add up to `generate`'s result, and takes its options.

        A stream that is closed or dropped ends its request.
        """
        parse.refuse_unknown("option", options, [field.name for field in fields(Sampling)])
        [sampling] = Sampling.for_prompts(1, max_tokens, **options)
        tokens = self._engine.text.encode(prompt, "prompt 1", chat=chat)
        return self._engine.stream(tokens, sampling)
