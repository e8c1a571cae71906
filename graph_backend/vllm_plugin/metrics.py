"""Prometheus counters. Workers count in the files of Prometheus's multiprocess mode.

vLLM serves those files itself if PROMETHEUS_MULTIPROC_DIR is set, as it is with several API
servers. Otherwise they are in a folder of ours, which the API server reads at each scrape.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from prometheus_client import REGISTRY, Metric
from prometheus_client.mmap_dict import MmapedDict, mmap_key
from prometheus_client.multiprocess import MultiProcessCollector

from graph_backend import _workspace
from graph_backend._errors import writing_to

_HELP = {
    "hits": "Graphs loaded from the cache.",
    "misses": "Graphs that were not in the cache.",
    "padded_rows": "Rows added to fill a bucket.",
    "eager_decode_steps": "Decode steps that ran without a graph.",
}
_STEPS_HELP = "Decode steps that ran in a bucket's graph."
_BYTES_PER_COUNTER = 256
_served = contextlib.ExitStack()


class _Collector(MultiProcessCollector):  # type: ignore[misc]
    """Reads a folder of its own, which lasts as long as it is registered."""

    def __init__(self) -> None:
        memory = _workspace.MEMORY if os.access(_workspace.MEMORY, os.W_OK) else None
        self.folder = _workspace.Workspace(memory)
        super().__init__(REGISTRY, str(self.folder.path))

    def describe(self) -> list[Metric]:
        """A scrape may ask for counters by name, and no worker has named one yet."""
        return [Metric(f"ascend_graph_{name}", "", "counter") for name in (*_HELP, "steps")]


def serve() -> str:
    """Serves a new engine's counters from this process. Returns the folder for its workers."""
    _served.close()
    _served.callback(REGISTRY.unregister, collector := _Collector())
    return str(collector.folder.path)


class Counters:
    """One rank's counters. The steps of a bucket are counted under its size."""

    def __init__(self, folder: str, buckets: Sequence[int], rank: int) -> None:
        self._buckets = buckets
        self.counts: dict[str | int, int] = dict.fromkeys([*_HELP, *buckets], 0)
        self._keys = {counter: _key(counter, rank) for counter in self.counts}
        folder = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or folder
        path, self._file = Path(folder, f"counter_ascend-graph-{os.getpid()}.db"), None
        if path.parent.exists():  # it does not on another machine
            with writing_to(path):  # now, since a full disk would kill a writer of mapped memory
                path.write_bytes(bytes(_BYTES_PER_COUNTER * len(self.counts)))
            self._file = MmapedDict(path)
        for counter in self.counts:
            self.add(counter, 0)

    def add(self, counter: str | int, amount: int = 1) -> None:
        self.counts[counter] += amount
        if self._file:
            self._file.write_value(self._keys[counter], self.counts[counter], 0)

    def add_step(self, tokens: int, padded: int | None, tokens_per_request: int) -> None:
        """Counts a decode step whose graph ran `padded` tokens, or None if it had no graph."""
        if padded is None or not self._buckets:
            self.add("eager_decode_steps")
            return
        self.add(self.bucket_for(padded / tokens_per_request) or self._buckets[-1])
        self.add("padded_rows", padded - tokens)

    def bucket_for(self, requests: float) -> int | None:
        return next((size for size in self._buckets if size >= requests), None)


def _key(counter: str | int, rank: int) -> str:
    labels = {"rank": str(rank)}
    if isinstance(counter, str):
        name, text = f"ascend_graph_{counter}", _HELP[counter]
    else:
        name, text, labels["bucket"] = "ascend_graph_steps", _STEPS_HELP, str(counter)
    return str(mmap_key(name, f"{name}_total", list(labels), list(labels.values()), text))
