"""An FX pass that turns matmuls of a few rows with weights into our `linear` operator.

A dynamic graph may have few rows at any call. Cut at its matmuls, its layers also share pieces.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend import kernels
from graph_backend.compilers.sizes import is_symbolic
from graph_backend.kernels.cpu import DTYPES, is_faster_than_torch

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
# A model that asks for a narrow weight's dtype or device leaves an unused cast behind.
_LEFT_OVER = (aten.t.default, aten._to_copy.default, kernels.linear, *_RESHAPES)


def fuse_projections(graph: fx.Graph) -> None:
    """Matmuls with the same input become one call, at the place of the first."""
    written = private.written_storages(graph)
    groups: dict[Any, list[tuple[fx.Node, fx.Node, fx.Node, fx.Node | None]]] = defaultdict(list)
    for node in graph.nodes:
        if parts := _parts(node):
            x = source = parts[0]
            while source.target in _RESHAPES:
                source = source.args[0]  # type: ignore[assignment]
            read = (storage for part in parts if part for storage in part.meta["storages"])
            group = source, x.meta["spec"], parts[1].meta["spec"].dtype
            groups[group if written.isdisjoint(read) else node].append((node, *parts))
    replaced: dict[Any, Any] = {}
    for members in groups.values():
        matmuls, inputs, weights, biases = zip(*members, strict=True)
        with graph.inserting_before(matmuls[0]):
            x = replaced.get(inputs[0], inputs[0])
            call = graph.call_function(kernels.linear, (x, list(weights), list(biases)))
            storages = [matmul.meta["storages"][0] for matmul in matmuls]
            call.meta = matmuls[0].meta | {"spec": None, "storages": storages}
            for index, matmul in enumerate(matmuls):
                replaced[matmul] = graph.call_function(operator.getitem, (call, index))
                replaced[matmul].meta = matmul.meta
                matmul.replace_all_uses_with(replaced[matmul])
    for node in reversed(graph.nodes):
        if not node.users and (node in replaced or node.target in _LEFT_OVER):
            graph.erase_node(node)


def _parts(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node | None] | None:
    """Returns a matmul's input, weight and bias, or None if our `linear` should not take it."""
    given: Any = (None, *node.args)
    if node.target is operator.getitem and given[1].target is kernels.linear:
        x, weights, biases = given[1].args  # of a layer with narrow weights
        layer = x, weights[given[2]], biases[given[2]]
        are_inputs = all(each is None or each.op == "placeholder" for each in layer[1:])
        return layer if are_inputs and node.meta["static"] else None
    if node.target not in (aten.mm.default, aten.addmm.default):
        return None
    bias, x, transposed = given[-3:]
    if node.kwargs or not node.meta["static"] or transposed.target is not aten.t.default:
        return None
    weight, spec = transposed.args[0], node.meta["spec"]
    rows, columns = spec.shape
    if weight.op != "placeholder" or spec.dtype not in DTYPES:
        return None
    depth, dtypes = weight.meta["spec"].shape[1], (spec.dtype, weight.meta["spec"].dtype)
    if not (is_symbolic(rows) or (rows and is_faster_than_torch(rows, depth, *dtypes))):
        return None
    if bias and (bias.op != "placeholder" or bias.meta["spec"].shape != (columns,)):
        return None
    return (x, weight, bias) if weight.meta["spec"].stride[1] == 1 else None
