"""Comparing a graph with the model itself, leaving weights, caches and random state untouched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graph_backend._errors import CompileError, InputError, summary
from graph_backend._torch_private import pytree
from graph_backend.graphs import buckets
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.subject import Call, Subject
from graph_backend.graphs.view import ModelView

# Of a tensor's largest value. Rounding differs with the order of sums; a wrong graph is far off.
TOLERANCES = {"bfloat16": 8e-2, "float16": 2e-2, "float32": 1e-3, "float64": 1e-6}


@dataclass(frozen=True)
class _Outcome:
    outputs: list[Any]
    written: list[torch.Tensor]
    tree: Any


class Checker:
    def __init__(self, subject: Subject, view: ModelView) -> None:
        self._subject, self._view = subject, view

    def exercise(self, graph: Graph) -> None:
        """Run it once, so that a graph that raises does so now and not while serving."""
        call = self._example(graph)
        self._undone(graph, call, lambda given: graph.run(self._weights(graph), given.tensors))

    def compare(self, graph: Graph) -> Any:
        """Raises if the graph is wrong. Returns the structure of the model's result."""
        call = self._example(graph)
        expected = self._eager(graph, call)
        got = self._undone(graph, call, lambda c: graph.run(self._weights(graph), c.tensors))
        if difference := _difference(got, expected, graph.calling.precision):
            written = ", ".join(graph.calling.written_attributes)
            cause = f"forward changes {written}; keep such state in buffers, updated in place"
            raise CompileError(
                f"the graph for batch size {graph.manifest.batch_size} disagrees with eager "
                f"({difference}); " + (cause if written else "try the compiler 'fx' to see why")
            )
        return expected.tree

    def padded_output_axes(self, graph: Graph, rows: int) -> list[list[int]] | None:
        """The outputs' batch dimensions, if padding `rows` to the bucket gives eager's result."""
        axes, bucket = self._subject.axes, graph.manifest.batch_size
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
            lambda c: graph.run_fitted(self._weights(graph), c.tensors, axes, padding, rows),
        )
        output_axes = [
            [d for d, sizes in enumerate(zip(*shapes, strict=False)) if sizes == (bucket, rows)]
            for pair in zip(got.outputs, expected.outputs, strict=False)
            for shapes in [[getattr(value, "shape", ()) for value in pair]]
        ]
        for index, dims in enumerate(output_axes):
            got.outputs[index] = buckets.first_rows(got.outputs[index], dims, rows)
        return None if _difference(got, expected, graph.calling.precision) else output_axes

    def _example(self, graph: Graph) -> Call:
        """Rows of zeros or ones would hide a wrong graph, so floating-point rows get some noise."""
        call = self._subject.example(graph.manifest.batch_size)
        if self._subject.axes is None:
            return call
        generator = torch.Generator().manual_seed(0)

        def varied(tensor: torch.Tensor) -> torch.Tensor:
            noise = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor)
            return torch.where(tensor == 0, noise, tensor.detach() * (1 - noise / 2))

        pairs = zip(call.tensors, self._subject.axes, strict=True)
        return call.with_tensors(
            [varied(t) if d and t.is_floating_point() else t for t, d in pairs]
        )

    def _weights(self, graph: Graph) -> list[torch.Tensor]:
        return [self._view.tensors[path] for path in graph.calling.weights]

    def _eager(self, graph: Graph, call: Call) -> _Outcome:
        def forward(given: Call) -> Any:
            try:
                return self._subject.model(*given.arguments)
            except Exception as error:
                label = self._subject.label
                raise InputError(
                    f"{label} fails on its example inputs: {summary(error)}"
                ) from error

        with self._view.preserved():
            if graph.calling.written_attributes:
                self._undone(graph, call, forward)  # a second call shows whether they matter
            return self._undone(graph, call, forward)

    def _undone(self, graph: Graph, call: Call, run: Callable[[Call], Any]) -> _Outcome:
        inputs = [*self._weights(graph), *call.tensors]
        written = [self._subject.scratch(inputs[i].detach()) for i in graph.calling.written_inputs]
        before = [tensor.clone() for tensor in written]
        with torch.no_grad(), _forked_randomness(inputs):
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


def _difference(got: _Outcome, expected: _Outcome, precision: str) -> str | None:
    if len(got.outputs) != len(expected.outputs):
        return f"{len(got.outputs)} outputs in place of {len(expected.outputs)}"
    for what, ours, theirs in (
        ("output", got.outputs, expected.outputs),
        ("written tensor", got.written, expected.written),
    ):
        for index, (value, reference) in enumerate(zip(ours, theirs, strict=True)):
            if mismatch := mismatch_of(value, reference, precision):
                return f"{what} {index} {mismatch}"
    return None


def mismatch_of(value: Any, reference: Any, precision: str) -> str | None:
    """How a value differs from the reference by more than rounding at `precision` explains."""
    if isinstance(value, float) and isinstance(reference, float):
        value, reference = torch.tensor(value), torch.tensor(reference)
    if not (isinstance(value, torch.Tensor) and isinstance(reference, torch.Tensor)):
        same = type(value) is type(reference) and value == reference
        return None if same else f"is {value!r:.40} in place of {reference!r:.40}"
    if (value.shape, value.dtype) != (reference.shape, reference.dtype):
        return f"is {value.dtype}{[*value.shape]}, not {reference.dtype}{[*reference.shape]}"
    if torch.equal(value, reference):
        return None
    if not (reference.is_floating_point() or reference.is_complex()):
        return f"differs in {int((value != reference).sum())} of {value.numel()} places"
    if reference.element_size() < 4:
        value, reference = value.float(), reference.float()
    largest = float(reference.abs().nan_to_num(0, 0, 0).max())
    allowed = TOLERANCES[precision] * max(largest, 1e-3)
    if torch.allclose(value, reference, rtol=0, atol=allowed, equal_nan=True):
        return None
    return f"is off by {float((value - reference).abs().max()):.3g}, over {allowed:.3g}"
