"""From entries to graphs that are ready to serve. Each is run once before it is trusted."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from graph_backend._counters import count
from graph_backend._errors import InputError, is_out_of_resources, summary
from graph_backend._log import warn_once
from graph_backend.cache.manifest import Entry, Manifest
from graph_backend.cache.store import GraphStore
from graph_backend.cache.usage import Usage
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
            GraphReport.of(self.graphs[size].manifest, self.statuses[size])
            for size in sorted(self.graphs)
        ]

    def add(self, graph: Graph, status: Status, store: GraphStore) -> None:
        """Once it has passed its check."""
        size = graph.manifest.batch_size
        if calls := graph.calling.between_graphs:
            warn_once(
                f"{self.spec.label} is split into several graphs, which is slower: "
                f"{graph.manifest.compiler} cannot take {'; '.join(calls)}"
            )
        store.mark_used(graph.manifest, graph)
        self.graphs[size] = graph
        self.statuses[size] = status
        if status == "hit":
            count("hits")

    def note_usage(self, store: GraphStore) -> None:
        hits = [graph for size, graph in self.graphs.items() if self.statuses[size] == "hit"]
        saved = sum(graph.manifest.compile_seconds for graph in hits)
        usage = Usage(hits=len(hits), misses=len(self.graphs) - len(hits), seconds_saved=saved)
        store.note(self.spec.label, usage)


class Loader:
    def __init__(self, lookup: Lookup, progress: Progress | None) -> None:
        self._lookup, self._store, self._progress = lookup, lookup.store, progress
        self._verifier = Verifier(lookup.spec, lookup.snapshot)
        snapshot = lookup.snapshot
        self._loaded = LoadedGraphs(lookup.spec, snapshot.tensors, snapshot, lookup.device)

    def load_cached(self) -> list[int]:
        """Returns the batch sizes that are still missing."""
        fetched_before = self._store.fetched
        failed = self._load(self._missing())
        while failed:
            # Another layer, or the remote, may have a sound entry, or a copy of the bad one.
            failed = self._load(failed, compare_each=True)
        if self._store.fetched > fetched_before:
            self._store.apply_size_limit()
        return self._missing()

    def load_built(self, entry: Entry, output_tree: Any) -> None:
        """From what was read back, so that the first start is like every later one."""
        count("compiles")
        graph = self._graph(entry, self._lookup.compilers[-1])
        self._verifier.warm_up(graph)
        self._loaded.output_trees[graph.calling.output_form] = output_tree
        self._serve(graph, "compiled")
        self._store.apply_size_limit()

    def finish(self) -> LoadedGraphs:
        # Only now that others have passed in their place is it sure that the fault was theirs.
        self._store.set_aside_rejected()
        graphs = self._loaded.graphs
        self._loaded.reads.update(self._lookup.traces.reads())
        for graph in graphs.values():
            self._loaded.reads.update(graph.manifest.reads)
        self._loaded.note_usage(self._store)
        best = self._lookup.compilers[0]
        if any(graph.manifest.compiler != best.name for graph in graphs.values()):
            warn_once(f"serving graphs without native code (fx): {best.why_unavailable()}")
        return self._loaded

    def _graph(self, entry: Entry, compiler: Compiler) -> Graph:
        return Graph(entry, compiler, self._lookup.device, strings.of_entry(entry, self._lookup))

    def _missing(self) -> list[int]:
        return [size for size in self._lookup.spec.buckets if size not in self._loaded.graphs]

    def _load(self, sizes: Sequence[int], *, compare_each: bool = False) -> list[int]:
        """Serve each entry that passes. Returns the sizes of those that failed."""
        failed: list[int] = []
        graphs: dict[int, Graph] = {}
        # Eager is quickest on few rows, but one row would not show how rows affect each other.
        to_compare = sorted(sizes, key=lambda size: (size <= 1, size))
        # Largest first, so that smaller graphs fit into the device memory that it has taken.
        for size in sorted(sizes, reverse=True):
            if found := self._lookup.find(size):
                entry, compiler = found
                with self._noting_failure(entry.manifest, failed):
                    graph = self._graph(entry, compiler)
                    if size > to_compare[0]:
                        self._verifier.warm_up(graph)
                    graphs[size] = graph
        for size in to_compare:
            if size not in graphs:
                continue
            graph, trees = graphs[size], self._loaded.output_trees
            with self._noting_failure(graph.manifest, failed):
                # One comparison finds a change that neither the key nor the reads caught. It also
                # gives the result's structure, which could not be stored without pickling classes.
                if compare_each or graph.calling.output_form not in trees:
                    trees[graph.calling.output_form] = self._verifier.compare(graph)
                elif size <= to_compare[0]:
                    self._verifier.warm_up(graph)
            if size not in failed:
                if graph.manifest.traced_graph and size != DYNAMIC:
                    self._decide_padding(graph)
                self._serve(graph, "hit")
        return failed

    def _decide_padding(self, graph: Graph) -> None:
        """The graph is the same, but the model may now do otherwise at the smaller sizes."""
        from graph_backend.graphs.padding.sizes import Padding  # other warm starts never import it

        trace = self._lookup.traces.for_size(graph.manifest.batch_size)
        padding = Padding(self._lookup.traces, self._verifier).decide(trace, graph)
        graph.calling = graph.calling.model_copy(update=padding)

    @contextlib.contextmanager
    def _noting_failure(self, manifest: Manifest, failed: list[int]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_resources(error):
                raise
            self._store.reject(manifest, summary(error))
            failed.append(manifest.batch_size)

    def _serve(self, graph: Graph, status: Status) -> None:
        self._loaded.add(graph, status, self._store)
        if self._progress:
            self._progress(GraphReport.of(graph.manifest, status))
