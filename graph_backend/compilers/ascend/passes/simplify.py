"""Passes that only take work away. On a device each call is a launch, however small."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.compilers.ascend.passes import matching as m
from graph_backend.compilers.ascend.passes.matching import Rewriter, aten, call, require
from graph_backend.kernels.library import KERNELS

Storages = Callable[[fx.Node], Sequence[int]]
_BY_STRIDES = (aten.as_strided.default, aten.as_strided_scatter.default, aten.view.dtype)


def share_equal_calls(graph: fx.Graph, storages: Storages = lambda n: n.meta["storages"]) -> None:
    """Keeps one of each set of equal calls.

    Otherwise each layer would compute its slots again, and each part of a merged layer all of it.
    """
    targets = (target for node in graph.nodes for target in private.written_arguments(node))
    written = {storage for target in targets for storage in storages(target)}
    returned = {each for node in graph.output_node().all_input_nodes for each in storages(node)}
    known: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        if not _is_function_of_its_arguments(node) or not returned.isdisjoint(storages(node)):
            continue
        if all(written.isdisjoint(storages(each)) for each in (node, *node.all_input_nodes)):
            first = known.setdefault(repr([str(node.target), node.args, node.kwargs]), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def traced_storages(node: fx.Node) -> list[int]:
    """Reads a node's storages from its fake value, for a graph that has just been traced."""
    values = private.pytree.tree_leaves(node.meta.get("val"))
    return [private.storage_id(each) for each in values if isinstance(each, torch.Tensor)]


def _is_function_of_its_arguments(node: fx.Node) -> bool:
    if not isinstance(node.target, private.OpOverload):
        return node.target is operator.getitem
    if node.target.namespace != "aten":  # others may write, or talk to other ranks, and not say so
        return bool(node.target.name().endswith("npu_dtype_cast"))
    is_random = torch.Tag.nondeterministic_seeded in node.target.tags
    return not (is_random or private.is_mutable(node.target) or "empty" in node.target.name())


def split_of_cat(graph: Rewriter, node: fx.Node) -> None:
    """Drops a split of a `cat`: a model joins its query's parts, and our attention parts them."""
    require(m.is_call(node, operator.getitem))
    split = call(node.args[0], aten.split_with_sizes.default)
    whole = split["self"]
    joined = call(whole, aten.cat.default)
    require(m.is_last(split["dim"], whole) and m.is_last(joined["dim"], whole))
    require([m.shape(each)[-1] for each in joined["tensors"]] == list(split["split_sizes"]))
    source = joined["tensors"][node.args[1]]
    require(m.are_alike(source, node) and not (graph.is_written(source) or graph.is_written(whole)))
    require(m.is_contiguous(whole) and _only_values_are_read(node))
    copy = graph.add(aten.contiguous.default, source)
    node.replace_all_uses_with(m.described(copy, node, m.shape(node), m.spec(node).dtype))


def _only_values_are_read(node: fx.Node) -> bool:
    return all(
        user.target in KERNELS
        or user.target is aten.clone.default
        or (_is_view(user) and user.target not in _BY_STRIDES and _only_values_are_read(user))
        for user in node.users
    )


def _is_view(node: fx.Node) -> bool:
    return bool(getattr(node.target, "is_view", False))


def transposed_back(graph: Rewriter, node: fx.Node) -> None:
    """Drops two opposite transposes, as of a weight that is stored in the vendor's order."""
    outer = call(node, aten.transpose.int)
    inner = call(outer["self"], aten.transpose.int)
    rank = len(m.shape(inner["self"]))
    swaps = [{given["dim0"] % rank, given["dim1"] % rank} for given in (outer, inner)]
    require(swaps[0] == swaps[1] and all(user.target in KERNELS for user in node.users))
    node.replace_all_uses_with(inner["self"])


def moved_at_the_edge(graph: Rewriter, node: fx.Node) -> None:
    """Drops an input's move to the device, since a vendor's graph gets its inputs there."""
    source = call(node, aten._to_copy.default)["self"]
    require(source.op == "placeholder" and m.spec(source).device == "cpu")
    require(m.spec(source)._replace(device="npu") == m.spec(node))
    require(not (graph.is_written(node) or graph.is_written(source) or _leaves_the_graph(node)))
    node.replace_all_uses_with(source)
    graph.erase([node])


def for_ge(graph: fx.Graph) -> None:
    """Removes copies from a traced graph with fixed shapes and no writes.

    GE has no strides, so it copies for each view that is no reshape, and for each clone.
    """
    if any(node.target in _BY_STRIDES for node in graph.nodes):
        return
    for node in list(graph.nodes):
        with graph.inserting_before(node):
            simpler = _as_reshape(node) or _as_linear(node) or _untransposed(node)
        if simpler:
            simpler.meta = simpler.meta or node.meta
            node.replace_all_uses_with(simpler)


def _as_reshape(node: fx.Node) -> fx.Node | None:
    if not (node.args and isinstance(source := node.args[0], fx.Node)):
        return None
    before, after = (getattr(each.meta.get("val"), "shape", None) for each in (source, node))
    if before is None or after is None or not m.keeps_order(node.target, node.args, before, after):
        return None
    if _follows_a_transpose(source) or (
        node.target is aten.clone.default and _leaves_the_graph(node)
    ):
        return None
    return node.graph.call_function(aten.reshape.default, (source, list(after)))


def _follows_a_transpose(node: Any) -> bool:
    """torchair's view optimisation loses a transpose before a reshape that has to copy."""
    while m.is_call(node, aten.reshape.default, aten.view.default):
        node = node.args[0]
    return m.is_call(node, aten.transpose.int, aten.permute.default, aten.t.default)


def _leaves_the_graph(node: fx.Node) -> bool:
    return any(
        user.op == "output"
        or user.target is aten.copy_.default
        or (_may_alias(user) and _leaves_the_graph(user))
        for user in node.users
    )


def _may_alias(node: fx.Node) -> bool:
    return _is_view(node) or node.target in (operator.getitem, aten._unsafe_view.default)


def _as_linear(node: fx.Node) -> fx.Node | None:
    """Makes `x @ weight.t()` one call, which reads the weight in place, also in NZ format."""
    if node.target is not aten.mm.default or not node.meta["val"].is_floating_point():
        return None
    x, weight = node.args
    if not m.is_call(weight, aten.t.default):
        return None
    return node.graph.call_function(torch.ops.npu.npu_linear.default, (x, weight.args[0]))


def _untransposed(node: fx.Node) -> Any:
    if not (m.is_call(node, aten.transpose.int) and m.is_call(inner := node.args[0], node.target)):
        return None
    undoes_it = node.args[1:] == inner.args[1:]
    return inner.args[0] if undoes_it and not _leaves_the_graph(node) else None
