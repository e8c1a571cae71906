"""RMS norms and SwiGLU."""

import contextlib
from typing import Any

import torch
from torch import fx

from graph_backend import kernels
from graph_backend.compilers.ascend.passes import matching as m
from graph_backend.compilers.ascend.passes.matching import Rewriter, aten, call, require, shape


def rms_norm(graph: Rewriter, node: fx.Node) -> None:
    def with_weight(weight: Any, scaled: Any) -> None:
        x, epsilon = m.in_either_order(_normalised, m.factors(m.before_cast(scaled)))
        require(shape(weight) == shape(x)[-1:] and m.are_alike(node, x, weight))
        # Through a narrower dtype than the result's, it would be another function.
        require(m.spec(scaled).dtype == m.spec(x).dtype)
        graph.fuse(node, kernels.rms_norm, x, weight, epsilon)

    m.in_either_order(with_weight, m.factors(node))


def _normalised(wide: Any, root: Any) -> tuple[fx.Node, float]:
    mean, epsilon = m.terms(call(root, aten.rsqrt.default)["self"])
    averaged, x = call(mean, aten.mean.dim), m.before_cast(wide)
    square = call(averaged["self"], aten.pow.Tensor_Scalar)
    require(isinstance(epsilon, float) and m.spec(wide).dtype == torch.float32)
    require((m.before_cast(square["self"]), square["exponent"]) == (x, 2))
    require(m.is_last(averaged["dim"], x) and averaged["keepdim"])
    return x, epsilon


def add_rms_norm(graph: Rewriter, node: fx.Node) -> None:
    """Fuses a norm with the sum before it. The sum is a result too, so it may have other users."""
    given = call(node, kernels.rms_norm)
    total, weight = given["x"], given["weight"]
    first, second = m.terms(total)
    require(first is not second and shape(first) == shape(second) != ())
    require(m.are_alike(total, first, second) and m.is_contiguous(total))
    # It takes the place of the sum, where both must be as they are at the norm.
    require(
        weight.op == "placeholder" and not (graph.is_written(total) or graph.is_written(weight))
    )
    with graph.graph.inserting_before(total):
        pair = graph.add(kernels.add_rms_norm, first, second, weight, given["epsilon"])
        for old, new in zip((node, total), graph.items(pair, 2), strict=True):
            graph.replace(old, new)
    graph.erase([total, node])


def swiglu(graph: Rewriter, node: fx.Node) -> None:
    def with_gate(activated: Any, up: Any) -> None:
        gate = call(activated, aten.silu.default)["self"]
        require(shape(gate) == shape(up) != () and m.are_alike(node, gate, up))
        with contextlib.suppress(m.NoMatchError):
            return graph.fuse(node, kernels.swiglu, m.whole_of_halves(gate, up))
        with graph.replacing([node], [gate, up]):
            gate_up = graph.add(aten.cat.default, [gate, up], -1)
            graph.replace(node, graph.add(kernels.swiglu, gate_up))

    m.in_either_order(with_gate, m.factors(node))
