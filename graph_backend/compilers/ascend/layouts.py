"""The edge of a vendor's graph, which takes and gives only contiguous tensors on the device.

A transposed tensor crosses it with its dimensions in memory's order, which needs no copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.compilers.base import Function, TensorSpec

Orders = dict[int, list[int]]  # by position, for the tensors that are transposed


def make_contiguous(graph: fx.Graph) -> dict[str, Any]:
    """Changes the graph's inputs and outputs. Returns the keywords for `adapted`."""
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
    return {"input_orders": input_orders, "copied": copied, "output_orders": output_orders}


def adapted(
    kernel: Function,
    input_orders: Orders,
    copied: Sequence[int],
    output_orders: Orders,
) -> Function:
    def run(*given: torch.Tensor) -> Sequence[Any]:
        inputs = list(given)
        for index, order in input_orders.items():
            inputs[index] = inputs[index].permute(order)
        for index in copied:
            # An ACL graph would keep the first value of a tensor that stayed on the host.
            tensor = inputs[index]
            inputs[index] = (tensor.to("npu") if tensor.is_cpu else tensor).contiguous()
        outputs = list(kernel(*inputs))
        for index, order in output_orders.items():
            outputs[index] = outputs[index].permute(order)
        return outputs

    return run


def _memory_order(spec: TensorSpec) -> list[int]:
    """From the outermost dimension to the innermost. One that takes no memory keeps its place."""
    dimensions, outline = range(len(spec.shape)), spec.outline()
    movable = [each for each in dimensions if outline.shape[each] > 1 and outline.stride(each)]
    by_stride = iter(sorted(movable, key=lambda each: -outline.stride()[each]))
    return [next(by_stride) if each in movable else each for each in dimensions]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(each) for each in range(len(order))]


def _permuted(graph: fx.Graph, node: fx.Node, order: Sequence[int]) -> fx.Node:
    return graph.call_function(torch.ops.aten.permute.default, (node, list(order)))
