"""A layer's experts, with their tokens sorted once for all of its matmuls."""

import operator
from typing import Any

import torch
from torch import fx

from graph_backend import kernels
from graph_backend.compilers.ascend.passes import matching as m
from graph_backend.compilers.ascend.passes.matching import Rewriter, aten, call, require, shape

_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.slice.Tensor)


def routed(graph: Rewriter, node: fx.Node) -> None:
    """Matches a layer's experts: each token repeated for its experts, two linear layers with an
    activation between them, and the weighted sum for each token.
    """
    total = m.before_cast(node)
    summed = call(total, aten.sum.dim_IntList)
    by_token, weights = m.factors(summed["self"])
    require(len(shape(by_token)) == 3 and summed["dim"] in ([1], [-2]) and not summed["keepdim"])
    tokens, k, hidden = shape(by_token)
    second = m.before_reshapes(by_token)
    down = call(second, kernels.expert_linear)
    require(shape(weights) == (tokens, k, 1) and shape(second)[1] == hidden)
    require(m.are_alike(node, second) and m.spec(weights).dtype.is_floating_point)
    first = _before_activation(down["x"])
    up = call(first, kernels.expert_linear)
    require(up["experts"] is down["experts"])
    x = up["x"] if k == 1 else _before_repeating(up["x"], tokens, k)
    with graph.replacing([node], [x, up["weights"], down["weights"], up["experts"], weights]):
        with graph.graph.inserting_before(first):
            rows, places, counts = _sorted(graph, graph.reshape(x, -1, shape(up["x"])[1]), up, k)
            graph.replace(first, _grouped(graph, rows, up, counts))
        rows = _grouped(graph, second.all_input_nodes[0], down, counts)
        weights = graph.reshape(weights, -1, k)
        graph.replace(node, graph.add(kernels.finalize_routing, rows, places, weights, None))


def alone(graph: Rewriter, node: fx.Node) -> None:
    """A matmul that `routed` has left, as with a bias, sorts its rows and restores them itself."""
    given = call(node, kernels.expert_linear)
    rows, places, counts = _sorted(graph, given["x"], given, 1)
    product = _grouped(graph, rows, given, counts)
    graph.replace(node, graph.add(aten.index_select.default, product, 0, places))
    graph.erase([node])


def shared(graph: Rewriter, node: fx.Node) -> None:
    """Fuses the addition of the shared experts' result into the weighted sum."""

    def with_terms(ours: Any, other: Any) -> None:
        finalized = m.before_reshapes(ours)
        *given, taken = call(finalized, kernels.finalize_routing).values()
        require(taken is None and shape(ours) == shape(other) and m.are_alike(node, ours, other))
        with graph.replacing([node], [*given, other]):
            term = graph.reshape(other, -1, shape(finalized)[1])
            total = graph.add(kernels.finalize_routing, *given, term)
            graph.replace(node, graph.reshape(total, *shape(node)))

    m.in_either_order(with_terms, m.terms(node))


def _sorted(graph: Rewriter, x: fx.Node, linear: dict[str, Any], k: int) -> list[fx.Node]:
    """Adds the call that sorts rows by expert. Its results are the rows, places and counts."""
    experts = m.before_reshapes(linear["experts"])
    is_widened = m.is_cast(experts) and m.spec(experts.args[0]).dtype == torch.int32
    if is_widened and not any(map(graph.is_written, (experts, *experts.all_input_nodes))):
        narrow = experts.args[0]
    else:
        narrow = graph.cast(linear["experts"], torch.int32)
    count = shape(linear["weights"])[0]
    return graph.items(graph.add(kernels.init_routing, x, graph.reshape(narrow, -1, k), count), 3)


def _grouped(graph: Rewriter, rows: fx.Node, linear: dict[str, Any], counts: fx.Node) -> fx.Node:
    weights = graph.add(aten.transpose.int, linear["weights"], -2, -1)
    return graph.add(kernels.grouped_matmul, rows, weights, counts)


def _before_repeating(rows: Any, tokens: Any, k: int) -> Any:
    repeated, depth = m.before_reshapes(rows), shape(rows)[1]
    x = call(repeated, aten.expand.default)["self"]
    require((shape(x), shape(repeated)) == ((tokens, 1, depth), (tokens, k, depth)))
    return x


def _before_activation(node: Any) -> fx.Node:
    """Looks through calls that treat each row alike, and returns the one matmul before them."""
    if m.is_call(node, kernels.expert_linear):
        return node
    if m.is_call(node, *_SPLITS):
        given = call(node, *_SPLITS)
        require(m.is_last(given["dim"], given["self"]))
    elif not (m.is_cast(node) or m.is_call(node, kernels.swiglu, operator.getitem)):
        tags = getattr(node.target, "tags", ())
        require(torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags)
    sources = set(map(_before_activation, node.all_input_nodes))
    require(len(sources) == 1)
    return sources.pop()
