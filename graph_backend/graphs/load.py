"""The one way from stored entries to graphs that serve. Each is run once before it is trusted."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graph_backend._counters import count
from graph_backend._errors import InputError, is_out_of_resources, summary
from graph_backend._log import warn_once
from graph_backend.cache.kinds.graph import GraphFiles, GraphRecord
from graph_backend.cache.layered import Cache
from graph_backend.cache.store import Stored
from graph_backend.compilers.base import Compiler
from graph_backend.graphs import strings
from graph_backend.graphs.build.verify import Verifier
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.key.snapshot import ModelSnapshot
from graph_backend.graphs.lookup import GraphReport, Lookup, Status
from graph_backend.graphs.spec import DYNAMIC, GraphSpec

Progress = Callable[[GraphReport], None]


@dataclass(frozen=True)
class LoadedGraphs:
    """One model's graphs, with the tensors that they run on."""

    spec: GraphSpec
    tensors: Mapping[str, torch.Tensor]  # the graphs' weights and state, by path
    snapshot: ModelSnapshot | None  # None where no model was built
    device: torch.device
    graphs: dict[int, Graph] = field(default_factory=dict)  # by batch size, as `statuses`
    statuses: dict[int, Status] = field(default_factory=dict)
    output_trees: dict[str, Any] = field(default_factory=dict)  # by `output_form`
    reads: dict[str, str] = field(default_factory=dict)

    @property
    def reports(self) -> list[GraphReport]:
        return [
            GraphReport.of(self.graphs[size].record, self.statuses[size])
            for size in sorted(self.graphs)
        ]


class Loader(abc.ABC):
    """Finds, loads, checks and counts. A subclass says where entries are, and what checks them."""

    def __init__(self, loaded: LoadedGraphs, cache: Cache, progress: Progress | None) -> None:
        self._loaded, self._cache, self._progress = loaded, cache, progress

    def load_cached(self) -> list[int]:
        """Returns the batch sizes that are still missing."""
        failed = self._load(self._missing())
        while failed:
            # Another layer, or the remote, may have a sound entry, or a copy of the bad one.
            failed = self._load(failed, compare_each=True)
        self._cache.apply_size_limit()
        return self._missing()

    def finish(self) -> LoadedGraphs:
        """Adds this start to the cache's statistics."""
        graphs, statuses = self._loaded.graphs, self._loaded.statuses
        hits = [graph for size, graph in graphs.items() if statuses[size] == "hit"]
        saved = sum(graph.record.compile_seconds for graph in hits)
        self._cache.count_use(self._loaded.spec.label, len(hits), len(graphs) - len(hits), saved)
        self._cache.add_aliases((graph.record for graph in hits), self._loaded.spec.label)
        self._cache.push([each.record for size, each in graphs.items() if statuses[size] != "hit"])
        return self._loaded

    @abc.abstractmethod
    def _find(self, size: int) -> tuple[GraphFiles, Compiler] | None:
        """Returns an entry for this batch size that has not been rejected."""

    @abc.abstractmethod
    def _warm_up(self, graph: Graph) -> None:
        """Runs the graph once."""

    @abc.abstractmethod
    def _compare(self, graph: Graph) -> Any:
        """Raises if the graph's result is wrong, and returns the structure of that result."""

    @abc.abstractmethod
    def _reject(self, record: GraphRecord, reason: str) -> None:
        """Deals with an entry that could not be loaded, or has failed its check."""

    def _strings(self, entry: GraphFiles) -> Mapping[str, str]:
        """Returns the strings that the entry's program knows only by their hashes."""
        return {}

    def _graph(self, entry: GraphFiles, compiler: Compiler) -> Graph:
        return Graph(entry, compiler, self._loaded.device, self._strings(entry))

    def _missing(self) -> list[int]:
        return [size for size in self._loaded.spec.buckets if size not in self._loaded.graphs]

    def _load(self, sizes: Sequence[int], *, compare_each: bool = False) -> list[int]:
        """Serves each entry that passes, and returns the sizes of those that failed."""
        failed: list[int] = []
        graphs: dict[int, Graph] = {}
        # Eager is quickest on few rows, but one row would not show how rows affect each other.
        to_compare = sorted(sizes, key=lambda size: (size <= 1, size))
        # Largest first, so that smaller graphs fit into the device memory that it has taken.
        for size in sorted(sizes, reverse=True):
            if found := self._find(size):
                entry, compiler = found
                with self._noting_failure(entry.record, failed):
                    graph = self._graph(entry, compiler)
                    if size > to_compare[0]:
                        self._warm_up(graph)
                    graphs[size] = graph
        for size in filter(graphs.__contains__, to_compare):
            graph, trees = graphs[size], self._loaded.output_trees
            with self._noting_failure(graph.record, failed):
                # One comparison finds a change that neither the key nor the reads caught. It also
                # gives the result's structure, which could not be stored without pickling classes.
                if compare_each or graph.calling.output_form not in trees:
                    trees[graph.calling.output_form] = self._compare(graph)
                elif size <= to_compare[0]:
                    self._warm_up(graph)
        for size in to_compare:
            if size in graphs and size not in failed:
                self._serve(graphs[size], "hit")
        return failed

    @contextlib.contextmanager
    def _noting_failure(self, record: GraphRecord, failed: list[int]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_resources(error):
                raise
            self._reject(record, summary(error))
            failed.append(record.batch_size)

    def _serve(self, graph: Graph, status: Status) -> None:
        record, loaded = graph.record, self._loaded
        if calls := graph.calling.between_graphs:
            warn_once(
                f"{loaded.spec.label} is split into several graphs, which is slower: "
                f"{record.compiler} cannot take {'; '.join(calls)}"
            )
        self._cache.mark_used(record, graph)
        loaded.graphs[record.batch_size], loaded.statuses[record.batch_size] = graph, status
        if status == "hit":
            count("hits")
        if self._progress:
            self._progress(GraphReport.of(record, status))


class ModelLoader(Loader):
    """Finds entries by a model's key, and checks them against the model."""

    def __init__(self, lookup: Lookup, progress: Progress | None) -> None:
        snapshot = lookup.snapshot
        loaded = LoadedGraphs(lookup.spec, snapshot.tensors, snapshot, lookup.device)
        super().__init__(loaded, lookup.cache, progress)
        self._lookup, self._verifier = lookup, Verifier(lookup.spec, snapshot)

    def load_built(
        self, stored: Stored[GraphRecord] | None, entry: GraphFiles, output_tree: Any
    ) -> None:
        """Reads the entry back if it was stored, so the first start is like later ones."""
        count("compiles")
        if stored and (read_back := self._cache.read_back(stored)):
            entry = GraphFiles(*read_back)
        graph = self._graph(entry, self._lookup.compilers[-1])
        self._warm_up(graph)
        self._loaded.output_trees[graph.calling.output_form] = output_tree
        self._serve(graph, "compiled")
        self._cache.apply_size_limit()

    def finish(self) -> LoadedGraphs:
        # Only now that others have passed in their place is it sure that the fault was theirs.
        self._cache.quarantine_rejected()
        graphs = self._loaded.graphs.values()
        self._loaded.reads.update(self._lookup.traces.reads())
        for graph in graphs:
            self._loaded.reads.update(graph.record.reads)
        best = self._lookup.compilers[0]
        if any(graph.record.compiler != best.name for graph in graphs):
            warn_once(f"serving graphs without native code (fx): {best.why_unavailable()}")
        return super().finish()

    def _find(self, size: int) -> tuple[GraphFiles, Compiler] | None:
        return self._lookup.find(size)

    def _warm_up(self, graph: Graph) -> None:
        self._verifier.warm_up(graph)

    def _compare(self, graph: Graph) -> Any:
        return self._verifier.compare(graph)

    def _reject(self, record: GraphRecord, reason: str) -> None:
        self._cache.reject(record, reason)

    def _strings(self, entry: GraphFiles) -> Mapping[str, str]:
        return strings.of_entry(entry, self._lookup)

    def _serve(self, graph: Graph, status: Status) -> None:
        size = graph.record.batch_size
        if status == "hit" and graph.record.traced_graph and size != DYNAMIC:
            # The graph is the same, but the model may now do otherwise at the smaller sizes.
            from graph_backend.graphs.padding.sizes import Padding  # other warm starts spare it

            traces = self._lookup.traces
            padding = Padding(traces, self._verifier).decide(traces.for_size(size), graph)
            graph.calling = graph.calling.model_copy(update=padding)
        super()._serve(graph, status)
