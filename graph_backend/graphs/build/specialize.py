"""From a symbolic trace to the graph for one batch size, or to a dynamic graph.

Each node gets `meta["spec"]` (see Piece), `meta["storages"]`, the memory that its tensors live
in, and `meta["static"]`, which is false where a size or a number is known only once it has run.
"""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend._errors import TraceError
from graph_backend.cache.key import digest_json
from graph_backend.compilers.base import TensorSpec
from graph_backend.compilers.source import CONSTANT_WRITERS, render
from graph_backend.graphs.build.trace import Trace

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _Sizes:
    """Puts `values` in place of the tracer's symbols."""

    def __init__(self, values: Mapping[Any, Any]) -> None:
        self._values, self._symbols = values, set(values.values())
        self._known: dict[Any, Any] = {}

    def number(self, value: Any) -> Any:
        """Returns None if it depends on a tensor's values, or varies and is no size."""
        if not isinstance(value, _SYMBOLIC):
            return value
        key = (value.node.expr, value.node.pytype)
        if key not in self._known:
            result = value.node.expr.subs(self._values)
            if not result.free_symbols:
                self._known[key] = value.node.pytype(result)
            else:
                is_size = value.node.pytype is int and result.free_symbols <= self._symbols
                self._known[key] = result if is_size else None
        return self._known[key]

    def spec(self, tensor: torch.Tensor) -> TensorSpec | None:
        shape = tuple(map(self.number, tensor.shape))
        stride = tuple(map(self.number, tensor.stride()))
        if None in shape or None in stride:
            return None
        # The stride of a dimension of one means nothing, and must not tell equal pieces apart.
        stride = tuple(
            1 if size in (0, 1) else step for size, step in zip(shape, stride, strict=True)
        )
        return TensorSpec(shape, stride, tensor.dtype, tensor.device.type)


def specialize(trace: Trace, batch_size: int) -> fx.Graph:
    sizes = _Sizes(trace.named if trace.symbol is None else {trace.symbol: batch_size})
    graph = fx.Graph()
    copies: dict[fx.Node, Any] = {
        node: sizes.number(node.meta["val"])
        for node in trace.module.graph.find_nodes(op="placeholder")
        if isinstance(node.meta.get("val"), torch.SymInt)
    }
    rest = (node for node in trace.module.graph.nodes if node.op != "placeholder")
    for node in (*trace.inputs, *rest):
        value: Any = node.meta.get("val")
        if node.op == "output":
            graph.output(tuple(fx.map_arg(node.args[0], copies.__getitem__)))  # type: ignore[arg-type]
        elif isinstance(value, (*_SYMBOLIC, int, float)) and sizes.number(value) is not None:
            copies[node] = sizes.number(value)
        elif node.target is torch.ops.aten.size.default and None not in map(sizes.number, value):
            copies[node] = list(map(sizes.number, value))
        else:
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.meta = {name: node.meta.get(name) for name in ("fixed", "format")}
            # Entries and generated code quote it, so it must not tell where the sources lie.
            copy.meta["stack_trace"] = os.path.basename(node.meta.get("stack_trace") or "") or None
            if node.op == "get_attr":
                value = copy.meta["constant"] = _constant(trace.module, node)
            _annotate(copy, value, sizes)
    return graph


def graph_digest(trace: Trace, batch_size: int) -> str:
    """Hashes all that an entry is built from, so it stands in for whatever the model has read."""
    graph = specialize(trace, batch_size)
    inputs = [(str(n.meta["spec"]), n.meta["fixed"]) for n in graph.find_nodes(op="placeholder")]
    calling = trace.weights, trace.written_attributes, trace.reads_strides, trace.enters_autocast
    return digest_json([render(graph), inputs, repr(trace.output_tree), calling, *trace.holds_if])


def _constant(module: fx.GraphModule, node: fx.Node) -> Any:
    value = getattr(module, str(node.target))
    real = getattr(value, "real_obj", value)  # torch wraps an engine's own type in a fake
    if type(real) in CONSTANT_WRITERS:
        return real
    if not isinstance(value, torch.Tensor) or private.has_operator_overrides(value):
        user = next(iter(node.users), node)
        raise TraceError(
            f"{user.target} at {user.meta.get('stack_trace') or 'the model'} takes a "
            f"{type(value).__name__}, which cannot be stored in a graph; use tensor operations"
        )
    return value


def _annotate(node: fx.Node, value: Any, sizes: _Sizes) -> None:
    values = [v for v in (value if isinstance(value, list | tuple) else [value]) if v is not None]
    tensors = [item for item in values if isinstance(item, torch.Tensor)]
    specs = [sizes.spec(tensor) for tensor in tensors]
    node.meta["spec"] = specs[0] if isinstance(value, torch.Tensor) else None
    node.meta["storages"] = [private.storage_id(tensor) for tensor in tensors]
    node.meta["static"] = len(tensors) == len(values) and None not in specs
