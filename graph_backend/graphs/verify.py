"""Comparing a graph with the model itself, leaving weights, caches and random state untouched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graph_backend._errors import CompileError, InputError, summary
from graph_backend._torch_private import pytree
from graph_backend.graphs import buckets
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.key.snapshot import ModelSnapshot
from graph_backend.graphs.rounding import first_mismatch
from graph_backend.graphs.spec import Call, GraphSpec


@dataclass(frozen=True)
class _Outcome:
    outputs: list[Any]
    written: list[torch.Tensor]
    tree: Any

    @property
    def values(self) -> list[Any]:
        return [*self.outputs, *self.written]


class Verifier:
    def __init__(self, spec: GraphSpec, snapshot: ModelSnapshot) -> None:
        self._spec, self._snapshot = spec, snapshot

    def warm_up(self, graph: Graph) -> None:
        """Run it once, so that a graph that raises does so now and not while serving."""
        call = self._example(graph)
        self._undone(graph, call, lambda given: graph.run(self._weights(graph), given.tensors))

    def compare(self, graph: Graph) -> Any:
        """Raises if the graph is wrong. Returns the structure of the model's result."""
        call = self._example(graph)
        expected = self._eager(graph, call)
        got = self._undone(graph, call, lambda c: graph.run(self._weights(graph), c.tensors))
        if difference := self._difference(got, expected, graph, call):
            written = ", ".join(graph.calling.written_attributes)
            cause = f"forward changes {written}; keep such state in buffers, updated in place"
            raise CompileError(
                f"the graph for batch size {graph.manifest.batch_size} disagrees with eager "
                f"({difference}); " + (cause if written else "try the compiler 'fx' to see why")
            )
        return expected.tree

    def padded_output_axes(self, graph: Graph, rows: int) -> list[list[int]] | None:
        """The outputs' batch dimensions, if padding `rows` to the bucket gives eager's result."""
        axes, bucket = self._spec.axes, graph.manifest.batch_size
        assert axes is not None
        full = self._example(graph)
        pairs = zip(full.tensors, axes, strict=True)
        call = full.with_tensors([buckets.first_rows(t, dims, rows) for t, dims in pairs])
        padding = buckets.padding_rows(rows, bucket, full.tensors[0].device)
        try:
            expected = self._eager(graph, call)
        except InputError:
            return None  # the model itself refuses this size
        got = self._undone(
            graph,
            call,
            lambda c: graph.run_padded(self._weights(graph), c.tensors, axes, padding, rows),
        )
        output_axes = [
            [d for d, sizes in enumerate(zip(*shapes, strict=False)) if sizes == (bucket, rows)]
            for pair in zip(got.outputs, expected.outputs, strict=False)
            for shapes in [[getattr(value, "shape", ()) for value in pair]]
        ]
        for index, dims in enumerate(output_axes):
            got.outputs[index] = buckets.first_rows(got.outputs[index], dims, rows)
        return None if self._difference(got, expected, graph, call) else output_axes

    def _difference(
        self, got: _Outcome, expected: _Outcome, graph: Graph, call: Call
    ) -> str | None:
        if (count := len(got.outputs)) != len(expected.outputs):
            return f"{count} outputs in place of {len(expected.outputs)}"
        found = first_mismatch(
            got.values,
            expected.values,
            graph.calling.precision,
            lambda: self._eager(graph, call).values,
        )
        return (
            found and f"{'output' if found[0] < count else 'written tensor'} {found[0]} {found[1]}"
        )

    def _example(self, graph: Graph) -> Call:
        """Rows of zeros or ones would hide a wrong graph, so floating-point rows get some noise."""
        call = self._spec.example(graph.manifest.batch_size)
        if self._spec.axes is None:
            return call
        generator = torch.Generator().manual_seed(0)

        def varied(tensor: torch.Tensor) -> torch.Tensor:
            noise = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor)
            return torch.where(tensor == 0, noise, tensor.detach() * (1 - noise / 2))

        pairs = zip(call.tensors, self._spec.axes, strict=True)
        return call.with_tensors(
            [varied(t) if d and t.is_floating_point() else t for t, d in pairs]
        )

    def _weights(self, graph: Graph) -> list[torch.Tensor]:
        return [self._snapshot.tensors[path] for path in graph.calling.weights]

    def _eager(self, graph: Graph, call: Call) -> _Outcome:
        def forward(given: Call) -> Any:
            try:
                args, kwargs = given.arguments()
                return self._spec.model(*args, **kwargs)
            except Exception as error:
                label = self._spec.label
                raise InputError(
                    f"{label} fails on its example inputs: {summary(error)}"
                ) from error

        with self._snapshot.preserved():
            if graph.calling.written_attributes:
                self._undone(graph, call, forward)  # a second call shows whether they matter
            return self._undone(graph, call, forward)

    def _undone(self, graph: Graph, call: Call, run: Callable[[Call], Any]) -> _Outcome:
        inputs = [*self._weights(graph), *call.tensors]
        written = [self._spec.scratch(inputs[i].detach()) for i in graph.calling.written_inputs]
        before = [tensor.clone() for tensor in written]
        size = graph.manifest.batch_size
        with self._spec.context(size), torch.no_grad(), _forked_randomness(inputs):
            try:
                # Aliases, so that an in-place change of shape leaves the caller's tensors alone.
                result = run(call.with_tensors([tensor.view_as(tensor) for tensor in call.tensors]))
                outputs, tree = pytree.tree_flatten(result)
                kept = [v.clone() if isinstance(v, torch.Tensor) else v for v in outputs]
                return _Outcome(kept, [tensor.clone() for tensor in written], tree)
            finally:
                for tensor, saved in zip(written, before, strict=True):
                    tensor.copy_(saved)


def _forked_randomness(tensors: Sequence[torch.Tensor]) -> Any:
    devices = list({tensor.device for tensor in tensors if not tensor.is_cpu})
    if not devices:
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices, device_type=devices[0].type)
