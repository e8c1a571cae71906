"""Rotary embeddings: of a head's halves, of neighbouring pairs, and of pairs as complex numbers."""

from functools import partial
from typing import Any

import torch
from torch import fx

from graph_backend import kernels
from graph_backend.compilers.ascend.passes import matching as m
from graph_backend.compilers.ascend.passes.matching import Rewriter, aten, call, require, shape

_MOVES = (aten.unsqueeze.default, aten.view.default, aten.transpose.int, aten.slice.Tensor)


def of_halves(graph: Rewriter, node: fx.Node) -> None:
    """Matches `x * cos + cat([-second, first]) * sin`."""

    def with_factors(x: Any, cos: Any, turned: Any, sin: Any) -> None:
        negated, first = _side_by_side(turned)
        require(m.whole_of_halves(first, call(negated, aten.neg.default)["self"]) is x)
        require(shape(cos) == shape(sin) and shape(cos)[-1:] == shape(x)[-1:])
        require(shape(node) == shape(x) and m.are_alike(node, x, cos, sin))
        graph.fuse(node, kernels.rotary, x, cos, sin)

    left, right = map(m.factors, m.terms(node))
    m.in_either_order(lambda *pair: m.in_either_order(partial(with_factors, *pair), right), left)


def of_pairs(graph: Rewriter, node: fx.Node) -> None:
    """Matches `cat([even * cos - odd * sin, odd * cos + even * sin])`."""
    real, imaginary = _side_by_side(node)
    (even, cos), (odd, sin) = map(m.factors, m.terms(real, aten.sub.Tensor))
    require(set(map(m.factors, m.terms(imaginary))) == {(odd, cos), (even, sin)})
    x = _every_other(even, 0)
    require(_every_other(odd, 1) is x and shape(node) == shape(x))
    require(shape(cos) == shape(sin) and shape(cos)[-1:] == shape(even)[-1:] == shape(odd)[-1:])
    require(m.are_alike(node, x, cos, sin))
    graph.fuse(node, kernels.interleaved_rotary, x, cos, sin)


def _side_by_side(node: Any) -> list[fx.Node]:
    given = call(node, aten.cat.default)
    require(len(given["tensors"]) == 2 and m.is_last(given["dim"], node))
    return list(given["tensors"])


def _every_other(node: Any, start: int) -> Any:
    given = call(node, aten.slice.Tensor)
    require(m.is_last(given["dim"], node) and (given["start"] or 0, given["step"]) == (start, 2))
    return given["self"]


class OfComplexPairs:
    """Matches `view_as_real(view_as_complex(x) * polar(...))`, which no vendor's graph takes.

    It runs before the graph is cut into pieces, so it describes all that it adds.
    """

    def __init__(self) -> None:
        self._parts: dict[fx.Node, tuple[fx.Node, fx.Node]] = {}

    def __call__(self, graph: Rewriter, node: fx.Node) -> None:
        product = call(m.before_reshapes(m.before_cast(node)), aten.view_as_real.default)["self"]
        numbers, turns = m.factors(product)
        pairs = call(numbers, aten.view_as_complex.default)["self"]
        wide = m.before_reshapes(pairs)
        x = m.before_cast(wide)
        *leading, half = shape(numbers)
        require(shape(x) == shape(node) == (*leading, 2 * half) and m.are_alike(node, x))
        require(shape(turns)[-1:] == (half,) and m.spec(turns).dtype == torch.complex64)
        require(m.spec(wide).dtype == torch.float32)

        def add(target: Any, new_shape: Any, *arguments: Any, **keywords: Any) -> fx.Node:
            added = graph.add(target, *arguments, **keywords)
            return m.described(added, x, new_shape, m.spec(x).dtype)

        with graph.replacing([node], [x, turns]):
            cos, sin = self._real_parts(graph, turns)
            turned = add(kernels.interleaved_rotary, shape(x), x, cos, sin)
            halves = add(aten.view.default, (*leading, 2, half), turned, [*leading, 2, half])
            moved = add(aten.transpose.int, (*leading, half, 2), halves, -1, -2)
            halves.meta["storages"] = moved.meta["storages"] = turned.meta["storages"]
            moved.meta["spec"] = m.spec(halves).permuted([*range(len(leading)), -1, -2])
            contiguous = torch.contiguous_format
            paired = add(aten.clone.default, shape(moved), moved, memory_format=contiguous)
            paired.meta["storages"] = node.meta["storages"]
            graph.replace(node, graph.add(aten.view.default, paired, list(shape(x))))

    def _real_parts(self, graph: Rewriter, node: fx.Node) -> tuple[fx.Node, fx.Node]:
        """Adds cos and sin at the place of the complex tensor, and so once for all layers."""
        require(not graph.is_written(node) and m.spec(node).dtype == torch.complex64)

        def add(target: Any, *arguments: Any, like: fx.Node = node) -> fx.Node:
            with graph.graph.inserting_before(node):
                added = graph.add(target, *arguments)
            return m.described(added, like, shape(like), torch.float32)

        if node in self._parts:
            return self._parts[node]
        if m.is_call(node, aten.polar.default):
            length, angle = node.all_input_nodes[0], node.all_input_nodes[-1]
            waves = (add(wave, angle, like=angle) for wave in (aten.cos.default, aten.sin.default))
            cos, sin = (add(aten.mul.Tensor, wave, length) for wave in waves)
        else:
            is_scaled = m.is_call(node, aten.mul.Tensor) and type(node.args[1]) in (int, float)
            require(is_scaled or m.is_call(node, *_MOVES))
            sources = self._real_parts(graph, node.all_input_nodes[0])
            cos, sin = (add(node.target, each, *node.args[1:]) for each in sources)
            if not is_scaled:
                for view, source in zip((cos, sin), sources, strict=True):
                    view.meta["spec"] = m.spec(node)._replace(dtype=torch.float32)
                    view.meta["storages"] = source.meta["storages"]
        self._parts[node] = cos, sin
        return cos, sin


def pairs_made_halves_again(graph: Rewriter, node: fx.Node) -> None:
    """Drops both moves where `OfComplexPairs` has restored pairs, and they are then parted."""
    pairs = _last_two_swapped(call(node, aten.clone.default)["self"])
    halves = _last_two_swapped(m.before_reshapes(pairs))
    turned = m.before_reshapes(halves)
    require(
        m.is_call(turned, kernels.interleaved_rotary) and shape(halves)[-2:] == shape(node)[-2:]
    )
    require(not (graph.is_written(node) or graph.is_written(turned)))  # they become one tensor
    graph.fuse(node, aten.reshape.default, turned, list(shape(node)))


def _last_two_swapped(node: Any) -> Any:
    given, rank = call(node, aten.transpose.int), len(shape(node))
    require({given["dim0"] % rank, given["dim1"] % rank} == {rank - 1, rank - 2})
    return given["self"]
