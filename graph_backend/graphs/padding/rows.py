"""Following a batch's rows through a graph, to prove that added rows change none of the others.

It compares the graphs of two batch sizes: a dimension whose length differs holds rows.
"""

import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend._torch_private import pytree
from graph_backend.graphs.padding import operators
from graph_backend.graphs.padding.operators import name_of

# For each length of a dimension that holds rows: how many indices in a run belong to one row. With
# a batch of 8, [8, 4] flattened gives {32: 4}, and its transpose flattened gives {32: 1}.
Runs = Mapping[int, int]


class RowsMixError(Exception):
    """The result depends on the number of rows, or on rows that padding would add."""


class UndecidedError(Exception):
    """Neither the graph nor a comparison can tell whether padding is right."""


@dataclass
class RowFlow:
    """What a graph does with its rows. Padding is proven if `unproven` and `lost` are empty."""

    graph: fx.Graph
    batch_size: int
    output_axes: list[list[int]] = field(default_factory=list)
    unproven: list[fx.Node] = field(default_factory=list)  # each may combine rows, or may not
    lost: set[fx.Node] = field(default_factory=set)  # values whose rows cannot be told apart
    row_dimensions: dict[fx.Node, dict[int, int]] = field(default_factory=dict)  # with their runs


def _are_aligned(small: fx.Graph, large: fx.Graph) -> bool:
    """Tells whether they call the same operators on the same values."""

    def outline(graph: fx.Graph) -> list[Any]:
        number = {node: index for index, node in enumerate(graph.nodes)}
        return [
            (
                node.target if node.op == "call_function" else node.op,
                [number[source] for source in node.all_input_nodes],
                node.meta.get("spec") and len(node.meta["spec"].shape),
            )
            for node in graph.nodes
        ]

    return outline(small) == outline(large)


def follow_rows(
    small: fx.Graph, rows: int, large: fx.Graph, batch_size: int, row_wise_namespace: str | None
) -> RowFlow:
    """`small` is the graph for `rows`. Operators in `row_wise_namespace` keep rows apart."""
    if not _are_aligned(small, large):
        raise UndecidedError
    follower = _Follower(small, rows, RowFlow(large, batch_size), row_wise_namespace)
    live = _live_nodes(large)
    for node in large.nodes:
        if node in live:
            follower.visit(node)
    return follower.flow


class _Follower:
    """Visits the large graph's nodes in order, each beside its twin in the small graph."""

    def __init__(self, small: fx.Graph, rows: int, flow: RowFlow, namespace: str | None) -> None:
        self.flow, self._rows, self._batch_size = flow, rows, flow.batch_size
        self._small = dict(zip(flow.graph.nodes, small.nodes, strict=True))
        self._row_wise_namespace = namespace
        self._runs: dict[fx.Node, Runs] = {}
        self._from_data: set[fx.Node] = set()  # the values that depend on an input
        self._creators: dict[int, fx.Node] = {}  # by storage
        # Padding repeats the last row. These storages hold values in which it no longer does.
        self._by_position: set[int] = set()
        self._written = private.written_storages(flow.graph)

    def visit(self, node: fx.Node) -> None:
        if node.op == "output":
            self.flow.output_axes = self._output_axes(node)
            return
        for storage in node.meta["storages"]:
            self._creators.setdefault(storage, node)
        if node.op == "placeholder" or not self._from_data.isdisjoint(node.all_input_nodes):
            self._from_data.add(node)
        if node.op == "get_attr" and _constant(node) != _constant(self._small[node]):
            raise RowsMixError
        runs = self._call(node) if node.op == "call_function" else {}
        self._place_rows(node, runs)

    def _call(self, node: fx.Node) -> Runs | None:
        """Returns the runs of a call's result, or None if the rows are lost in it."""
        if not isinstance(node.target, private.OpOverload):
            if _scalars(node) != _scalars(self._small[node]):
                raise RowsMixError
            if not self.flow.lost.isdisjoint(node.all_input_nodes):
                return None
            is_item = node.target is operator.getitem
            return self._runs[node.all_input_nodes[0]] if is_item else {}
        self._require_same_scalars(node)
        sources = [source for source in node.all_input_nodes if self._varying(source)]
        is_reshape = name_of(node) in operators.RESHAPES
        mixed = [source for source in sources if not is_reshape and self._mixes(node, source)]
        if mixed and _adds_up(node) and not self._has_rows(node):
            raise RowsMixError
        runs = self._inherited_runs(node)
        if runs is None or not node.meta["static"]:
            return None
        if self._depends_on_position(node, sources):
            self._by_position.update(node.meta["storages"], private.storages_written_by(node))
        if getattr(node.target, "namespace", None) == self._row_wise_namespace:
            return runs
        if is_reshape:
            return self._reshaped_runs(node)
        if sources and self._writes_shared_state(node):
            self._require_repeated_write(node, sources)
        elif mixed and not self._moves_whole_blocks(node, mixed):
            return self._unproven(node, runs)
        elif mixed:
            return self._runs_of_blocks(node, mixed[0])
        return runs

    def _unproven(self, node: fx.Node, runs: Runs) -> Runs | None:
        """Leaves a call that works along the rows to `probing.py`, if that can judge it."""
        name, given = name_of(node), private.named_arguments(node)
        if name in operators.PERMUTATIONS:
            return None  # a later operator may put the rows back
        if name in ("select", "slice") and (given.get("index") or given.get("start") or 0) < 0:
            raise RowsMixError  # counted from the end
        indices = [given.get("index") or given.get("indices")]
        if name in ("index", "index_put"):
            varying = self._varying(given["self"])
            indices = [each for at, each in enumerate(given["indices"]) if at in varying]
        is_known = not operators.is_foreign(node)
        if is_known and not self._from_data.isdisjoint(pytree.tree_leaves(indices)):
            raise UndecidedError  # an index may be negative, and so count from the end
        self.flow.unproven.append(node)
        if is_known and name not in operators.LOOKUPS and self._has_rows(node):
            self._by_position.update(node.meta["storages"])
        return runs

    def _place_rows(self, node: fx.Node, runs: Runs | None) -> None:
        places = {}
        for dimension in self._varying(node):
            lengths = _shape(self._small[node])[dimension], _shape(node)[dimension]
            is_batch = lengths == (self._rows, self._batch_size)
            places[dimension] = 1 if is_batch else (runs or {}).get(lengths[1], 0)
            if lengths[0] * self._batch_size != lengths[1] * self._rows:
                places[dimension] = 0
        if runs is None or 0 in places.values():
            self.flow.lost.add(node)
        else:
            self._runs[node] = runs
            self.flow.row_dimensions[node] = places

    def _varying(self, node: fx.Node) -> list[int]:
        """Returns the dimensions whose length follows the batch size."""
        pairs = zip(_shape(self._small[node]), _shape(node), strict=True)
        return [dimension for dimension, (small, large) in enumerate(pairs) if small != large]

    def _has_rows(self, node: fx.Node) -> bool:
        items = [user for user in node.users if user.target is operator.getitem]
        return any(map(self._varying, (node, *items)))

    def _mixes(self, node: fx.Node, source: fx.Node) -> bool:
        varying = self._varying(source)
        if name_of(node) in operators.CAUSAL:  # only where each index is a row of its own
            return any(_shape(source)[dimension] != self._batch_size for dimension in varying)
        return not set(varying).isdisjoint(operators.mixed_dimensions(node, source))

    def _inherited_runs(self, node: fx.Node) -> Runs | None:
        if not self.flow.lost.isdisjoint(node.all_input_nodes):
            return None
        runs: dict[int, int] = {}
        for source in node.all_input_nodes:
            for dimension, run in self.flow.row_dimensions[source].items():
                if runs.setdefault(_shape(source)[dimension], run) != run:
                    return None
        return runs

    def _reshaped_runs(self, node: fx.Node) -> Runs | None:
        """A row's place in the flat order is the same before and after."""
        source = node.all_input_nodes[0]
        before = self.flow.row_dimensions[source]
        if len(before) != len(self._varying(node)):
            return None
        runs: dict[int, int] = {}
        for (old, old_run), new in zip(before.items(), self._varying(node), strict=True):
            step = old_run * math.prod(_shape(source)[old + 1 :])
            run, rest = divmod(step, math.prod(_shape(node)[new + 1 :]) or 1)
            length = _shape(node)[new]
            if rest or not run or length % (run * self._batch_size):
                return None
            if runs.setdefault(length, run) != run:
                return None
        return runs

    def _moves_whole_blocks(self, node: fx.Node, mixed: list[fx.Node]) -> bool:
        """This holds for `cat([x, y])`, its `chunk`, `x[:]`, `x[0]` and the repeated `x[-1]`."""
        name, given = name_of(node), private.named_arguments(node)
        if name not in ("cat", "split", "split_with_sizes", "slice", "select"):
            return False
        dimension = given["dim"] % len(_shape(mixed[0]))
        if name == "cat":
            places = [self.flow.row_dimensions[each].get(dimension) for each in given["tensors"]]
            return len(set(places)) == 1
        # The last padded row reads as the last real one does, but a write to it would miss that.
        repeats = (self._by_position | self._written).isdisjoint(mixed[0].meta["storages"])
        if name == "select":
            return given["index"] == 0 or (given["index"] == -1 and repeats)
        run, length = self.flow.row_dimensions[mixed[0]][dimension], _shape(mixed[0])[dimension]
        small = private.named_arguments(self._small[node])
        if name == "slice":
            if (given["start"], _shape(node)[dimension]) == (-1, 1):
                return repeats and (given["end"] is None or given["end"] >= length)
            if given["step"] != 1:
                return False
            small_length = _shape(self._small[mixed[0]])[dimension]
            cuts = slice(given["start"], given["end"]).indices(length)[:2]
            small_cuts = slice(small["start"], small["end"]).indices(small_length)[:2]
        else:
            cuts, small_cuts = (
                tuple(pytree.tree_leaves(each.get("split_size", each.get("split_sizes"))))
                for each in (given, small)
            )
        return all(
            cut % (run * self._batch_size) == 0 and cut * self._rows == other * self._batch_size
            for cut, other in zip(cuts, small_cuts, strict=True)
        )

    def _runs_of_blocks(self, node: fx.Node, source: fx.Node) -> Runs | None:
        places = self.flow.row_dimensions[source]
        runs = {_shape(source)[dimension]: run for dimension, run in places.items()}
        if name_of(node) == "select":
            return runs
        dimension = private.named_arguments(node)["dim"] % len(_shape(source))
        for result in (node, *node.users) if node.meta["spec"] is None else (node,):
            if _shape(result):
                length = _shape(result)[dimension]
                if runs.setdefault(length, places[dimension]) != places[dimension]:
                    return None
        return runs

    def _require_same_scalars(self, node: fx.Node) -> None:
        """The batch size may give a shape, but must not be computed with."""
        name = name_of(node)
        small, large = private.named_arguments(self._small[node]), private.named_arguments(node)
        differing = {key for key in large if _leaves(large[key]) != _leaves(small[key])}
        allowed: set[str] = set()
        if name in operators.FACTORIES | operators.RESHAPES or name in ("expand", "repeat"):
            allowed = {"size", "shape", "stride", "repeats", "end", "n", "m"}
        elif name == "native_group_norm":
            allowed = {"N"}
        elif name in ("slice", "split", "split_with_sizes") and differing:
            source = large["self"]
            dimension = large["dim"] % len(_shape(source))
            if dimension in self.flow.row_dimensions.get(source, ()):
                allowed = differing if self._moves_whole_blocks(node, [source]) else set()
            # A longer slice from the same start only adds elements.
            allowed |= {"end"} if name == "slice" and (large["end"] or 0) > 0 else set()
        if differing - allowed:
            raise RowsMixError

    def _depends_on_position(self, node: fx.Node, sources: list[fx.Node]) -> bool:
        """Tells whether equal rows may get different results, by their place in the batch."""
        name, first = name_of(node), node.all_input_nodes[:1]
        if any(not self._by_position.isdisjoint(each.meta["storages"]) for each in sources):
            return True
        if not self._has_rows(node):  # but it may write to some of the rows
            return bool(private.storages_written_by(node)) and not self._writes_shared_state(node)
        if name in ("arange", "eye") or operators.is_random(node):
            return True
        if name == "slice":
            return self._varying(node) != self._varying(*first)
        return any(operators.ordered_dimensions(node, s) & {*self._varying(s)} for s in first)

    def _writes_shared_state(self, node: fx.Node) -> bool:
        """Tells whether rows are written into a tensor that has no place for each."""
        if written := private.storages_written_by(node):
            return not all(self._has_rows(self._creators[storage]) for storage in written)
        return name_of(node) in operators.OVERWRITES and not self._has_rows(node)

    def _require_repeated_write(self, node: fx.Node, sources: list[fx.Node]) -> None:
        if operators.is_foreign(node):
            raise UndecidedError  # it may overwrite, or add up
        storages = [storage for source in sources for storage in source.meta["storages"]]
        repeats = self._by_position.isdisjoint(storages)
        overwrites = name_of(node) in operators.OVERWRITES and not _adds_up(node)
        if not (repeats and overwrites) or any(map(self._varying, private.written_arguments(node))):
            raise RowsMixError

    def _output_axes(self, output: fx.Node) -> list[list[int]]:
        if _scalars(output) != _scalars(self._small[output]):
            raise RowsMixError
        axes = []
        for value in pytree.tree_leaves(output.args):
            dimensions = self._varying(value) if isinstance(value, fx.Node) else []
            for dimension in dimensions:
                lengths = _shape(self._small[value])[dimension], _shape(value)[dimension]
                if lengths != (self._rows, self._batch_size):
                    raise RowsMixError  # it cannot be cut back to the rows that were given
            axes.append(dimensions)
        return axes


def _live_nodes(graph: fx.Graph) -> set[fx.Node]:
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_aten = getattr(node.target, "namespace", None) == "aten"
        is_pure = is_aten and not private.written_arguments(node)
        if not (is_pure and live.isdisjoint(node.users)):
            live.add(node)
    unused_items = (n for n in live if n.target is operator.getitem and not n.users)
    return live - set(unused_items)


def _adds_up(node: fx.Node) -> bool:
    given = private.named_arguments(node)
    return bool(
        torch.Tag.reduction in getattr(node.target, "tags", ())
        or name_of(node) in ("index_add", "scatter_add")
        or given.get("accumulate")
        or given.get("reduce")
    )


def _shape(node: fx.Node) -> tuple[int, ...]:
    spec = node.meta.get("spec")
    return spec.shape if spec else ()


def _leaves(value: Any) -> list[str]:
    return ["" if isinstance(leaf, fx.Node) else repr(leaf) for leaf in pytree.tree_leaves(value)]


def _scalars(node: fx.Node) -> list[str]:
    return _leaves([node.args, node.kwargs])


def _constant(node: fx.Node) -> object:
    value = node.meta["constant"]
    return repr(value.tolist()) if isinstance(value, torch.Tensor) else type(value)
