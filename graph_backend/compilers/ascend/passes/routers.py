"""The routers of mixtures of experts.

One is fused only where it feeds our experts, which take a token's experts in any order.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from graph_backend import kernels
from graph_backend.compilers.ascend.passes import matching as m
from graph_backend.compilers.ascend.passes.matching import Rewriter, aten, call, require, shape

GATING = (kernels.softmax_gating, kernels.grouped_softmax_gating, kernels.sigmoid_gating)


class _Groups(NamedTuple):
    scores: fx.Node  # [tokens, experts], before any is hidden
    of_groups: fx.Node  # [tokens, number]
    number: int
    chosen: int


def softmax(graph: Rewriter, node: fx.Node) -> None:
    """Matches `logits.softmax().topk(k)`, perhaps within the groups that have the best experts."""
    scores, k = _top_k(node)
    weights, experts = (_only_item(node, index) for index in (0, 1))
    target, numbers = kernels.softmax_gating, [k]
    if m.is_call(scores, aten.masked_fill.Scalar):
        groups = _groups(scores, hidden_as=0)
        best = call(m.item(groups.of_groups, 0), aten.max.dim)
        require(m.is_last(best["dim"], best["self"]))
        _require_grouped(best["self"], groups)
        scores = groups.scores
        target, numbers = kernels.grouped_softmax_gating, [k, groups.number, groups.chosen]
    given = call(scores, aten._softmax.default)
    require(m.is_last(given["dim"], scores) and m.spec(scores).dtype == torch.float32)
    _fuse(graph, weights, experts, target, given["self"], *numbers)


def sigmoid(graph: Rewriter, node: fx.Node) -> None:
    """Experts are chosen with a bias, perhaps within the groups that have the best two. Their
    weights, without the bias, are normalised and then perhaps scaled."""
    normalised, scale = m.factors(node) if m.is_call(node, aten.mul.Tensor) else (node, 1)
    quotient = call(normalised, aten.div.Tensor, aten.div_.Tensor)
    chosen, total, epsilon = quotient["self"], quotient["other"], 0
    if m.is_call(total, aten.add.Tensor):
        total, epsilon = m.terms(total)
    require({type(scale), type(epsilon)} <= {int, float})
    summed = call(total, aten.sum.dim_IntList)
    require(summed["self"] is chosen and m.is_last(summed["dim"], chosen) and summed["keepdim"])
    gathered = call(chosen, aten.gather.default)
    scores, experts = gathered["self"], gathered["index"]
    require(m.is_last(gathered["dim"], chosen) and m.are_alike(node, total, scores))
    biased, k = _top_k(m.item(experts, 1))
    count, chosen_groups = 1, 1
    if m.is_call(biased, aten.masked_fill.Scalar):
        groups = _groups(biased, hidden_as=-math.inf)
        summed = call(groups.of_groups, aten.sum.dim_IntList)
        best = call(m.item(summed["self"], 0), aten.topk.default)
        require(m.is_last(summed["dim"], summed["self"]) and m.is_last(best["dim"], best["self"]))
        require(best["k"] == 2 and best["largest"])
        _require_grouped(best["self"], groups)
        biased, _, count, chosen_groups = groups
    bias = None
    if biased is not scores:
        unbiased, bias = m.terms(biased)
        require(unbiased is scores and shape(bias) == shape(scores)[1:])
    require(m.spec(scores).dtype == m.spec(biased).dtype == torch.float32)
    logits = call(scores, aten.sigmoid.default)["self"]
    numbers = k, count, chosen_groups, float(epsilon), float(scale)
    _fuse(graph, node, experts, kernels.sigmoid_gating, logits, bias, *numbers)


def _fuse(graph: Rewriter, weights: fx.Node, experts: fx.Node, target: Any, *given: Any) -> None:
    require(_feeds_experts(experts))
    results = weights, experts
    with graph.replacing(results, given), graph.graph.inserting_before(min(results)):
        wide: Any = fx.map_arg(given, lambda each: graph.cast(each, torch.float32))
        new_weights, narrow = graph.items(graph.add(target, *wide), 2)
        m.described(narrow, experts, shape(experts), torch.int32)
        graph.replace(weights, new_weights)
        graph.replace(experts, graph.cast(narrow, torch.int64))


def _feeds_experts(node: fx.Node) -> bool:
    return any(
        user.target is kernels.expert_linear
        or (m.before_reshapes(user) is not user and _feeds_experts(user))
        for user in node.users
    )


def _only_item(node: fx.Node, index: int) -> fx.Node:
    found = [user for user in node.users if user.args == (node, index)]
    require(len(found) == 1)
    return found[0]


def _top_k(node: Any) -> tuple[Any, int]:
    given = call(node, aten.topk.default)
    scores = given["self"]
    require(len(shape(scores)) == 2 and m.is_last(given["dim"], scores) and given["largest"])
    require(type(given["k"]) is int)
    return scores, given["k"]


def _groups(node: Any, hidden_as: float) -> _Groups:
    """Matches `scores.masked_fill(~mask)`, where the mask marks all experts of the best groups."""
    filled = call(node, aten.masked_fill.Scalar)
    scores, mask = filled["self"], call(filled["mask"], aten.bitwise_not.default)["self"]
    require(filled["value"] == hidden_as and m.is_cast(mask) and shape(mask) == shape(scores))
    spread = m.before_reshapes(mask.args[0])
    column = call(spread, aten.expand.default)["self"]
    marks = call(m.before_reshapes(column), aten.scatter_.value, aten.scatter.value)
    call(marks["self"], aten.zeros_like.default)
    of_groups, chosen = _top_k(m.item(marks["index"], 1))
    (tokens, experts), count = shape(scores), shape(of_groups)[1]
    require(m.is_last(marks["dim"], marks["self"]) and marks["value"] == 1)
    require(shape(marks["self"]) == (tokens, count) and shape(column) == (tokens, count, 1))
    require(shape(spread) == (tokens, count, experts // count))
    return _Groups(scores, of_groups, count, chosen)


def _require_grouped(node: Any, groups: _Groups) -> None:
    tokens, experts = shape(groups.scores)
    require(m.before_reshapes(node) is groups.scores)
    require(shape(node) == (tokens, groups.number, experts // groups.number))
