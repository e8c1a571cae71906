"""A vendor's graph takes and gives only contiguous tensors on the device, so others are adapted.

A transposed tensor is passed with its dimensions in memory's order, which needs no copy.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.compilers.base import TensorSpec

Orders = dict[int, list[int]]  # by position, for the tensors that are transposed


class Layouts(NamedTuple):
    """What each call does to its tensors, after `make_contiguous` has changed the graph."""

    input_orders: Orders
    copied: list[int]
    output_orders: Orders

    def to_graph(self, given: Sequence[Any]) -> list[Any]:
        inputs = _in_order(given, self.input_orders)
        for index in self.copied:
            # An ACL graph would keep the first value of a tensor that stayed on the host.
            tensor = inputs[index]
            inputs[index] = (tensor.to("npu") if tensor.is_cpu else tensor).contiguous()
        return inputs

    def from_graph(self, outputs: Sequence[Any]) -> list[Any]:
        return _in_order(outputs, self.output_orders)


def _in_order(given: Sequence[Any], orders: Orders) -> list[Any]:
    tensors = list(given)
    for index, order in orders.items():
        tensors[index] = tensors[index].permute(order)
    return tensors


def make_contiguous(graph: fx.Graph) -> Layouts:
    """Changes the graph so that its inputs and outputs are contiguous."""
    written = private.written_storages(graph)
    inputs = graph.find_nodes(op="placeholder")
    input_orders: Orders = {}
    output_orders: Orders = {}
    copied = []
    for index, node in enumerate(inputs):
        spec = node.meta["spec"]
        order = _memory_order(spec)
        given = spec.permuted(order)
        if not (node.meta.get("fixed") and spec.device == "npu") and written.isdisjoint(
            node.meta["storages"]
        ):
            copied.append(index)
            given = given.contiguous()
        node.meta["spec"] = given._replace(device="npu")
        if order != sorted(order):
            input_orders[index] = order
            with graph.inserting_after(inputs[-1]):
                restored = _permuted(graph, node, _inverse(order))
            node.replace_all_uses_with(restored, lambda user, new=restored: user is not new)  # type: ignore[misc]

    output = graph.output_node()
    results: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    for index, node in enumerate(results):
        order = _memory_order(node.meta["spec"])
        if order != sorted(order):
            output_orders[index] = _inverse(order)
            with graph.inserting_before(output):
                results[index] = _permuted(graph, node, order)
    output.args = (tuple(results),)
    return Layouts(input_orders, copied, output_orders)


def _memory_order(spec: TensorSpec) -> list[int]:
    """Sorts dimensions from outermost to innermost. One that takes no memory keeps its place."""
    dimensions, outline = range(len(spec.shape)), spec.outline()
    movable = [each for each in dimensions if outline.shape[each] > 1 and outline.stride(each)]
    by_stride = iter(sorted(movable, key=lambda each: -outline.stride()[each]))
    return [next(by_stride) if each in movable else each for each in dimensions]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(each) for each in range(len(order))]


def _permuted(graph: fx.Graph, node: fx.Node, order: Sequence[int]) -> fx.Node:
    return graph.call_function(torch.ops.aten.permute.default, (node, list(order)))
