"""Prometheus counters. Workers count in shared memory, and the API server reads it at a scrape.

With several API servers, as data parallelism has by default, vLLM serves only what is in the files
of Prometheus's multiprocess mode. Workers then count there too.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
from prometheus_client import REGISTRY, values
from prometheus_client.core import CounterMetricFamily

from graph_backend import _workspace
from graph_backend._errors import writing_to

_MEANINGS = {
    "hits": "Graphs loaded from the cache.",
    "misses": "Graphs that were not in the cache.",
    "padded_rows": "Rows added to fill a bucket.",
    "eager_decode_steps": "Decode steps that ran without a graph.",
}
_STEPS = "Decode steps that ran in a bucket's graph."


class Counters:
    """One rank's row: the counters above, then the steps of each bucket."""

    def __init__(self, path: str | None, batch_sizes: Sequence[int], rank: int) -> None:
        names: list[str | int] = [*_MEANINGS, *batch_sizes]
        self._columns = {name: at for at, name in enumerate(names)}
        self._row: Any = numpy.zeros(width := len(self._columns), numpy.int64)
        # A rank on another machine has no such file, and one that was added later has no row.
        if path and os.path.exists(path) and os.path.getsize(path) > rank * width * 8:
            self._row = numpy.memmap(path, numpy.int64, "r+", rank * width * 8, (width,))

    def read(self) -> dict[Any, int]:
        return dict(zip(self._columns, self._row.tolist(), strict=True))


class WorkerCounters(Counters):
    def __init__(self, path: str | None, batch_sizes: Sequence[int], rank: int) -> None:
        super().__init__(path, batch_sizes, rank)
        self._in_files: dict[str | int, Any] = {}
        if os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
            # Asked for by name: a forked worker has imported the library before that was set.
            value = values.MultiProcessValue(lambda: f"ascend-graph-{os.getpid()}")
            self._in_files = {each: _in_file(value, each, rank) for each in self._columns}

    def add(self, counter: str | int, amount: int = 1) -> None:
        self._row[self._columns[counter]] += amount
        if self._in_files:
            self._in_files[counter].inc(amount)


def _in_file(value: Any, counter: str | int, rank: int) -> Any:
    labels = {"rank": str(rank)}
    if isinstance(counter, str):
        name, meaning = f"ascend_graph_{counter}", _MEANINGS[counter]
    else:
        name, meaning, labels["bucket"] = "ascend_graph_steps", _STEPS, str(counter)
    return value("counter", name, f"{name}_total", list(labels), list(labels.values()), meaning)


class _Collector:
    ranks: Sequence[Counters] = ()
    folder: _workspace.Workspace

    def collect(self) -> Iterator[CounterMetricFamily]:
        rows = [counters.read() for counters in self.ranks]
        for name, meaning in _MEANINGS.items():
            family = CounterMetricFamily(f"ascend_graph_{name}", meaning, labels=["rank"])
            for rank, row in enumerate(rows):
                family.add_metric([str(rank)], row.pop(name))
            yield family
        family = CounterMetricFamily("ascend_graph_steps", _STEPS, labels=["rank", "bucket"])
        for rank, row in enumerate(rows):
            for bucket, steps in row.items():
                family.add_metric([str(rank), str(bucket)], steps)
        yield family


_collector = _Collector()


def publish(batch_sizes: Sequence[int], ranks: int) -> str:
    """Serve a new set of counters from this process. Returns the path that workers open."""
    memory = _workspace.MEMORY if os.access(_workspace.MEMORY, os.W_OK) else None
    _collector.folder = _workspace.Workspace(memory)
    path = _collector.folder.path / "counters"
    with writing_to(path):
        path.write_bytes(bytes(ranks * (len(_MEANINGS) + len(batch_sizes)) * 8))
    if not _collector.ranks:
        REGISTRY.register(_collector)
    _collector.ranks = [Counters(str(path), batch_sizes, rank) for rank in range(ranks)]
    return str(path)
