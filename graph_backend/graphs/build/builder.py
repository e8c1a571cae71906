"""The steps from a trace to an entry. `pipeline.py` has their order."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from typing_extensions import Self

from graph_backend import kernels
from graph_backend._errors import CompileError, GraphError, TraceError, is_out_of_resources, summary
from graph_backend.cache import harmless
from graph_backend.cache.key import digest, digest_json
from graph_backend.cache.kinds.graph import (
    PROGRAM,
    CallingConvention,
    GraphFiles,
    GraphRecord,
)
from graph_backend.cache.record import Files, blobs_of
from graph_backend.compilers.base import NewRefusalsError, Piece
from graph_backend.compilers.sizes import CONDITIONS
from graph_backend.compilers.source import render
from graph_backend.graphs import strings
from graph_backend.graphs.build.partition import (
    own_kernels,
    partition,
    refused_calls,
    written_inputs,
)
from graph_backend.graphs.build.piece_pool import Job, PiecePool
from graph_backend.graphs.build.rounding import TOLERANCES
from graph_backend.graphs.build.specialize import graph_digest, specialize
from graph_backend.graphs.build.trace import Trace
from graph_backend.graphs.build.verify import Verifier
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.lookup import Lookup
from graph_backend.graphs.padding.sizes import Padding
from graph_backend.graphs.shapes import predicate


@dataclass
class Program:
    """One bucket's graph, as calls of pieces. Its `jobs` compile those pieces."""

    batch_size: int
    trace: Trace
    graph: fx.Graph
    pieces: list[Piece]
    calling: CallingConvention
    jobs: list[Job] = field(default_factory=list)

    @property
    def borrows_its_trace(self) -> bool:
        """One row may squeeze or broadcast as no other number does, which that trace hides."""
        return self.batch_size == 1 and self.trace.batch_size != 1


class Builder:
    """Builds one model's graphs. Some compile in the background while others are verified."""

    def __init__(self, lookup: Lookup, graph_count: int) -> None:
        self._lookup, self._spec, self._compiler = lookup, lookup.spec, lookup.compilers[-1]
        if reason := self._compiler.why_unavailable():
            raise CompileError(f"cannot build with {self._compiler.name!r}: {reason}")
        self._verifier = Verifier(lookup.spec, lookup.snapshot)
        self._padding = Padding(lookup.traces, self._verifier)
        self._pool = PiecePool(self._compiler, lookup.cache)
        self._threads_each = max(self._pool.max_jobs // graph_count, 1)
        self._compiling: deque[Program] = deque()
        self._repeatable: set[int] = set()  # the ids of traces
        self._clock = time.monotonic()

    def __enter__(self) -> Self:
        """The other cores would have nothing to do during the first trace."""
        with self._compiler_faults():
            self._pool.start(own_kernels(self._compiler, self._spec), self._threads_each)
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.close()

    def partition(self, trace: Trace, size: int) -> Program:
        self._require_repeatable(trace)
        graph = specialize(trace, size)
        self._compiler.rewrite(graph)
        calls, pieces = partition(graph, self._compiler, self._spec, trace.sizes)
        dynamic = self._spec.dynamic_of(size)
        calling = CallingConvention(
            weights=trace.weights,
            written_inputs=written_inputs(graph),
            written_attributes=trace.written_attributes,
            precision=_lowest_precision(graph),
            reads_strides=trace.reads_strides,
            enters_autocast=trace.enters_autocast,
            between_graphs=refused_calls(graph, self._compiler),
            output_form=digest(repr(trace.output_tree)),
            symbols=list(dynamic.shapes.symbols) if dynamic else [],
        )
        return Program(size, trace, calls, pieces, calling)

    def start_compiling(self, program: Program) -> None:
        try:
            program = self._started(program, self._threads_each, reuse=True)
        except CompileError:
            if not program.borrows_its_trace:
                raise
            program = self._from_scratch(program)
        self._compiling.append(program)

    def take_compiled(self, *, wait: bool) -> Iterator[Program]:
        while self._compiling:
            if not (wait or all(job.results.done() for job in self._compiling[0].jobs)):
                return
            yield self._compiling.popleft()

    def verify(self, program: Program) -> tuple[GraphFiles, Any]:
        """Returns the entry, and the structure of the model's result."""
        if program.borrows_its_trace or any(job.is_from_store for job in program.jobs):
            with contextlib.suppress(CompileError):
                return self._verified(program)
            program = self._from_scratch(program)
        return self._verified(program)

    def _from_scratch(self, program: Program) -> Program:
        """Starts again with the size's own trace, and no stored piece, which may be a bad one."""
        trace = self._lookup.traces.at(1) if program.borrows_its_trace else program.trace
        program = self.partition(trace, program.batch_size)
        return self._started(program, self._pool.max_jobs, reuse=False)

    def _started(self, program: Program, threads: int, *, reuse: bool) -> Program:
        with self._compiler_faults():
            while True:
                try:
                    program.jobs = self._pool.start(program.pieces, threads, reuse=reuse)
                except NewRefusalsError:
                    program = self.partition(program.trace, program.batch_size)
                else:
                    return program

    def _verified(self, program: Program) -> tuple[GraphFiles, Any]:
        with self._compiler_faults():
            pieces = [(job.key, job.files()) for job in program.jobs]
            compiled = [files for _, files in pieces]
            for files in self._compiler.link(program.graph, compiled, program.trace.sizes):
                key = digest_json({name: digest(content) for name, content in files.items()})
                pieces.append((key, files))
            conditions = self._size_conditions(program, [files for _, files in pieces])
            program.calling = program.calling.model_copy(update={"conditions": conditions})
            unchecked = self._entry(program, pieces, {}, None)
            found_strings = strings.of_trace(program.trace.module.graph)
            graph = Graph(unchecked, self._compiler, self._lookup.device, found_strings)
            output_tree = self._verifier.compare(graph)
            lengths = [symbol.name for symbol in program.trace.sizes if symbol.is_positive]
            conditions = conditions + self._verifier.compare_at_other_sizes(graph, lengths)
            padding = self._padding.decide(program.trace, graph)
            found = padding | {"conditions": conditions}
            program.calling = program.calling.model_copy(update=found)
            for index, (key, files) in enumerate(pieces):
                if (function := graph.pieces.get(f"piece_{index}")) is not None:
                    pieces[index] = key, {**files, **self._compiler.files_after_run(function)}
        entry = self._entry(program, pieces, *self._what_to_recheck(program))
        self._clock = time.monotonic()
        return entry, output_tree

    def _size_conditions(self, program: Program, pieces: list[Files]) -> list[str]:
        assumed = (files.get(CONDITIONS, b"").decode().splitlines() for files in pieces)
        conditions = list(dict.fromkeys(itertools.chain(program.trace.holds_if, *assumed)))
        dynamic = self._spec.dynamic_of(program.batch_size)
        if dynamic and not predicate(dynamic.shapes.symbols, conditions)(*dynamic.sizes):
            raise CompileError(f"a piece of {self._spec.label} was compiled for other sizes")
        return conditions

    def _what_to_recheck(self, program: Program) -> tuple[dict[str, str], str | None]:
        """Returns the reads, or where those cannot tell all, a digest of the traced graph."""
        traces = self._padding.traces_used
        if any(trace.needs_trace for trace in traces):
            return {}, graph_digest(program.trace, program.batch_size)
        return {name: value for trace in traces for name, value in trace.reads.items()}, None

    def _require_repeatable(self, trace: Trace) -> None:
        """What the reads cannot tell may be a clock or a counter, which a graph would freeze."""
        if not trace.needs_trace or id(trace) in self._repeatable:
            return
        size = trace.batch_size
        if graph_digest(self._lookup.traces.again(size), size) != graph_digest(trace, size):
            raise TraceError(
                f"cannot trace {self._spec.label}: it computes otherwise at each call "
                f"({trace.needs_trace[0]}); pass what changes as a tensor argument"
            )
        self._repeatable.add(id(trace))

    def _entry(
        self,
        program: Program,
        pieces: list[tuple[str, Files]],
        reads: dict[str, str],
        traced_graph: str | None,
    ) -> GraphFiles:
        key = self._lookup.key(program.batch_size)
        dynamic = self._spec.dynamic_of(program.batch_size)
        example = self._spec.example_of(program.batch_size)
        source = render(program.graph, program.calling.symbols).encode()
        contents, uses = {PROGRAM: source}, {}
        for index, (piece_key, files) in enumerate(pieces):
            contents |= {f"piece_{index}/{name}": content for name, content in files.items()}
            uses[f"piece_{index}"] = piece_key
        record = GraphRecord(
            subkind=dynamic.kind if dynamic else "graph",
            id=key.entry_id(reads, traced_graph, program.calling.conditions),
            key=key.digest,
            model=self._spec.label,
            batch_size=program.batch_size,
            compiler=self._compiler.name,
            created=time.time(),
            compile_seconds=round(time.monotonic() - self._clock, 3),
            ingredients=dict(key.ingredients),
            reads=reads,
            traced_graph=traced_graph,
            inputs=example.data_shapes(dynamic.shapes if dynamic else None),
            settings=harmless.values(self._spec.settings),
            calling=program.calling,
            files=blobs_of(contents),
            uses=uses | ({"kv_plan": self._spec.kv_plan} if self._spec.kv_plan else {}),
        )
        return GraphFiles(record, contents)

    @contextlib.contextmanager
    def _compiler_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if isinstance(error, GraphError) or is_out_of_resources(error):
                raise
            raise CompileError(
                f"the compiler {self._compiler.name!r} failed on {self._spec.label}: "
                f"{summary(error)}"
            ) from error


def _lowest_precision(graph: fx.Graph) -> str:
    """Narrow weights round nothing by being looked up or widened, so only results count."""
    specs = (node.meta.get("spec") for node in graph.nodes if not _is_stored_value(node))
    used = {str(spec.dtype).removeprefix("torch.") for spec in specs if spec}
    return max(used & TOLERANCES.keys(), key=TOLERANCES.__getitem__, default="float32")


def _is_stored_value(node: fx.Node) -> bool:
    aten = torch.ops.aten
    is_read = node.op == "placeholder" and all(
        user.target in (aten.embedding.default, kernels.linear, kernels.expert_linear)
        for user in node.users
    )
    is_widened = node.target is aten.embedding.default and all(
        user.target is aten._to_copy.default for user in node.users
    )
    return is_read or is_widened
