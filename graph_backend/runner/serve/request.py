"""What is asked of the runner, and what it answers. Imports no torch."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

from graph_backend._errors import SettingError
from graph_backend.settings import parsing as parse

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    """Follows vLLM's `SamplingParams`. A `top_k` under 1 is off, and `logprobs` of -1 are all."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float
    seed: int | None
    stop: tuple[str, ...]
    stop_token_ids: frozenset[int]
    ignore_eos: bool
    logprobs: int | None

    @classmethod
    def for_prompts(
        cls,
        count: int,
        max_tokens: object,
        *,
        temperature: object = 0,
        top_p: object = 1,
        top_k: object = 0,
        repetition_penalty: object = 1,
        seed: object = None,
        stop: object = None,
        stop_token_ids: object = None,
        ignore_eos: object = False,
        logprobs: object = None,
    ) -> list["Sampling"]:
        """`max_tokens` and `seed` are each one value for all, or a list with one for each."""
        stop_tokens = (parse.integer("a stop token", t, minimum=0) for t in _listed(stop_token_ids))
        shared = cls(
            max_tokens=1,
            temperature=parse.number("temperature", temperature),
            top_p=parse.fraction("top_p", top_p),
            top_k=parse.integer("top_k", top_k, minimum=-1),
            repetition_penalty=parse.positive("repetition_penalty", repetition_penalty),
            seed=None,
            stop=tuple(parse.text("a stop string", each) for each in _listed(stop)),
            stop_token_ids=frozenset(stop_tokens),
            ignore_eos=parse.switch("ignore_eos", ignore_eos),
            logprobs=None if logprobs is None else parse.integer("logprobs", logprobs, minimum=-1),
        )
        limits = _for_each("max_tokens", max_tokens, count)
        return [
            replace(
                shared,
                max_tokens=parse.integer("max_tokens", limit),
                seed=None if its_seed is None else parse.integer("seed", its_seed, minimum=0),
            )
            for limit, its_seed in zip(limits, _for_each("seed", seed, count), strict=True)
        ]


@dataclass(frozen=True)
class Logprob:
    """A token's log probability before any penalty or temperature. The likeliest has `rank` 1."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True)
class Completion:
    """`token_ids` are the new tokens, the stop token included. `text` leaves out what stopped it.

    In a stream, each part holds only what is new, and only the last has a `finish_reason`.
    """

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None
    prompt_tokens: int = 0
    logprobs: list[dict[int, Logprob]] | None = None  # by token id, for each new token


def _is_list(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0
    return isinstance(value, Iterable) and not is_scalar


def _listed(value: Any) -> list[Any]:
    if _is_list(value):
        return list(value)
    return [] if value is None else [value]


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    values = list(value) if _is_list(value) else [value] * count
    if len(values) != count:
        raise SettingError(
            f"{name} has {len(values)} values for {count} prompts; give one for each, or one number"
        )
    return values
