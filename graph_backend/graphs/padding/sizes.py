"""The smaller batch sizes that a bucket's graph is right for.

First the traced graph is asked, which settles most models (`rows.py`). What it leaves open, such as
attention under a causal mask, is settled by bitwise comparison (`probing.py`). A size is then
padded, or refused; or it runs eagerly, if neither way can tell.
"""

from collections.abc import Sequence
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend._errors import GraphError
from graph_backend._log import warn_once
from graph_backend._torch_private import pytree
from graph_backend.graphs.build.specialize import specialize
from graph_backend.graphs.build.trace import Trace, Traces
from graph_backend.graphs.build.verify import Verifier
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.padding import probing
from graph_backend.graphs.padding.independence import rows_are_independent
from graph_backend.graphs.padding.rows import RowFlow, RowsMixError, UndecidedError, follow_rows
from graph_backend.graphs.spec import DYNAMIC

_MOST_PROBED = 32  # of one bucket's sizes
_MANY_TRACES = 16
OutputAxes = list[list[int]]


class Padding:
    """Decides for each of a model's graphs. The last decision rests on `traces_used`."""

    def __init__(self, traces: Traces, verifier: Verifier) -> None:
        self.traces_used: list[Trace] = []
        self._traces, self._verifier = traces, verifier
        self._proven: dict[int, OutputAxes] = {}  # by the id of a trace, for all of its sizes
        self._independent: set[int] = set()  # the ids of traces

    def decide(self, trace: Trace, graph: Graph) -> dict[str, Any]:
        """Returns the fields of the graph's calling convention that concern padding."""
        self.traces_used = [trace]
        padded: list[int] = []
        undecided: list[int] = []
        axes: OutputAxes = []
        for other, sizes in self._groups(trace, graph.record.batch_size):
            self.traces_used.append(other)
            try:
                passed, axes = self._unaffected(trace, other, sizes, graph)
            except RowsMixError:
                continue
            except UndecidedError:
                undecided += sizes
            else:
                padded += passed
        # One row may squeeze or broadcast as no other number does, which no trace shows.
        if 1 in padded and not self._verifier.pads_like_eager(graph, 1, axes):
            padded.remove(1)
        if max(padded, default=1) > 1 and not self._verifier.pads_like_eager(
            graph, max(padded), axes
        ):
            padded = []
        return {
            "padded_sizes": sorted(padded),
            "output_axes": axes,
            "eager_sizes": sorted(undecided),
            "split_conditions": self._split_conditions(trace) if padded else None,
        }

    def _split_conditions(self, trace: Trace) -> list[str] | None:
        """Returns what the size of a larger batch must meet to be run in parts. None forbids it."""
        if id(trace) not in self._independent or not _sizes_are_polynomials(trace):
            return None
        batch = {trace.symbol: type(trace.symbol)("batch", integer=True, positive=True)}
        try:
            return [private.size_source(each.xreplace(batch)) for each in trace.conditions]
        except NotImplementedError:
            return None

    def _groups(self, trace: Trace, batch_size: int) -> list[tuple[Trace, list[int]]]:
        """Groups the smaller sizes by their trace. One look at the graph holds for a group."""
        if not self._verifier.axes or batch_size in (1, DYNAMIC):
            return []
        if trace.symbol is None:
            if batch_size > _MANY_TRACES:
                warn_once(
                    f"{self._traces.label} takes its batch size as a plain number, as len(x) does, "
                    "so each smaller size is traced too; x.shape[0] would spare that"
                )
            return self._traced_alone(range(batch_size - 1, 0, -1))
        shared = [size for size in range(2, batch_size) if trace.holds_for(size)]
        # torch's own operators assume a size other than 1 only to choose their layouts.
        if trace.branches_alike_for(1):
            shared.insert(0, 1)
        groups = [(trace, [size]) for size in shared]
        if shared and _sizes_are_polynomials(trace):
            groups = [(trace, shared)]
        return groups if 1 in shared else groups + self._traced_alone([1])

    def _traced_alone(self, sizes: Sequence[int]) -> list[tuple[Trace, list[int]]]:
        groups = []
        for size in sizes:
            try:
                groups.append((self._traces.for_size(size), [size]))
            except GraphError:
                continue  # the model itself refuses this size
        return groups

    def _unaffected(
        self, trace: Trace, other: Trace, sizes: list[int], graph: Graph
    ) -> tuple[list[int], OutputAxes]:
        """Returns the sizes that padding does not affect, and the outputs' batch dimensions."""
        if other is trace and id(trace) in self._proven:
            return sizes, self._proven[id(trace)]
        if (other.weights, other.output_tree) != (trace.weights, trace.output_tree):
            raise UndecidedError
        rows, batch_size = sizes[-1], graph.record.batch_size
        small, large = specialize(other, rows), specialize(trace, batch_size)
        flow = follow_rows(small, rows, large, batch_size, self._traces.opaque_namespace)
        if other is trace and rows_are_independent(flow):
            self._independent.add(id(trace))
        if flow.unproven or flow.lost:
            return self._probed(flow, sizes, graph), flow.output_axes
        if len(sizes) > 1:
            self._proven[id(trace)] = flow.output_axes
        return sizes, flow.output_axes

    def _probed(self, flow: RowFlow, sizes: list[int], graph: Graph) -> list[int]:
        def passing(tried: list[int]) -> list[int]:
            if flow.unproven:
                tried = probing.unaffected_at_each_operator(flow, tried, graph, self._verifier)
            if flow.lost:
                tried = probing.unaffected_as_a_whole(flow, tried, graph, self._verifier)
            return tried

        if len(sizes) <= _MOST_PROBED:
            return passing(sizes)
        # An odd step meets every remainder of a block size. If only some pass, each size is tried.
        step = len(sizes) // _MOST_PROBED | 1
        sample = sorted({*sizes[:2], *sizes[::step], *sizes[-2:]})
        passed = passing(sample)
        if passed == sample:
            return sizes
        return passing(sizes) if passed else []


def _sizes_are_polynomials(trace: Trace) -> bool:
    """With a size such as `min(n, 4)` or `n % 2`, two batch sizes do not stand for the others."""
    values = pytree.tree_leaves([node.meta.get("val") for node in trace.module.graph.nodes])
    sizes = (size for value in values for size in getattr(value, "shape", [value]))
    symbolic = (torch.SymInt, torch.SymFloat, torch.SymBool)
    expressions = {size.node.expr for size in sizes if isinstance(size, symbolic)}
    return all(
        trace.symbol not in each.free_symbols
        or (hasattr(each, "is_polynomial") and each.is_polynomial(trace.symbol))
        for each in expressions
    )
