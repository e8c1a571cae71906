"""Counts what this process has done with graphs, for `stats()`."""

import itertools
from collections import Counter
from typing import Literal, get_args

Event = Literal[
    "hits",
    "misses",
    "compiles",
    "traces",
    "pieces_compiled",
    "pieces_reused",
    "damaged",
    "eager_calls",
]

_counts = Counter[str](dict.fromkeys(get_args(Event), 0))


def count(event: Event, times: int = 1) -> None:
    # One native call needs no lock, which an interrupt or a fork could leave held.
    _counts.update(itertools.repeat(event, times))


def stats() -> dict[str, int]:
    """Returns the counts of this process.

    `hits`, `misses` and `compiles` count graphs. `traces` counts passes through a model's Python,
    `pieces_compiled` and `pieces_reused` the distinct parts of the graphs that were built,
    `damaged` the entries that were set aside, and `eager_calls` the calls that ran without a graph.
    """
    return dict(_counts)
