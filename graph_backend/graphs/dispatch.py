"""From a call to a graph, for `capture`, `torch.compile`, the runner and vLLM.

A call is looked up in one table. Only on a miss is it checked against the examples, and given a
route: a bucket to pad it to, several to split it among, or a dynamic graph that holds for its
sizes. Such a graph is loaded or built then, if there is none yet.
"""

import copy
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from graph_backend import devices
from graph_backend._errors import InputError
from graph_backend._log import warn_once
from graph_backend._torch_private import pytree, storage_id
from graph_backend.graphs import buckets, locking
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.guards import Guards, NoGraphError, Watch
from graph_backend.graphs.load import LoadedGraphs
from graph_backend.graphs.lookup import GraphReport
from graph_backend.graphs.modes import Modes
from graph_backend.graphs.shapes import Shapes, Sizes, predicate
from graph_backend.graphs.spec import DYNAMIC, Call, GraphSpec

_MAX_DYNAMIC_GRAPHS = 16  # where the caller can run the model eagerly instead
_MAX_TABLE_SIZE = 4096
_MODES_THAT_RUN_EAGERLY = {
    "default_dtype": "default dtype",
    "default_device": "default device",
    "deterministic": "use of deterministic algorithms",
}


class _Example(NamedTuple):
    """What a call must look like to be served by a bucket's graph, or by a dynamic one."""

    bucket: int
    shapes: Shapes
    description: list[str]
    keywords: dict[str, str]
    text: str


@dataclass(slots=True)
class _Route:
    """A graph, and how the tensors of a call are fitted to it."""

    graph: Graph
    guards: Guards
    output_tree: Any  # None for a lone value
    only_for: Sizes | None = None  # the sizes of a static graph of Dynamo's
    sizes: Sizes = ()  # the arguments of a dynamic graph's symbols
    axes: buckets.Axes | None = None  # None if the graph takes the tensors with their own strides
    rows: int = 0
    padding: torch.Tensor | None = None
    start: int | None = None  # the first row, if this is one part of a larger batch

    def run(self, tensors: list[torch.Tensor]) -> list[Any]:
        graph, axes, rows = self.graph, self.axes, self.rows
        weights = self.guards.check(graph, tensors)
        if axes is None:
            return graph.run(weights, tensors, self.sizes)
        if self.start is not None:
            parts = zip(tensors, axes, strict=True)
            tensors = [t.narrow(dims[0], self.start, rows) if dims else t for t, dims in parts]
        if graph.written_arguments:
            self._require_no_lost_alias(tensors)
        if graph.calling.written_inputs and self.guards.watches_model:
            with locking.using_models():  # a comparison in another thread would undo the writes
                outputs = graph.run_padded(weights, tensors, axes, self.padding, rows, self.sizes)
        else:
            outputs = graph.run_padded(weights, tensors, axes, self.padding, rows, self.sizes)
        if self.padding is None:
            return outputs
        pairs = zip(outputs, graph.calling.output_axes, strict=True)
        return [buckets.first_rows(output, dims, rows) for output, dims in pairs]

    def _require_no_lost_alias(self, tensors: list[torch.Tensor]) -> None:
        """A copy made for padding or layout no longer sees writes to the memory it came from."""
        if self.padding is None and all(map(torch.Tensor.is_contiguous, tensors)):
            return
        storages = list(map(storage_id, tensors))
        for index in self.graph.written_arguments:
            if storages.count(storages[index]) > 1:
                raise InputError(
                    f"the model writes to tensor argument {index}, which shares memory with "
                    "another; pass a clone, or contiguous tensors of an exact batch size"
                )


class Dispatcher:
    """Is called as the model is. It raises `NoGraphError` where only the model itself will do.

    `load` gets another dynamic graph, and `limits` has the largest values of some of its symbols.
    Under Dynamo, the first `max_static` sizes get a static graph each.
    """

    def __init__(
        self,
        loaded: LoadedGraphs,
        watch: Watch,
        *,
        load: Callable[[GraphSpec], LoadedGraphs] | None = None,
        limits: Mapping[str, int] | None = None,
        max_static: int = 0,
    ) -> None:
        self._spec, self._watch, self._load = loaded.spec, watch, load
        self._limits, self._max_static = limits or {}, max_static
        self._device, self._device_type = loaded.device, loaded.device.type
        self._modes = Modes.current(self._device_type)
        self._table: dict[Hashable, list[_Route]] = {}
        self.reports: list[GraphReport] = []

        self._dynamic_loads = int(DYNAMIC in loaded.graphs)  # failed ones count too
        self._why_many_graphs = self._why_no_more_graphs = ""
        self._buckets = self._routes_to(loaded)
        # Found by their sizes, and never padded. Dynamo's static graphs join them.
        self._dynamic = [self._buckets.pop(DYNAMIC)] if DYNAMIC in self._buckets else []
        self._smallest_bucket = {
            rows: size
            for size, route in reversed(self._buckets.items())
            for rows in (*route.graph.calling.padded_sizes, size)
        }
        # With batch dimensions, one example stands for all buckets.
        distinct = list(self._buckets)[: 1 if self._spec.axes else None]
        self._examples = list(map(self._example, distinct + [DYNAMIC] * len(self._dynamic)))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Dispatcher":
        """The graphs hold no state, so the copy shares them. Its guards watch the copied model."""

        def copied(route: _Route) -> _Route:
            return replace(route, guards=copy.deepcopy(route.guards, memo))

        twin = copy.copy(self)
        twin._buckets = {size: copied(route) for size, route in self._buckets.items()}
        twin._dynamic, twin._table = list(map(copied, self._dynamic)), {}
        return twin

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(Call.of(args, kwargs))

    def run(self, call: Call, sizes: Sizes | None = None) -> Any:
        """Dynamo gives the `sizes` that it has left open. Its guards have checked all the rest."""
        key = (call.signature(), Modes.current(self._device_type)) if sizes is None else sizes
        routes = self._table.get(key)
        if routes is None:
            routes = self._route(call) if sizes is None else [self.cover(sizes, call)]
            if len(self._table) >= _MAX_TABLE_SIZE:
                self._table = {}
            self._table[key] = routes

        tensors = call.tensors
        if len(routes) == 1:
            outputs = routes[0].run(tensors)
        elif routes:
            parts = zip(*[route.run(tensors) for route in routes], strict=True)
            pairs = zip(parts, routes[0].graph.calling.output_axes, strict=True)
            outputs = [torch.cat(each, dims[0]) if dims else each[0] for each, dims in pairs]
        else:
            raise NoGraphError(
                "runs eagerly at some batch sizes, since padding them could not be shown to be "
                "exact; add the sizes that you use to batch_sizes"
            )
        tree = routes[0].output_tree
        return outputs[0] if tree is None else pytree.tree_unflatten(outputs, tree)

    def _route(self, call: Call) -> list[_Route]:
        """Returns a route for each part of the batch, or none if the call is to run eagerly."""
        now, then = Modes.current(self._device_type), self._modes
        for mode, name in _MODES_THAT_RUN_EAGERLY.items() if self._watch == "model" else ():
            if getattr(now, mode) != getattr(then, mode):
                raise NoGraphError(
                    f"runs eagerly while torch's {name} is not what it was at capture"
                )
        example = self._example_like(call)
        if now.autocast != then.autocast:
            raise InputError(
                f"autocast was {then.autocast} at capture and is {now.autocast} now; "
                "call the graphs as they were captured, or capture again"
            )
        sizes = example.shapes.sizes_of(call.leaves)
        if example.bucket == DYNAMIC:
            self._require_in_range(example.shapes.symbols, sizes)
            routes = [replace(self.cover(sizes), axes=[()] * len(call.tensors))]
        else:
            routes = self._fit(sizes[0] if sizes else example.bucket, call, example.shapes.axes)
        for route in routes:
            route.guards.require_autocast_dtype(route.graph, now)
        return routes

    # Checking a call against the examples

    def _example(self, bucket: int) -> _Example:
        call = self._spec.example_of(bucket)
        shapes = self._spec.shapes_of(bucket, call)
        return _Example(bucket, shapes, call.describe(shapes), call.keywords(), call.text(shapes))

    def _example_like(self, call: Call) -> _Example:
        alike = (each for each in self._examples if call.describe(each.shapes) == each.description)
        example = next(alike, None)
        if example is None:
            given, expected = call.keywords(), [each.keywords for each in self._examples]
            if given not in expected:  # other keywords ask for another computation
                names = sorted({name for name, _ in given.items() ^ expected[0].items()})
                raise NoGraphError(
                    f"runs eagerly where a call differs from the examples in {', '.join(names)}; "
                    "have make_inputs return the keywords that you pass to use the graphs"
                )
        call.require_plain()
        if example is None or not example.shapes.fit(call.leaves):
            taken = ") or (".join(dict.fromkeys(each.text for each in self._examples))
            hint = "" if self._dynamic else ", and with max_length if a length varies"
            raise InputError(
                f"the graphs take ({taken}) but were given ({call.text()}); "
                f"pass such arguments, or capture again with these{hint}"
            )
        for device in devices.accelerators(call.tensors):
            if device != self._device:
                raise InputError(
                    f"the graphs are on {self._device} but were given a tensor on {device}; "
                    "move it, or capture again there"
                )
        return example

    def _require_in_range(self, symbols: Sequence[str], sizes: Sizes) -> None:
        for name, size in zip(symbols, sizes, strict=True):
            if size < 1:
                raise InputError(f"the {name} is {size}; pass at least 1")
            if size > self._limits.get(name, size):
                raise InputError(
                    f"a {name} of {size} is over max_{name}, which is {self._limits[name]}; "
                    "shorten it, or capture again with a larger one"
                )

    # Padding and splitting

    def bucket_for(self, rows: int) -> int:
        """Returns the smallest bucket that a batch can be padded to, and raises if none will do."""
        if bucket := self._smallest_bucket.get(rows):
            return bucket
        sizes = list(self._buckets)
        if rows < 1:
            raise InputError(f"a batch of {rows} fits none of the batch sizes; pass at least 1 row")
        if rows > sizes[-1]:
            raise InputError(
                f"a batch of {rows} fits none of the batch sizes {sizes}, and is not split, "
                "since the rows could not be shown to be independent; "
                f"pass 1 to {sizes[-1]} rows, or capture a larger size"
            )
        raise InputError(
            f"a batch of {rows} cannot be padded to any of {sizes}, since this model's "
            f"result depends on the other rows or their number; add {rows} to the batch sizes"
        )

    def require_padding(self) -> None:
        """Raises unless each batch up to the largest bucket has a graph, as an engine needs."""
        for rows in range(1, max(self._buckets)):
            self.bucket_for(rows)

    def _fit(self, rows: int, call: Call, axes: buckets.Axes) -> list[_Route]:
        devices_of_rows = [t.device for t, dims in zip(call.tensors, axes, strict=True) if dims]

        def padded(rows: int, size: int, start: int | None = None) -> _Route:
            padding = buckets.padding_rows(rows, size, devices_of_rows[0]) if rows < size else None
            return replace(self._buckets[size], axes=axes, rows=rows, padding=padding, start=start)

        conventions = {size: route.graph.calling for size, route in self._buckets.items()}
        if rows > max(conventions):
            # These graphs do to each row what the model does to it in the whole batch.
            usable = [
                size
                for size, calling in conventions.items()
                if calling.split_conditions is not None
                and not calling.reads_strides
                and predicate(["batch"], calling.split_conditions)(rows)
            ]
            if usable:
                parts = {at: min(usable[-1], rows - at) for at in range(0, rows, usable[-1])}
                return [padded(n, min(s for s in usable if s >= n), at) for at, n in parts.items()]
        is_undecided = any(rows in calling.eager_sizes for calling in conventions.values())
        if is_undecided and rows not in self._smallest_bucket:
            return []
        return [padded(rows, self.bucket_for(rows))]

    # Getting another graph

    def cover(self, sizes: Sizes, example: Call | None = None) -> _Route:
        """Finds the graph for these sizes, or else loads or builds it.

        Dynamo can make no examples, so it gives the call at hand as the `example`.
        """
        if route := self._find(sizes):
            return route
        self._require_room()  # before the lock, which may be held for a whole compile
        with locking.changing_models() if self._watch == "model" else locking.loading():
            if route := self._find(sizes):
                return route
            self._require_room()
            assert self._load
            [(bucket, route)] = self._routes_to(self._load(self._spec_at(sizes, example))).items()
            self._dynamic.append(route if bucket == DYNAMIC else replace(route, only_for=sizes))
            return replace(route, sizes=sizes) if bucket == DYNAMIC else route

    def stop_loading(self, why: str) -> None:
        """From now on, sizes that have no graph raise `NoGraphError` with this text."""
        self._why_no_more_graphs = why

    def _find(self, sizes: Sizes) -> _Route | None:
        for route in self._dynamic:
            if route.only_for == sizes:
                return route
            if route.only_for is None and route.graph.holds_for(*sizes):
                return replace(route, sizes=sizes)
        return None

    def _require_room(self) -> None:
        if self._why_no_more_graphs:
            raise NoGraphError(self._why_no_more_graphs)
        if self._at_the_limit and self._dynamic_loads >= _MAX_DYNAMIC_GRAPHS:
            why = self._why_many_graphs or "takes another path at many sizes"
            raise NoGraphError(why + self._at_the_limit)

    @property
    def _at_the_limit(self) -> str:
        """Says what happens after many graphs. An engine has no eager model, and so no limit."""
        has_limit = self._watch in ("model", "dynamo")
        return f". After {_MAX_DYNAMIC_GRAPHS} graphs, further sizes run eagerly" * has_limit

    def _spec_at(self, sizes: Sizes, example: Call | None) -> GraphSpec:
        spec = self._spec
        assert spec.dynamic
        dynamic = replace(spec.dynamic, sizes=sizes)
        if example is None:
            first = self._dynamic[0]
            first.guards.weights(first.graph)  # raises, or the graph would be of a changed model
            spec = replace(spec, model=first.guards.model)
        elif len(self._dynamic) < self._max_static:
            size = example.batch_size()
            return replace(spec, batch_sizes=[size], example=lambda _: example, dynamic=None)
        else:
            dynamic = replace(dynamic, example=lambda _: example)
        self._dynamic_loads += 1
        return replace(spec, batch_sizes=(), dynamic=dynamic)

    def _routes_to(self, loaded: LoadedGraphs) -> dict[int, _Route]:
        """Takes in new graphs, and says once if the model is going to need many more."""
        guards, routes = Guards(loaded, self._watch), {}
        self.reports = self.reports + loaded.reports  # a new list, since a copy shares the old one
        for size, graph in sorted(loaded.graphs.items()):
            tree = loaded.output_trees[graph.calling.output_form]
            routes[size] = _Route(graph, guards, None if tree.is_leaf() else tree)
            for condition in graph.calling.conditions:
                fixed = re.fullmatch(r"(\w+) == ([2-9]|\d\d+)", condition)
                if fixed and not self._why_many_graphs:
                    self._why_many_graphs = (
                        f"takes the size {fixed[1]!r} as a plain number, as len(x) or range(n) "
                        "does, so each value of it is compiled on its own; x.shape[0] and tensor "
                        "operations would spare that"
                    )
                    warn_once(f"{self._spec.label} {self._why_many_graphs}{self._at_the_limit}")
        return routes
