"""Building entries: trace, cut, compile side by side, and check."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from torch import fx

from graph_backend._counters import count
from graph_backend._errors import CompileError, GraphError, summary
from graph_backend._log import warn_once
from graph_backend.cache.key import GraphKey, digest, digest_json
from graph_backend.cache.manifest import (
    Blob,
    CallingConvention,
    Entry,
    Files,
    Manifest,
    PieceRecord,
)
from graph_backend.compilers.base import Compiler, Piece
from graph_backend.compilers.source import render
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.key import ingredients
from graph_backend.graphs.key.snapshot import ModelSnapshot
from graph_backend.graphs.padding import padded_sizes
from graph_backend.graphs.partition import partition, written_inputs
from graph_backend.graphs.rounding import TOLERANCES
from graph_backend.graphs.spec import GraphSpec
from graph_backend.graphs.specialize import specialize
from graph_backend.graphs.trace import Trace, trace
from graph_backend.graphs.verify import Verifier
from graph_backend.settings import from_variable

Job = tuple[Future[list[Files]], int]  # a piece is one result of a job


@dataclass(frozen=True)
class _Draft:
    """A graph whose pieces may still be compiling."""

    batch_size: int
    trace: Trace
    program: fx.Graph
    calling: CallingConvention
    pieces: list[tuple[str, Job]]
    took_shortcuts: bool

    def is_compiled(self) -> bool:
        return all(future.done() for _, (future, _) in self.pieces)


class Builder:
    """Python's share of compiling runs in the calling thread, the C++ compiler's in `MAX_JOBS`."""

    def __init__(
        self,
        spec: GraphSpec,
        snapshot: ModelSnapshot,
        compiler: Compiler,
        stored_piece: Callable[[str], Files | None],
    ) -> None:
        self.output_trees: dict[str, Any] = {}  # by `output_form`
        self._spec, self._snapshot, self._compiler = spec, snapshot, compiler
        self._stored_piece = stored_piece
        self._verifier = Verifier(spec, snapshot)
        self._identity = [ingredients.toolchain(), compiler.name, compiler.identity()]
        self._pool = ThreadPoolExecutor(from_variable("max_jobs"), "ascend-graph")
        self._traces: list[Trace] = []
        self._jobs: dict[str, Job] = {}
        self._from_store: set[str] = set()
        self._clock = time.monotonic()

    def build(self, keys: Mapping[int, GraphKey]) -> Iterator[Entry]:
        """Yields each entry as soon as it is checked, so that an interrupted run keeps it."""
        jobs_each = max(from_variable("max_jobs") // len(keys), 1)
        drafts: list[_Draft] = []
        try:
            # Largest first: size 1 cannot be traced symbolically.
            for size in sorted(keys, reverse=True):
                drafts.append(self._start(size, jobs_each))
                while drafts and (drafts[0].is_compiled() or size == min(keys)):
                    draft = drafts.pop(0)
                    yield self._finish(draft, keys[draft.batch_size])
        finally:
            self._pool.shutdown(cancel_futures=True)

    def _start(self, size: int, jobs: int) -> _Draft:
        shared = next((known for known in self._traces if known.holds_for(size)), None)
        if shared is None:
            return self._draft(self._trace(size), size, jobs)
        try:
            return self._draft(shared, size, jobs)
        except CompileError:
            if size > 1:
                raise
            return self._draft(self._trace(size), size, jobs)

    def _finish(self, draft: _Draft, key: GraphKey) -> Entry:
        if draft.took_shortcuts:
            with contextlib.suppress(CompileError):
                return self._checked(draft, key)
            # A stored piece may be bad, and size 1 may squeeze or broadcast as no other does.
            size = draft.batch_size
            own = self._trace(size) if size == 1 != draft.trace.batch_size else draft.trace
            draft = self._draft(own, size, from_variable("max_jobs"), reuse=False)
        return self._checked(draft, key)

    def _trace(self, size: int) -> Trace:
        if not self._traces:
            self._spec.validate()
        self._traces.append(traced := trace(self._spec, self._snapshot, size))
        if traced.written_attributes:
            warn_once(
                f"{self._spec.label} sets {', '.join(traced.written_attributes[:5])} in its "
                "forward pass; graphs do not repeat that"
            )
        return traced

    def _draft(self, traced: Trace, size: int, jobs: int, *, reuse: bool = True) -> _Draft:
        graph = specialize(traced, size)
        self._compiler.rewrite(graph)
        program = partition(graph, self._compiler, self._spec)
        pieces = {digest_json([self._identity, piece.source]): piece for piece in program.pieces}
        missing = [key for key in pieces if not (reuse and self._find(key))]
        for group in filter(None, (missing[start::jobs] for start in range(jobs))):
            self._submit({key: pieces[key] for key in group})
        count("pieces_reused", len(pieces) - len(missing))
        calling = CallingConvention(
            weights=traced.weights,
            written_inputs=written_inputs(graph),
            written_attributes=traced.written_attributes,
            precision=_lowest_precision(graph),
            output_form=digest(repr(traced.output_tree)),
        )
        shortcuts = size == 1 != traced.batch_size or bool(self._from_store & pieces.keys())
        jobs_by_key = [(key, self._jobs[key]) for key in pieces]
        return _Draft(size, traced, program.graph, calling, jobs_by_key, shortcuts)

    def _find(self, key: str) -> bool:
        if key not in self._jobs and (files := self._stored_piece(key)):
            found: Future[list[Files]] = Future()
            found.set_result([files])
            self._jobs[key] = (found, 0)
            self._from_store.add(key)
        return key in self._jobs

    def _submit(self, pieces: Mapping[str, Piece]) -> None:
        with self._compiler_faults():
            job = self._compiler.lower(list(pieces.values()))
        # Every piece keeps its graph in readable form, for `show`.
        sources = [{"graph.py": piece.source.encode()} for piece in pieces.values()]
        future: Future[list[Files]] = self._pool.submit(
            lambda: [{**a, **b} for a, b in zip(sources, job(), strict=True)]
        )
        self._jobs |= {key: (future, index) for index, key in enumerate(pieces)}
        self._from_store -= pieces.keys()
        count("pieces_compiled", len(pieces))

    def _checked(self, draft: _Draft, key: GraphKey) -> Entry:
        with self._compiler_faults():
            pieces = [(name, future.result()[index]) for name, (future, index) in draft.pieces]
            for files in self._compiler.link(draft.program, [files for _, files in pieces]):
                pieces.append((digest_json({name: digest(c) for name, c in files.items()}), files))
            entry = self._entry(draft, key, draft.calling, pieces)
            graph = Graph(entry, self._compiler)
            self.output_trees[draft.calling.output_form] = self._verifier.compare(graph)
            calling = draft.calling
            if self._spec.axes:
                sizes, axes = padded_sizes(draft.trace, graph, self._verifier)
                calling = calling.model_copy(update={"padded_sizes": sizes, "output_axes": axes})
            pieces = [
                (name, {**files, **self._compiler.files_after_run(function)})
                for (name, files), function in zip(pieces, graph.pieces, strict=True)
            ]
        entry = self._entry(draft, key, calling, pieces)
        self._clock = time.monotonic()
        return entry

    def _entry(
        self,
        draft: _Draft,
        key: GraphKey,
        calling: CallingConvention,
        pieces: list[tuple[str, Files]],
    ) -> Entry:
        program = render(draft.program).encode()
        manifest = Manifest(
            id=key.entry_id(draft.trace.reads),
            key=key.digest,
            model=self._spec.label,
            batch_size=draft.batch_size,
            compiler=self._compiler.name,
            created=time.time(),
            compile_seconds=round(time.monotonic() - self._clock, 3),
            kv_plan=self._spec.kv_plan,
            ingredients=dict(key.ingredients),
            reads=draft.trace.reads,
            calling=calling,
            program=Blob.of(program),
            pieces=[PieceRecord.of(name, files) for name, files in pieces],
        )
        contents = [program, *(content for _, files in pieces for content in files.values())]
        return Entry(manifest, {Blob.of(content).digest: content for content in contents})

    @contextlib.contextmanager
    def _compiler_faults(self) -> Iterator[None]:
        try:
            yield
        except GraphError:
            raise
        except Exception as error:
            raise CompileError(
                f"the compiler {self._compiler.name!r} failed on {self._spec.label}: "
                f"{summary(error)}"
            ) from error


def _lowest_precision(graph: fx.Graph) -> str:
    specs = (node.meta.get("spec") for node in graph.nodes)
    used = {str(spec.dtype).removeprefix("torch.") for spec in specs if spec}
    return max(used & TOLERANCES.keys(), key=TOLERANCES.__getitem__, default="float32")
