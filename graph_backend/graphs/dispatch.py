"""The graphs of one model's batch sizes, called as the model is."""

import copy
from typing import Any

import torch

from graph_backend._errors import InputError
from graph_backend._torch_private import pytree
from graph_backend.graphs import buckets
from graph_backend.graphs.checked import (
    CheckedGraphs,
    NoGraphError,
    Route,
    Watch,
    keywords_of,
    require_keywords,
)
from graph_backend.graphs.load import LoadedGraphs
from graph_backend.graphs.shapes import predicate
from graph_backend.graphs.spec import Call

_UNDECIDED = (
    "runs eagerly at some batch sizes, since padding them could not be shown to be exact; "
    "add the sizes that you use to batch_sizes"
)


class GraphSet:
    """Runs a call through the smallest bucket that fits: pad, run, slice. Or in several parts."""

    def __init__(self, loaded: LoadedGraphs, watch: Watch = "model") -> None:
        spec = loaded.spec
        self._checked = CheckedGraphs(loaded, spec.batch_sizes, watch)
        self._graphs, self._axes = self._checked.graphs, spec.axes
        self._expected: dict[int, list[str]] = {}
        self._shown: dict[str, None] = {}
        self._keywords = []
        for size in self._graphs:
            example = spec.example(size)
            self._keywords.append(keywords_of(example))
            self._expected[size] = buckets.describe_call(example, self._axes)
            self._shown[buckets.signature_text(example, self._expected[size])] = None
        self._padded = {size: graph.calling.padded_sizes for size, graph in self._graphs.items()}
        self._routes: dict[buckets.Signature, list[Route]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphSet":
        twin = memo[id(self)] = copy.copy(self)
        twin._checked = copy.deepcopy(self._checked, memo)
        return twin

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(Call.of(args, kwargs))

    def run(self, call: Call) -> Any:
        signature = buckets.signature(call)
        routes = self._routes.get(signature)
        if routes is None:
            routes = self._routes[signature] = self._find_routes(call)
        if len(routes) == 1:
            return self._checked.run(routes[0], call)
        if not routes:
            raise NoGraphError(_UNDECIDED)
        return self._run_in_parts(routes, call)

    def bucket_for(self, rows: int) -> int:
        padded = self._padded
        if (bucket := buckets.smallest_bucket(rows, padded)) is not None:
            return bucket
        if rows < 1:
            raise InputError(f"a batch of {rows} fits none of the batch sizes; pass at least 1 row")
        if rows > max(padded):
            raise InputError(
                f"a batch of {rows} fits none of the batch sizes {list(padded)}, and is not split, "
                "since the rows could not be shown to be independent; "
                f"pass 1 to {max(padded)} rows, or capture a larger size"
            )
        raise InputError(
            f"a batch of {rows} cannot be padded to any of {list(padded)}, since this model's "
            f"result depends on the other rows or their number; add {rows} to the batch sizes"
        )

    def _find_routes(self, call: Call) -> list[Route]:
        """One for each part of the batch. None at all if the call is to run eagerly."""
        rows = self._rows(call)
        if rows > max(self._graphs) and (usable := self._buckets_for_parts(rows)):
            full, rest = divmod(rows, usable[-1])
            parts = [usable[-1]] * full + [rest] * (rest > 0)
            fitted = {part: next(size for size in usable if size >= part) for part in parts}
            routes = {part: self._route(call, part, bucket) for part, bucket in fitted.items()}
            return [routes[part] for part in parts]
        is_undecided = any(rows in graph.calling.eager_sizes for graph in self._graphs.values())
        if is_undecided and buckets.smallest_bucket(rows, self._padded) is None:
            return []
        return [self._route(call, rows, self.bucket_for(rows))]

    def _rows(self, call: Call) -> int:
        require_keywords(call, self._keywords)
        call.require_plain()
        given = buckets.describe_call(call, self._axes)
        matching = [size for size, expected in self._expected.items() if expected == given]
        if not matching:
            raise InputError(
                f"the graphs take ({') or ('.join(self._shown)}) but were given "
                f"({buckets.signature_text(call, given)}); pass such arguments, or capture again "
                "with these, and with max_length if a length varies"
            )
        self._checked.require_same_device(call)
        pairs = zip(call.tensors, self._axes or (), strict=False)
        sizes = {tensor.shape[axis] for tensor, axes in pairs for axis in axes}
        if len(sizes) > 1:
            raise InputError(f"the arguments have batch sizes {sorted(sizes)}; make them equal")
        return sizes.pop() if sizes else matching[0]

    def _buckets_for_parts(self, rows: int) -> list[int]:
        """Those whose graph does to each row what the model does in a batch of `rows`."""
        return [
            size
            for size, graph in self._graphs.items()
            if (conditions := graph.calling.split_conditions) is not None
            and not graph.calling.reads_strides
            and predicate(["batch"], conditions)(rows)
        ]

    def _route(self, call: Call, rows: int, bucket: int) -> Route:
        axes = self._axes or [()] * len(call.tensors)
        place = next((t.device for t, dims in zip(call.tensors, axes, strict=True) if dims), None)
        padding = buckets.padding_rows(rows, bucket, place) if place and rows < bucket else None
        graph = self._graphs[bucket]
        return Route(graph, self._checked.output_tree(graph), axes, rows, padding)

    def _run_in_parts(self, routes: list[Route], call: Call) -> Any:
        results, start = [], 0
        for route in routes:
            part = [
                tensor.narrow(axes[0], start, route.rows) if axes else tensor
                for tensor, axes in zip(call.tensors, route.axes, strict=True)
            ]
            result = self._checked.run(route, call.with_tensors(part))
            leaves, tree = pytree.tree_flatten(result)
            results.append(leaves)
            start += route.rows
        outputs = zip(zip(*results, strict=True), routes[0].graph.calling.output_axes, strict=True)
        joined = [torch.cat(parts, axes[0]) if axes else parts[0] for parts, axes in outputs]
        return pytree.tree_unflatten(joined, tree)
