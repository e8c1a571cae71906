"""The graphs of one model, called as the model is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from graph_backend import _torch_private as private
from graph_backend._errors import InputError
from graph_backend._torch_private import pytree
from graph_backend.graphs import buckets
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.key import ingredients
from graph_backend.graphs.loading import LoadedGraphs
from graph_backend.graphs.spec import Call
from graph_backend.graphs.watch import ModelWatch


@dataclass(frozen=True)
class _Route:
    """How calls with one signature are served."""

    graph: Graph
    bucket: int
    rows: int
    axes: buckets.Axes
    padding: torch.Tensor | None
    output_tree: Any


class GraphSet:
    """Runs a call through the smallest bucket that fits: pad, run, slice.

    `watch` is what each call checks for changes. "nothing" is for a model that no user can reach.
    """

    def __init__(
        self, loaded: LoadedGraphs, watch: Literal["model", "weights", "nothing"] = "model"
    ) -> None:
        spec, snapshot = loaded.spec, loaded.snapshot
        self._graphs = dict(sorted(loaded.graphs.items()))
        self._output_trees = loaded.output_trees
        self._axes = spec.axes
        self._device = loaded.device
        self._autocast = ingredients.autocast(self._device)
        self._expected = {
            n: buckets.describe_call(spec.example(n), self._axes) for n in self._graphs
        }
        manifests = {size: graph.manifest for size, graph in self._graphs.items()}
        self._weights: Callable[[int], Sequence[torch.Tensor]]
        self._weights = ModelWatch(snapshot, manifests, weights_only=watch != "model").weights
        if watch == "nothing":
            self._weights = {size: self._weights(size) for size in manifests}.__getitem__
        self._routes: dict[buckets.Signature, _Route] = {}

    def __call__(self, *args: Any) -> Any:
        call = Call.of(args)
        signature = buckets.signature(call)
        route = self._routes.get(signature)
        if route is None:
            route = self._routes[signature] = self._route(call)
        if self._autocast != "off" or private.autocast_is_on():
            self._require_same_autocast()
        weights, tensors = self._weights(route.bucket), call.tensors
        if route.graph.written_arguments:
            _require_no_lost_alias(route, tensors)
        outputs = route.graph.run_padded(weights, tensors, route.axes, route.padding, route.rows)
        if route.padding is not None:
            pairs = zip(outputs, route.graph.calling.output_axes, strict=True)
            outputs = [buckets.first_rows(output, axes, route.rows) for output, axes in pairs]
        tree = route.output_tree
        return outputs[0] if tree is None else pytree.tree_unflatten(outputs, tree)

    def bucket_for(self, rows: int) -> int:
        padded = {size: graph.calling.padded_sizes for size, graph in self._graphs.items()}
        if (bucket := buckets.smallest_bucket(rows, padded)) is not None:
            return bucket
        if not 0 < rows < max(padded):
            raise InputError(
                f"a batch of {rows} fits none of the batch sizes {list(padded)}; "
                f"pass 1 to {max(padded)} rows, or capture a larger size"
            )
        raise InputError(
            f"a batch of {rows} cannot be padded to any of {list(padded)}, since this model's "
            f"result depends on the other rows or their number; add {rows} to the batch sizes"
        )

    def _route(self, call: Call) -> _Route:
        call.require_plain()
        given = buckets.describe_call(call, self._axes)
        matching = [size for size, expected in self._expected.items() if expected == given]
        if not matching:
            wanted = dict.fromkeys(", ".join(expected) for expected in self._expected.values())
            raise InputError(
                f"the graphs take ({') or ('.join(wanted)}) but were given ({', '.join(given)}); "
                "pass such arguments, or capture again with these"
            )
        axes = self._axes or [()] * len(call.tensors)
        sizes = {t.shape[axis] for t, dims in zip(call.tensors, axes, strict=True) for axis in dims}
        if len(sizes) > 1:
            raise InputError(f"the arguments have batch sizes {sorted(sizes)}; make them equal")
        rows = sizes.pop() if sizes else matching[0]
        bucket = self.bucket_for(rows)
        device = next((t.device for t, dims in zip(call.tensors, axes, strict=True) if dims), None)
        padding = buckets.padding_rows(rows, bucket, device) if device and rows < bucket else None
        graph = self._graphs[bucket]
        tree = self._output_trees[graph.calling.output_form]
        return _Route(graph, bucket, rows, axes, padding, None if tree.is_leaf() else tree)

    def _require_same_autocast(self) -> None:
        if (now := ingredients.autocast(self._device)) != self._autocast:
            raise InputError(
                f"autocast was {self._autocast} at capture and is {now} now; "
                "call the graphs as they were captured, or capture again"
            )


def _require_no_lost_alias(route: _Route, tensors: list[torch.Tensor]) -> None:
    """A copy made for padding or layout no longer sees writes to the memory that it came from."""
    if route.padding is None and all(map(torch.Tensor.is_contiguous, tensors)):
        return
    storages = list(map(private.storage_id, tensors))
    for index in route.graph.written_arguments:
        if storages.count(storages[index]) > 1:
            raise InputError(
                f"the model writes to tensor argument {index}, which shares memory with another; "
                "pass a clone, or contiguous tensors of an exact batch size"
            )
