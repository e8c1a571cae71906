"""FX passes that put our fused operators into the graphs of stock models."""

import operator
from collections.abc import Iterator
from typing import Any, TypeGuard

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend import kernels

aten = torch.ops.aten
# torch-npu traces a cast as an operator of its own.
_CASTS = ("aten::_to_copy", "npu::_npu_dtype_cast", "npu::npu_dtype_cast")
_Call = tuple[Any, ...]


def fuse(graph: fx.Graph) -> None:
    """Nodes need `meta["spec"]` and `meta["storages"]`, and new ones get neither."""
    written = private.written_storages(graph)
    # Matched before any is applied, and never near a write, past which a read must not move.
    matches = [
        (node, call)
        for node in graph.nodes
        if (call := _rms_norm(node) or _rotary(node) or _swiglu(node))
        and not (written and _reaches(node, written, call))
    ]
    current: dict[fx.Node, fx.Node] = {}
    for node, (target, *arguments) in matches:
        given = fx.map_arg(tuple(arguments), lambda source: current.get(source, source))
        with graph.inserting_before(node):
            if target is kernels.swiglu:
                given = (_joined(graph, *given),)  # type: ignore[arg-type]
            current[node] = _replace(node, graph.call_function(target, given))
    for norm in graph.find_nodes(op="call_function", target=kernels.rms_norm):
        _join_residual(graph, norm, written)
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or node.is_impure())


def _rms_norm(node: fx.Node) -> _Call | None:
    for weight, scaled in _factors(node):
        for wide, root in _factors(_uncast(scaled)):
            if not (_is(root, aten.rsqrt.default) and _is_sum(shifted := root.args[0])):
                continue
            mean, epsilon = shifted.args
            if not (_is(mean, aten.mean.dim) and isinstance(epsilon, float)):
                continue
            square, x = mean.args[0], _uncast(wide)
            if (
                _is(square, aten.pow.Tensor_Scalar)
                and (_uncast(square.args[0]), square.args[1]) == (x, 2)
                and mean.args[1:] in (([-1], True), ([len(_shape(x)) - 1], True))
                and _shape(weight) == _shape(x)[-1:]
                and wide.meta["spec"].dtype == torch.float32
                and _alike(node, x, weight)
            ):
                return kernels.rms_norm, x, weight, epsilon
    return None


def _rotary(node: fx.Node) -> _Call | None:
    if not _is_sum(node):
        return None
    for x, cos in _factors(node.args[0]):
        for turned, sin in _factors(node.args[1]):
            if not (_is(turned, aten.cat.default) and _alike(node, x, cos, sin)):
                continue
            match turned.args:
                case ([fx.Node() as negated, fx.Node() as first], dimension) if (
                    dimension in (-1, len(_shape(x)) - 1)
                    and _is(negated, aten.neg.default)
                    and _are_halves(first, negated.args[0]) is x
                    and _shape(cos) == _shape(sin)
                    and _shape(cos)[-1:] == _shape(x)[-1:]
                    and _shape(node) == _shape(x)
                ):
                    return kernels.rotary, x, cos, sin
    return None


def _swiglu(node: fx.Node) -> _Call | None:
    for activated, up in _factors(node):
        if _is(activated, aten.silu.default) and _alike(node, activated, up):
            return (kernels.swiglu, activated.args[0], up) if _same(activated, up) else None
    return None


def _joined(graph: fx.Graph, gate: fx.Node, up: fx.Node) -> fx.Node:
    return _are_halves(gate, up) or graph.call_function(aten.cat.default, ([gate, up], -1))


def _join_residual(graph: fx.Graph, norm: fx.Node, written: set[int]) -> None:
    total, weight, epsilon = norm.args
    if not (_is_sum(total) and isinstance(weight, fx.Node) and weight.op == "placeholder"):
        return
    terms = total.all_input_nodes
    if len(terms) != 2 or not (_alike(total, *terms) and _same(*terms)):
        return
    if written.isdisjoint(total.meta["storages"]):
        with graph.inserting_before(total):
            pair = graph.call_function(kernels.add_rms_norm, (*terms, weight, epsilon))
            pair.meta["stack_trace"] = norm.meta.get("stack_trace")
            for index, old in enumerate((norm, total)):
                _replace(old, graph.call_function(operator.getitem, (pair, index)))


def _replace(old: fx.Node, new: fx.Node) -> fx.Node:
    new.meta = dict(old.meta)
    old.replace_all_uses_with(new)
    return new


def _reaches(node: fx.Node, written: set[int], call: _Call) -> bool:
    if not written.isdisjoint(node.meta["storages"]):
        return True
    sources = () if any(node is given for given in call) else node.all_input_nodes
    return any(_reaches(source, written, call) for source in sources)


def _are_halves(first: Any, second: Any) -> fx.Node | None:
    """The tensor whose last dimension they split in two."""
    if not (isinstance(first, fx.Node) and isinstance(second, fx.Node) and _same(first, second)):
        return None
    parts = [_part(first), _part(second)]
    whole, half = parts[0] and parts[0][0], _shape(first)[-1:]
    if whole and parts == [(whole, 0), (whole, *half)]:
        return whole if _shape(whole) == (*_shape(first)[:-1], 2 * half[0]) else None
    return None


def _part(node: fx.Node) -> tuple[fx.Node, int] | None:
    """The tensor that a node is a run of, and where it starts."""
    if _is(node, aten.slice.Tensor) and (given := private.named_arguments(node))["step"] == 1:
        return given["self"], given["start"] or 0
    if _is(node, operator.getitem) and _is(split := node.args[0], aten.split.Tensor):
        return split.args[0], node.args[1] * split.args[1]  # type: ignore[operator,return-value]
    return None


def _factors(node: Any) -> Iterator[tuple[fx.Node, fx.Node]]:
    if _is(node, aten.mul.Tensor) and len(factors := node.all_input_nodes) == 2:
        yield factors[0], factors[1]
        yield factors[1], factors[0]


def _uncast(node: Any) -> Any:
    if (
        isinstance(getattr(node, "target", None), private.OpOverload)
        and node.target.name() in _CASTS
    ):
        before, after = node.args[0].meta["spec"], node.meta["spec"]
        if before.device == after.device and before.dtype.is_floating_point:
            return node.args[0] if after.dtype.is_floating_point else node
    return node


def _is(node: Any, target: Any) -> TypeGuard[fx.Node]:
    return isinstance(node, fx.Node) and node.target is target


def _is_sum(node: Any) -> TypeGuard[fx.Node]:
    return _is(node, aten.add.Tensor) and not node.kwargs


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(node.meta["spec"].shape)


def _same(first: fx.Node, second: fx.Node) -> bool:
    return _shape(first) == _shape(second) != ()


def _alike(result: fx.Node, *sources: fx.Node) -> bool:
    """One dtype and device, and a result laid out as a fused operator's: later views rely on it."""
    spec = result.meta["spec"]
    kinds = {(node.meta["spec"].dtype, node.meta["spec"].device) for node in (result, *sources)}
    return len(kinds) == 1 and spec.outline().is_contiguous()
