"""Comparing a graph with the model itself, leaving weights, caches and random state untouched."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from graph_backend import devices
from graph_backend._errors import CompileError, InputError, is_out_of_resources, summary
from graph_backend._torch_private import pytree
from graph_backend.compilers import registry
from graph_backend.graphs import buckets, locking
from graph_backend.graphs.build.rounding import first_mismatch, is_half
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.key.snapshot import ModelSnapshot
from graph_backend.graphs.shapes import Sizes
from graph_backend.graphs.spec import Call, GraphSpec

Forward = Callable[[Sequence[torch.Tensor], Sequence[torch.Tensor]], Any]  # weights, arguments


class Outcome(NamedTuple):
    values: list[Any]  # the outputs, and then copies of the inputs that the run wrote to
    tree: Any  # the structure of the outputs


class Verifier:
    """Runs graphs and their model on example inputs."""

    def __init__(self, spec: GraphSpec, snapshot: ModelSnapshot) -> None:
        self._spec, self._snapshot = spec, snapshot
        self.axes: buckets.Axes = spec.axes or ()

    def warm_up(self, graph: Graph) -> None:
        """Runs it once, so that a graph that raises does so now and not while serving."""
        sizes = self._sizes(graph)
        self.run(graph, self.example(graph), functools.partial(graph.run, sizes=sizes))

    def compare(self, graph: Graph, sizes: Sizes = ()) -> Any:
        """Raises if the graph is wrong. Returns the structure of the model's result."""
        sizes = sizes or self._sizes(graph)
        call = self.example(graph, sizes)
        expected = self._eager(graph, call)
        got = self.run(graph, call, functools.partial(graph.run, sizes=sizes))
        if difference := self._difference(got, expected, graph, call):
            named = zip(graph.calling.symbols, sizes, strict=True)
            where = ", ".join(f"{symbol} {size}" for symbol, size in named)
            raise CompileError(
                f"the graph for {where or f'batch size {graph.record.batch_size}'} disagrees "
                f"with eager ({difference}); {_advice(graph)}"
            )
        return expected.tree

    def compare_at_other_sizes(self, graph: Graph, lengths: Sequence[str]) -> list[str]:
        """Checks a dynamic graph at its trial sizes, and with each set of these `lengths` at 1.

        Returns a condition that rules out each such set that the graph is not right for.
        """
        dynamic = self._spec.dynamic_of(graph.record.batch_size)
        if dynamic is None or not dynamic.trials:
            return [f"{symbol} > 1" for symbol in lengths]
        for sizes in dynamic.trials:
            if min(sizes) > 1 and graph.holds_for(*sizes):
                with contextlib.suppress(InputError):  # the model itself refuses these
                    self.compare(graph, sizes)
        conditions = []
        for count in range(1, len(lengths) + 1):
            for ones in itertools.combinations(lengths, count):
                pairs = zip(dynamic.shapes.symbols, dynamic.sizes, strict=True)
                if not self._agrees(graph, tuple(1 if s in ones else size for s, size in pairs)):
                    others = (f"{s} > 1" if s in ones else f"{s} == 1" for s in lengths)
                    conditions.append(" or ".join(others))
        return conditions

    def _agrees(self, graph: Graph, sizes: Sizes) -> bool:
        try:
            return graph.holds_for(*sizes) and self.compare(graph, sizes) is not None
        except Exception as error:
            if is_out_of_resources(error):
                raise
            return False

    def pads_like_eager(self, graph: Graph, rows: int, output_axes: buckets.Axes) -> bool:
        """Tells whether the graph, on this many rows and padding, gives eager's result."""
        full = self.example(graph)
        call = full.with_tensors(_first_rows(full.tensors, self.axes, rows))
        padding = buckets.padding_rows(rows, graph.record.batch_size, full.tensors[0].device)

        def padded(weights: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> list[Any]:
            outputs = graph.run_padded(weights, tensors, self.axes, padding, rows)
            return _first_rows(outputs, output_axes, rows)

        try:
            expected = self._eager(graph, call)
        except InputError:
            return False  # the model itself refuses this size
        if not self._difference(self.run(graph, call, padded), expected, graph, call):
            return True
        if not is_half(graph.calling.precision):
            return False
        # The graph's rounding may have turned a router's tie, which says nothing about padding.
        pairs = zip(call.tensors, self.axes, strict=True)
        whole = self._eager(graph, call.with_tensors([buckets.pad(*p, padding) for p in pairs]))
        unrounded = Outcome(self.real_rows(graph, whole, output_axes, rows), whole.tree)
        return not self._difference(unrounded, expected, graph, call)

    def real_rows(self, graph: Graph, outcome: Outcome, axes: buckets.Axes, rows: int) -> list[Any]:
        """Cuts the padding off a run's values. `axes` are the outputs' batch dimensions."""
        input_axes = [*[()] * len(graph.calling.weights), *self.axes]
        written_axes = [input_axes[at] for at in graph.calling.written_inputs]
        return _first_rows(outcome.values, [*axes, *written_axes], rows)

    def example(self, graph: Graph, sizes: Sizes = ()) -> Call:
        """Rows of zeros or ones would hide a wrong graph, so floating-point rows get some noise."""
        if dynamic := self._spec.dynamic_of(graph.record.batch_size):
            call = dynamic.example(sizes or dynamic.sizes)
        else:
            call = self._spec.example(graph.record.batch_size)
        all_axes = dynamic.shapes.axes if dynamic else self.axes
        if not all_axes:
            return call
        generator = torch.Generator().manual_seed(0)

        def varied(tensor: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
            if not (axes and tensor.is_floating_point()):
                return tensor
            noise = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor)
            return torch.where(tensor == 0, noise, tensor.detach() * (1 - noise / 2))

        return call.with_tensors(list(map(varied, call.tensors, all_axes)))

    @locking.changing_models()
    def run(self, graph: Graph, call: Call, forward: Forward) -> Outcome:
        """Runs `forward` in the graph's place, and undoes its writes."""
        weights = [self._snapshot.tensors[path] for path in graph.calling.weights]
        inputs = [*weights, *call.tensors]
        devices.require_one(devices.accelerators(inputs), self._spec.label)
        written = [self._spec.scratch(inputs[at].detach()) for at in graph.calling.written_inputs]
        before = [tensor.clone() for tensor in written]
        # Aliases, so that an in-place change of shape leaves the caller's tensors alone.
        aliases = [tensor.view_as(tensor) for tensor in call.tensors]
        context = self._spec.context(graph.record.batch_size)
        with context, torch.no_grad(), devices.fork_rng(inputs):
            try:
                outputs, tree = pytree.tree_flatten(forward(weights, aliases))
                kept = [v.clone() if torch.is_tensor(v) else v for v in (*outputs, *written)]
                return Outcome(kept, tree)
            finally:
                for tensor, saved in zip(written, before, strict=True):
                    tensor.copy_(saved)

    def _sizes(self, graph: Graph) -> Sizes:
        dynamic = self._spec.dynamic_of(graph.record.batch_size)
        return dynamic.sizes if dynamic else ()

    def _difference(self, got: Outcome, expected: Outcome, graph: Graph, call: Call) -> str | None:
        count = got.tree.num_leaves
        if count != expected.tree.num_leaves:
            return f"{count} outputs in place of {expected.tree.num_leaves}"
        found = first_mismatch(
            got.values,
            expected.values,
            graph.calling.precision,
            lambda: self._eager(graph, call).values,
        )
        if found is None:
            return None
        index, how = found
        return f"{'output' if index < count else 'written tensor'} {index} {how}"

    def _eager(self, graph: Graph, call: Call) -> Outcome:
        def forward(weights: object, tensors: Sequence[torch.Tensor]) -> Any:
            args, kwargs = call.with_tensors(tensors).arguments()
            try:
                return self._spec.model(*args, **kwargs)
            except Exception as error:
                if is_out_of_resources(error):
                    raise
                raise InputError(
                    f"{self._spec.label} fails on its example inputs: {summary(error)}"
                ) from error

        with locking.changing_models(), self._snapshot.preserved():
            if graph.calling.written_attributes:
                self.run(graph, call, forward)  # a second call shows whether they matter
            return self.run(graph, call, forward)


def _first_rows(values: Sequence[Any], axes: buckets.Axes, rows: int) -> list[Any]:
    return [buckets.first_rows(*pair, rows) for pair in zip(values, axes, strict=True)]


def _advice(graph: Graph) -> str:
    if written := ", ".join(graph.calling.written_attributes):
        return f"forward changes {written}; keep such state in buffers, updated in place"
    if graph.record.compiler == registry.FALLBACK:
        return (
            "fx only repeats what was traced, so look for what the model does otherwise when "
            "traced, or from call to call, such as torch.compiler.is_compiling() or a counter"
        )
    return "the compiler 'fx' tells whether the fault is in the compiler or in the trace"
