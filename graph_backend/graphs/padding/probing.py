"""Bitwise comparison of runs that differ only in their padding, for what the graph does not prove.

Where it can, it changes the padding right at the operator in question, so that neither examples
that are all alike nor a clamp further on can hide anything.
"""

import contextlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from graph_backend import _torch_private as private
from graph_backend._torch_private import pytree
from graph_backend.graphs import buckets
from graph_backend.graphs.build.rounding import first_mismatch
from graph_backend.graphs.build.verify import Verifier
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.padding import operators
from graph_backend.graphs.padding.operators import name_of
from graph_backend.graphs.padding.rows import RowFlow, RowsMixError, UndecidedError
from graph_backend.graphs.spec import Call

# Far beyond ordinary activations, so that padding wins any maximum; and far within an additive
# attention mask, so that what is masked stays so.
_SHIFTS = (32.0, -32.0)
_SOFTMAXES = ("_softmax", "_safe_softmax", "_log_softmax")
_MASKING = ("_softmax", "_safe_softmax", "tril", "triu")  # their zeros keep padding out of a matmul
_UNCHANGED_ARGUMENTS = ("index", "indices", "attn_mask", "attn_bias")
# A call's results and the arguments that it writes, each under the node that describes it.
Results = Mapping[fx.Node, Any]


def unaffected_at_each_operator(
    flow: RowFlow, sizes: Sequence[int], graph: Graph, verifier: Verifier
) -> list[int]:
    """Returns the sizes at which no unproven operator lets padding into the real rows."""
    prober = _Prober(flow, sizes, graph.calling.precision)
    example = verifier.example(graph)
    verifier.run(graph, example, prober.run)
    if any(name_of(node) in _SOFTMAXES or operators.is_attention(node) for node in flow.unproven):
        # The example's own mask, or its pad tokens, may happen to hide the last rows.
        for filler in (1, 2):
            with contextlib.suppress(IndexError, RuntimeError):  # no valid input for this model
                verifier.run(graph, _filled(example, verifier.axes, filler), prober.run)
    return prober.sizes


def unaffected_as_a_whole(
    flow: RowFlow, sizes: Sequence[int], graph: Graph, verifier: Verifier
) -> list[int]:
    """Returns the sizes at which other padding in the arguments changes no real row of a result."""
    example = verifier.example(graph)
    expected = verifier.run(graph, example, graph.run)

    def passes(rows: int, shift: float) -> bool:
        tensors = [
            _changed(tensor, _padding_mask(tensor, dict.fromkeys(dims, 1), rows, size), shift)
            for tensor, dims in zip(example.tensors, verifier.axes, strict=True)
        ]
        try:
            got = verifier.run(graph, example.with_tensors(tensors), graph.run)
        except (IndexError, RuntimeError) as error:  # no valid input for this model
            raise UndecidedError from error
        real = (verifier.real_rows(graph, each, flow.output_axes, rows) for each in (got, expected))
        return _are_identical(*real)

    size = flow.batch_size
    passed = [rows for rows in sizes if all(passes(rows, shift) for shift in _SHIFTS)]
    if passed != sizes and any(name_of(node) in operators.PERMUTATIONS for node in flow.lost):
        raise UndecidedError  # rows that are grouped otherwise may only round otherwise
    return passed


class _Prober:
    """Interprets the graph, and tries each unproven operator with other padding on the way."""

    def __init__(self, flow: RowFlow, sizes: Sequence[int], precision: str) -> None:
        self.sizes = list(sizes)  # those that have passed so far
        self._flow, self._precision = flow, precision
        self._values: dict[fx.Node, Any] = {}

    def run(self, weights: Sequence[Tensor], tensors: Sequence[Tensor]) -> list[Any]:
        nodes = list(self._flow.graph.nodes)
        nodes = nodes[: nodes.index(self._flow.unproven[-1]) + 1]
        last_user = {source: node for node in nodes for source in node.all_input_nodes}
        inputs = self._flow.graph.find_nodes(op="placeholder")
        values = self._values = dict(zip(inputs, [*weights, *tensors], strict=True))
        with private.without_autocast():
            for node in nodes:
                if node.op == "get_attr":
                    values[node] = node.meta["constant"]
                elif node.op == "call_function" and self.sizes:
                    if node in self._flow.unproven:
                        self._probe(node)
                    values[node] = _call(node, values)
                    for source in node.all_input_nodes:
                        if last_user[source] is node:
                            del values[source]
        return []

    def _probe(self, node: fx.Node) -> None:
        expected, sources = self._results(node, {}), self._sources_to_change(node)

        def passes(rows: int, shift: float) -> bool:
            values = ((source, self._values[source]) for source in sources)
            changed = {s: _changed(v, self._padding(s, v, rows), shift) for s, v in values}
            got = self._made_up_results(node, changed)
            return _are_identical(self._real_rows(got, rows), self._real_rows(expected, rows))

        if operators.is_foreign(node) and not self._is_alike_without_padding(node, expected):
            raise RowsMixError
        self.sizes = [rows for rows in self.sizes if all(passes(rows, each) for each in _SHIFTS)]

    def _is_alike_without_padding(self, node: fx.Node, padded: Results) -> bool:
        """Another library's operator may count its rows, which other padding would not show.

        Other shapes may round otherwise, so this is tried where the numbers differ most.
        """
        rows, flow = self.sizes[0], self._flow

        def cut(described_by: fx.Node, value: Any) -> Any:
            for dimension, run in flow.row_dimensions[described_by].items():
                row = torch.arange(value.shape[dimension]) // run % flow.batch_size
                kept = (row < rows).nonzero().flatten().to(value.device)
                value = value.index_select(dimension, kept)
            return value

        fewer = {source: cut(source, self._values[source]) for source in node.all_input_nodes}
        got = self._made_up_results(node, fewer)
        compared = [each for each in padded if each not in flow.lost]
        expected = [cut(each, padded[each]) for each in compared]
        found = [got[each] for each in compared]
        return not first_mismatch(found, expected, self._precision, lambda: expected)

    def _sources_to_change(self, node: fx.Node) -> list[fx.Node]:
        given = private.named_arguments(node)
        kept = pytree.tree_leaves([given.get(name) for name in _UNCHANGED_ARGUMENTS])
        is_matmul = name_of(node).endswith("mm")
        sources = [source for source in node.all_input_nodes if self._flow.row_dimensions[source]]
        free = [s for s in sources if s not in kept and not (is_matmul and _is_masked(s))]
        # Another library's operator may crash on lengths or tables that are made up.
        floats = [source for source in free if self._values[source].is_floating_point()]
        return floats or free or ([] if name_of(node) in operators.LOOKUPS else sources)

    def _made_up_results(self, node: fx.Node, changed: Mapping[fx.Node, Tensor]) -> Results:
        try:
            return self._results(node, changed)
        except Exception as error:  # the operator refuses what was made up
            raise UndecidedError from error

    def _results(self, node: fx.Node, changed: Mapping[fx.Node, Tensor]) -> Results:
        given = {source: self._values[source] for source in node.all_input_nodes} | dict(changed)
        written = {source: given[source].clone() for source in private.written_arguments(node)}
        state = torch.get_rng_state()
        result = _call(node, given | written)
        torch.set_rng_state(state)
        if not isinstance(result, list | tuple):
            return written | {node: result}
        items = [user for user in node.users if user.target is operator.getitem and user.users]
        return written | {item: result[item.args[1]] for item in items}  # type: ignore[index]

    def _real_rows(self, results: Results, rows: int) -> list[Any]:
        return [
            value.masked_fill(self._padding(node, value, rows), 0)
            if isinstance(value, Tensor)
            else value
            for node, value in results.items()
            if node not in self._flow.lost  # these are compared as a whole
        ]

    def _padding(self, node: fx.Node, value: Tensor, rows: int) -> Tensor:
        return _padding_mask(value, self._flow.row_dimensions[node], rows, self._flow.batch_size)


def _call(node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _is_masked(node: fx.Node) -> bool:
    while name_of(node) in operators.REARRANGEMENTS | operators.RESHAPES:
        node = node.all_input_nodes[0]
    return name_of(node) in _MASKING


def _padding_mask(like: Tensor, runs: Mapping[int, int], rows: int, batch_size: int) -> Tensor:
    """Marks the elements that belong to a row past the first `rows`. It broadcasts to `like`."""
    mask = torch.zeros((), dtype=torch.bool)
    for dimension, run in runs.items():
        row = torch.arange(like.shape[dimension]) // run % batch_size
        mask = mask | (row >= rows).view(-1, *[1] * (like.ndim - dimension - 1))
    return mask.to(like.device)


def _changed(tensor: Tensor, where: Tensor, shift: float) -> Tensor:
    """Puts other values `where` it says. Strides stay, since they may choose the kernel."""
    if not where.ndim:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex():
        noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0))
        other = tensor + (shift * (1 + noise)).to(tensor)
    else:  # 0 and 1 are the values most likely to be valid as a token, an index or a mask
        other = (tensor == 0 if shift > 0 else tensor != 1).to(tensor.dtype)
    result = torch.where(where, other, tensor)
    if 0 in tensor.stride():
        return result
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(result)


def _filled(call: Call, axes: buckets.Axes, value: int) -> Call:
    pairs = zip(call.tensors, axes, strict=True)
    filled = [
        torch.full_like(t, value) if at and not t.is_floating_point() else t for t, at in pairs
    ]
    return call.with_tensors(filled)


def _are_identical(values: Sequence[Any], references: Sequence[Any]) -> bool:
    def is_identical(value: Any, reference: Any) -> bool:
        if not isinstance(value, Tensor):
            return repr(value) == repr(reference)
        return value.shape == reference.shape and bool(
            ((value == reference) | (value.isnan() & reference.isnan())).all()
        )

    return all(is_identical(*pair) for pair in zip(values, references, strict=True))
