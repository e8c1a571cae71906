"""What this process has done with graphs."""

import threading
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

_counts: dict[str, int] = dict.fromkeys(get_args(Event), 0)
_lock = threading.Lock()


def count(event: Event, times: int = 1) -> None:
    with _lock:
        _counts[event] += times


def stats() -> dict[str, int]:
    """Counts for this process.

    `hits`, `misses` and `compiles` count graphs. `traces` counts passes through a model's Python,
    `pieces_compiled` and `pieces_reused` the distinct parts of the graphs that were built,
    `damaged` the entries that were set aside, and `eager_calls` the calls that ran without a graph.
    """
    with _lock:
        return dict(_counts)
