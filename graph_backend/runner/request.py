"""What is asked of the runner, and what it answers. Imports no torch."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from graph_backend.settings import parsing as parse


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float
    top_p: float
    seed: int | None
    stop_token_ids: frozenset[int]
    ignore_eos: bool

    @classmethod
    def create(
        cls,
        max_tokens: object,
        temperature: object = 0,
        top_p: object = 1,
        seed: object = None,
        stop_token_ids: Iterable[object] | None = None,
        ignore_eos: object = False,
    ) -> "Sampling":
        return cls(
            parse.integer("max_tokens", max_tokens),
            parse.number("temperature", temperature),
            parse.fraction("top_p", top_p),
            None if seed is None else parse.integer("seed", seed, minimum=0),
            frozenset(parse.integer("a stop token", t, minimum=0) for t in stop_token_ids or ()),
            parse.switch("ignore_eos", ignore_eos),
        )


@dataclass(frozen=True)
class Completion:
    """`token_ids` are the new tokens, the stop token included. `text` leaves that one out."""

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
