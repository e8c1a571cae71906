"""An example's arguments as a trace sees them: without data, and with symbols for open sizes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend._torch_private import pytree
from graph_backend.compilers.sizes import Symbols
from graph_backend.graphs.shapes import TensorShape, evaluate
from graph_backend.graphs.spec import Call, Dynamic, GraphSpec


class FakeInputs:
    """`values` are what the tracer is given: the tensors, and then the symbols in `sizes`."""

    def __init__(
        self,
        tracer: private.FakeTracer,
        spec: GraphSpec,
        bucket: int,
        example: Call,
        *,
        symbolic: bool,
    ) -> None:
        self._example, self._dynamic = example, spec.dynamic_of(bucket)
        self.sizes = _open_sizes(self._dynamic) if self._dynamic and symbolic else {}
        self.symbols = Symbols(tracer, self.sizes)
        self._batch = tracer.symbol(bucket) if symbolic and not self._dynamic else None
        values = {"batch": self._batch}
        if self._dynamic:
            values = self._by_name(list(self.symbols.values.values()))
        with private.without_function_modes():
            leaves = spec.shapes_of(bucket, example).leaves
        shapes: list[Any] = [leaf for leaf in leaves if isinstance(leaf, TensorShape)]
        if not self._dynamic:  # a tensor with no open size keeps the example's strides
            shapes = [shape if symbolic and "batch" in shape.sizes else None for shape in shapes]
        fakes = [_fake(*pair, values) for pair in zip(example.tensors, shapes, strict=True)]
        self.values: list[Any] = [*fakes, *self.symbols.values.values()]

    @property
    def batch_symbol(self) -> Any:
        """It is None if the trace has turned out to be for one batch size."""
        size = None if self._batch is None else self._batch.node.expr
        return None if size is None or size.is_number else size

    def call(self, given: Sequence[Any]) -> Call:
        """Makes the model's call from the tracer's versions of `values`."""
        count = len(self._example.tensors)
        call = self._example.with_tensors(given[:count])
        if not self._dynamic:
            return call
        values = self._by_name(given[count:])
        pairs = zip(call.leaves, self._dynamic.shapes.leaves, strict=True)
        leaves = [evaluate(size, values) if isinstance(size, str) else leaf for leaf, size in pairs]
        return Call(leaves, call.tree)

    def conditions(self, traced: fx.Graph, branches: Sequence[Any]) -> list[str]:
        """Returns the conditions, as Python, under which a dynamic trace is right.

        `branches` are what the model's own Python has asked of the symbols.
        """
        if not self._dynamic:
            return []
        shapes, left_open = self._dynamic.shapes, {symbol.name for symbol in self.sizes}
        pairs = zip(shapes.symbols, self._dynamic.sizes, strict=True)
        values = {traced: self.sizes[symbol] for traced, symbol in self.symbols.by_traced.items()}
        asked = (each for each in branches if each.free_symbols <= values.keys())
        taken = [each if each.subs(values) else ~each for each in asked]
        return [
            *(f"{name} == {size}" for name, size in pairs if name not in left_open),
            *(f"{symbol.name} >= 1" for symbol in self.sizes if symbol.is_positive),
            *self.symbols.conditions([*taken, *_unrecorded_conditions(traced)]),
        ]

    def _by_name(self, open_values: Sequence[Any]) -> dict[str, Any]:
        assert self._dynamic
        values = dict(zip(self._dynamic.shapes.symbols, self._dynamic.sizes, strict=True))
        return values | {s.name: value for s, value in zip(self.sizes, open_values, strict=True)}


def _open_sizes(dynamic: Dynamic) -> dict[Any, int]:
    """A length of 0 or 1 stays a number: a trace there would say nothing of other lengths."""
    import sympy

    sizes = {}
    for name, size in zip(dynamic.shapes.symbols, dynamic.sizes, strict=True):
        is_length = dynamic.shapes.is_length(name)
        if size > 1 or not is_length:
            sizes[sympy.Symbol(name, integer=True, positive=is_length or None)] = size
    return sizes


def _unrecorded_conditions(graph: fx.Graph) -> list[Any]:
    """The tracer takes each size that it does not know as neither 0 nor 1, and does not say so.

    For 1, only `squeeze` computes otherwise: a broadcast of unequal sizes leaves its own condition.
    """
    import sympy

    lengths: dict[Any, None] = {}
    squeezed: dict[Any, None] = {}
    for node in graph.nodes:
        for value in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor):
                lengths |= _expressions(value.shape)
        if isinstance(node.target, private.OpOverload) and "::squeeze" in node.target.name():
            shape = node.all_input_nodes[0].meta["val"].shape
            dimensions = private.named_arguments(node).get("dim", range(len(shape)))
            dimensions = [dimensions] if isinstance(dimensions, int) else dimensions
            squeezed |= _expressions([shape[at] for at in dimensions if shape])
    return [*(size >= 1 for size in lengths), *(sympy.Ne(size, 1) for size in squeezed)]


def _expressions(sizes: Any) -> dict[Any, None]:
    """A size that depends on a tensor's values is computed as in eager mode, so it is left out."""
    symbolic = (size.node for size in sizes if isinstance(size, torch.SymInt))
    return {size.expr: None for size in symbolic if size.has_hint()}


def _fake(like: torch.Tensor, shape: TensorShape | None, values: Mapping[str, Any]) -> torch.Tensor:
    with private.without_function_modes():
        shape = shape or TensorShape(tuple(like.shape), like.stride())
        dtype, device = like.dtype, like.device
    sizes = [evaluate(size, values) for size in shape.sizes]
    if shape.strides is None:
        return torch.empty(sizes, dtype=dtype, device=device)
    strides = [evaluate(stride, values) for stride in shape.strides]
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)
