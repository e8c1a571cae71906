"""Getting a spec's graphs: from the cache where they are, and into it first where not."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from graph_backend import _versions
from graph_backend._counters import count
from graph_backend._errors import CacheMissError, CompileError, InputError, summary
from graph_backend._log import logger, tell, warn_once
from graph_backend.cache.explain import Explanation, candidates, explain
from graph_backend.cache.key import GraphKey
from graph_backend.cache.manifest import Entry, Manifest
from graph_backend.cache.store import GraphStore
from graph_backend.cache.usage import Usage
from graph_backend.compilers import choice
from graph_backend.compilers.base import Compiler, TensorSpec
from graph_backend.graphs import buckets
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.key import ingredients
from graph_backend.graphs.key.snapshot import ModelSnapshot
from graph_backend.graphs.spec import GraphSpec
from graph_backend.graphs.verify import Verifier
from graph_backend.settings import Settings, from_variable

_COMPARED_AT_A_MISS = 200  # the most recently used; a start must not read a whole large cache
Status = Literal["hit", "compiled", "miss"]


@dataclass(frozen=True)
class GraphReport:
    batch_size: int
    id: str | None
    status: Status
    compiler: str


Progress = Callable[[GraphReport], None]


class Provider:
    def __init__(
        self,
        spec: GraphSpec,
        batch_sizes: Sequence[int],
        settings: Settings,
        store: GraphStore,
        snapshot: ModelSnapshot,
    ) -> None:
        self.graphs: dict[int, Graph] = {}
        self.reports: dict[int, GraphReport] = {}
        self.output_trees: dict[str, Any] = {}  # by `output_form`
        self.spec, self.snapshot = spec, snapshot
        self._settings, self._store = settings, store
        self._verifier = Verifier(spec, snapshot)
        self._progress: Progress = lambda report: None
        self._inputs = {size: _input_ingredient(spec, size) for size in batch_sizes}
        tensors = [*spec.example(batch_sizes[0]).tensors, *snapshot.tensors.values()]
        self.device = next((t.device.type for t in tensors if not t.is_cpu), "cpu")
        _versions.warn_if_untested("torch", torch.__version__)
        self._compilers = choice.candidates(settings, self.device)
        self._identities = {compiler.name: compiler.identity() for compiler in self._compilers}
        self._shared = {
            **ingredients.toolchain(),
            **ingredients.modes(self.device),
            **ingredients.model(snapshot.facts),
            **spec.ingredients,
        }

    def key(self, size: int, compiler: Compiler) -> GraphKey:
        own = {"batch_size": str(size), "inputs": self._inputs[size], "compiler": compiler.name}
        return GraphKey(self._shared | self._identities[compiler.name] | own)

    def look(self) -> list[GraphReport]:
        """What a start would find. Runs no stored code."""
        reports = []
        for size in self._inputs:
            if found := self._find(size):
                reports.append(_report(found[0].manifest, "hit"))
            else:
                reports.append(GraphReport(size, None, "miss", self._compilers[-1].name))
        return reports

    def explain_misses(self, reports: Sequence[GraphReport]) -> list[dict[str, Any]]:
        missing = [report.batch_size for report in reports if report.status == "miss"]
        explained = self._explain(missing) if missing else {}
        return [{"batch_size": size, **why.report()} for size, why in explained.items()]

    def _explain(self, sizes: Sequence[int], limit: int | None = None) -> dict[int, Explanation]:
        """Why each size misses. `limit` bounds the number of entries that are compared."""
        manifests = candidates(self._store.layouts, limit)
        keys = {size: self.key(size, self._compilers[-1]) for size in sizes}
        return {
            n: explain(key.ingredients, manifests, self.snapshot.differences)
            for n, key in keys.items()
        }

    def provide(self, progress: Progress | None = None) -> None:
        self._progress = progress or self._progress
        self._load_missing()
        if self._missing() and self._settings.no_compile:
            self._note_misses()
            raise CacheMissError(
                f"{self.spec.label} has no cached graph for batch sizes {self._missing()}, and "
                "compiling is ruled out; run `graph-cache warm` with the same settings"
            )
        if self._missing():
            with self._store.building(GraphKey(self._shared).digest):
                self._load_missing()  # another process may have built them meanwhile
                if self._missing():
                    self._build(self._missing())
        hits = [self.graphs[n] for n, report in self.reports.items() if report.status == "hit"]
        saved = sum(graph.manifest.compile_seconds for graph in hits)
        used = Usage(hits=len(hits), misses=len(self.graphs) - len(hits), seconds_saved=saved)
        self._store.note(self.spec.label, used)
        if any(
            graph.manifest.compiler != self._compilers[0].name for graph in self.graphs.values()
        ):
            warn_once(
                f"serving graphs without native code (fx): {self._compilers[0].why_unavailable()}"
            )

    def _missing(self) -> list[int]:
        return [size for size in self._inputs if size not in self.graphs]

    def _note_misses(self) -> None:
        count("misses", len(self._missing()))
        is_asked_for = from_variable("log_misses") or self._settings.no_compile
        if is_asked_for or logger.isEnabledFor(logging.INFO):
            for size, why in self._explain(self._missing(), _COMPARED_AT_A_MISS).items():
                tell(f"miss for {self.spec.label} at batch size {size}: {why}")

    def _find(self, size: int) -> tuple[Entry, Compiler] | None:
        for look in (self._store.find, self._store.fetch):
            for compiler in self._compilers:
                key = self.key(size, compiler)
                if entry := look(
                    key, lambda manifest: not self.snapshot.differences(manifest.reads)
                ):
                    return entry, compiler
        return None

    def _load_missing(self) -> None:
        fetched = self._store.fetched
        failed = self._load(self._missing())
        while failed:
            # Another layer, or the remote, may have a sound entry, or a copy of the bad one.
            failed = self._load(failed, compare_each=True)
        if self._store.fetched > fetched:
            self._store.apply_size_limit()

    def _load(self, sizes: Sequence[int], *, compare_each: bool = False) -> list[int]:
        """Serve each entry that passes its trial. Returns the sizes of those that failed."""
        failed: list[int] = []
        loaded: dict[int, Graph] = {}
        # Eager is quickest on few rows, but one row would not show how rows affect each other.
        order = sorted(sizes, key=lambda size: (size == 1, size))
        # Largest first, so that smaller graphs fit into the device memory that it has taken.
        for size in sorted(sizes, reverse=True):
            if found := self._find(size):
                with self._on_trial(found[0].manifest, failed):
                    graph = Graph(*found)
                    if size > order[0]:
                        self._verifier.warm_up(graph)
                    loaded[size] = graph
        for size in filter(loaded.__contains__, order):
            graph = loaded[size]
            with self._on_trial(graph.manifest, failed):
                # One comparison finds a change that neither the key nor the reads caught. It also
                # gives the result's structure, which could not be stored without pickling classes.
                form = graph.calling.output_form
                if compare_each or form not in self.output_trees:
                    self.output_trees[form] = self._verifier.compare(graph)
                elif size <= order[0]:
                    self._verifier.warm_up(graph)
            if size not in failed:
                count("hits")
                self._serve(graph, "hit")
        return failed

    @contextlib.contextmanager
    def _on_trial(self, manifest: Manifest, failed: list[int]) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            self._store.set_aside(manifest, summary(error))
            failed.append(manifest.batch_size)

    def _build(self, sizes: list[int]) -> None:
        from graph_backend.graphs.build import Builder  # a warm start never needs it

        self._note_misses()
        compiler = self._compilers[-1]
        if reason := compiler.why_unavailable():
            raise CompileError(f"cannot build with {compiler.name!r}: {reason}")
        builder = Builder(self.spec, self.snapshot, compiler, self._store.piece)
        for built in builder.build({size: self.key(size, compiler) for size in sizes}):
            count("compiles")
            # Served as it was read back, so that the first start is like every later one.
            graph = Graph(self._store.publish(built), compiler)
            self._verifier.warm_up(graph)
            self.output_trees |= builder.output_trees
            self._serve(graph, "compiled")
            self._store.apply_size_limit()

    def _serve(self, graph: Graph, status: Status) -> None:
        size = graph.manifest.batch_size
        self._store.mark_used(graph.manifest, graph)
        self.graphs[size] = graph
        self.reports[size] = _report(graph.manifest, status)
        self._progress(self.reports[size])


def _report(manifest: Manifest, status: Status) -> GraphReport:
    return GraphReport(manifest.batch_size, manifest.id, status, manifest.compiler)


def _input_ingredient(spec: GraphSpec, size: int) -> str:
    call = spec.example(size)
    spelled = "; ".join(buckets.describe_call(call, spec.axes))
    if spec.axes:
        return spelled  # always contiguous
    return f"{spelled}; strides {[TensorSpec.of(tensor).stride for tensor in call.tensors]}"
