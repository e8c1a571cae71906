"""Finding a model's entries in the cache, and saying why one is not there."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from graph_backend import _versions, devices
from graph_backend._counters import count
from graph_backend._log import logger, tell
from graph_backend.cache import harmless
from graph_backend.cache.explain import Difference, Explanation, explain
from graph_backend.cache.key import GraphKey
from graph_backend.cache.kinds.graph import GraphFiles, GraphRecord
from graph_backend.cache.layered import COMPARED_AT_A_MISS, Cache
from graph_backend.compilers import registry
from graph_backend.compilers.base import Compiler
from graph_backend.graphs.build.specialize import graph_digest
from graph_backend.graphs.build.trace import Traces
from graph_backend.graphs.key.ingredients import Keys
from graph_backend.graphs.key.snapshot import ModelSnapshot
from graph_backend.graphs.shapes import predicate
from graph_backend.graphs.spec import GraphSpec
from graph_backend.settings import Settings, from_variable

Status = Literal["hit", "compiled", "miss"]


@dataclass(frozen=True)
class GraphReport:
    batch_size: int
    id: str | None
    status: Status
    compiler: str

    @classmethod
    def of(cls, record: GraphRecord, status: Status) -> "GraphReport":
        return cls(record.batch_size, record.id, status, record.compiler)


class Lookup:
    """Runs no stored code, apart from a dynamic graph's conditions."""

    def __init__(self, spec: GraphSpec, settings: Settings, cache: Cache) -> None:
        _versions.warn_if_untested("torch", torch.__version__)
        spec = replace(spec, label=harmless.label(spec.label))
        self.spec, self.cache, self._settings = spec, cache, settings
        self.snapshot = ModelSnapshot(spec.model, spec.exemptions)
        tensors = [*spec.example_of(spec.buckets[0]).tensors, *self.snapshot.tensors.values()]
        self.device = [*devices.accelerators(tensors), devices.CPU][0]
        self.traces = Traces(spec, self.snapshot, self.device.type)
        self.compilers = registry.candidates(settings, self.device.type)
        with devices.selected(self.device):
            self.keys = Keys(spec, self.snapshot, self.device.type)

    def key(self, size: int) -> GraphKey:
        """The one that a new entry gets."""
        return self.keys.of(size, self.compilers[-1])

    def find(self, size: int) -> tuple[GraphFiles, Compiler] | None:
        """The remote is asked last, and a trace is made only where no description holds."""
        for stores in (self.cache.local, self.cache.remote()):
            stores = list(stores)
            found = [
                (stored, compiler)
                for compiler in self.compilers
                for stored in self.cache.find(
                    GraphRecord, self.keys.of(size, compiler).digest, stores
                )
            ]
            for holds in (self._holds_by_reads, self._holds_by_trace):
                for stored, compiler in found:
                    if holds(stored.record) and (files := self.cache.load(stored)):
                        return GraphFiles(stored.record, files), compiler
        return None

    def check(self) -> tuple[list[GraphReport], list[dict[str, Any]]]:
        """What a start would find, and the reason for each miss."""
        reports = []
        for size in self.spec.buckets:
            if found := self.find(size):
                reports.append(GraphReport.of(found[0].record, "hit"))
            else:
                reports.append(GraphReport(size, None, "miss", self.compilers[-1].name))
        missing = [report.batch_size for report in reports if report.status == "miss"]
        reasons = self._explain(missing) if missing else {}
        return reports, [{"batch_size": size, **why.report()} for size, why in reasons.items()]

    def report_misses(self, sizes: Sequence[int]) -> None:
        count("misses", len(sizes))
        is_asked_for = from_variable("log_misses") or self._settings.no_compile
        if is_asked_for or logger.isEnabledFor(logging.INFO):
            explained = self._explain(sizes, COMPARED_AT_A_MISS)
            by_reason = defaultdict(list)
            for size, why in explained.items():
                by_reason[why.reason].append(size)
            for alike in by_reason.values():
                where = self.spec.buckets_text(alike)
                tell(f"miss for {self.spec.label} at {where}: {explained[alike[0]]}")

    def _holds_for_sizes(self, record: GraphRecord) -> bool:
        dynamic, calling = self.spec.dynamic_of(record.batch_size), record.calling
        return not dynamic or predicate(calling.symbols, calling.conditions)(*dynamic.sizes)

    def _holds_by_reads(self, record: GraphRecord) -> bool:
        if not self._holds_for_sizes(record):
            return False
        return not record.traced_graph and not self.snapshot.differences(record.reads)

    def _holds_by_trace(self, record: GraphRecord) -> bool:
        if not (record.traced_graph and self._holds_for_sizes(record)):
            return False
        size = record.batch_size
        if graph_digest(self.traces.for_size(size), size) == record.traced_graph:
            return True
        # One row's entry may have been built from a trace of its own.
        return size == 1 and graph_digest(self.traces.at(1), 1) == record.traced_graph

    def _explain(self, sizes: Sequence[int], limit: int | None = None) -> dict[int, Explanation]:
        """`limit` bounds the number of entries that are compared."""
        records = self.cache.recent(GraphRecord, limit)
        return {size: self._explain_one(size, records) for size in sizes}

    def _explain_one(self, size: int, records: Sequence[GraphRecord]) -> Explanation:
        ingredients = self.key(size).ingredients
        why = explain(ingredients, self.spec.settings, records, self.snapshot.differences)
        nearest, dynamic = why.nearest, self.spec.dynamic_of(size)
        if dynamic and isinstance(nearest, GraphRecord) and not why.differences:
            symbols = dynamic.shapes.symbols
            for condition in nearest.calling.conditions:
                if not predicate(symbols, [condition])(*dynamic.sizes):
                    return Explanation(nearest, [Difference(condition, "true", "false")])
        return why
