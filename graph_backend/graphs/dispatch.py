"""The graphs of one model, called as the model is."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import torch

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend._errors import InputError
from graph_backend._log import warn_once
from graph_backend._torch_private import pytree
from graph_backend.graphs import buckets
from graph_backend.graphs.effects import autocast_dtype
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.key import ingredients
from graph_backend.graphs.loading import LoadedGraphs
from graph_backend.graphs.spec import Call
from graph_backend.graphs.watch import ModelWatch

_BY_LAYOUT = (
    "depends on how its arguments lie in memory, so calls with views run eagerly; "
    "pass contiguous clones to use the graphs"
)
_UNDECIDED = (
    "runs eagerly at some batch sizes, since padding them could not be shown to be exact; "
    "add the sizes that you use to batch_sizes"
)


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
        self._device, self._torch_device = loaded.device.type, loaded.device
        self._autocast = ingredients.autocast(self._device)
        self._expected = {
            n: buckets.describe_call(spec.example(n), self._axes) for n in self._graphs
        }
        conventions = {size: graph.calling for size, graph in self._graphs.items()}
        self._watch = ModelWatch(snapshot, conventions, loaded.reads, weights_only=watch != "model")
        self._unwatched = None
        if watch == "nothing":
            self._unwatched = {size: self._watch.weights(size) for size in conventions}
        self._padded = {size: calling.padded_sizes for size, calling in conventions.items()}
        self._is_users = watch == "model"  # an engine lays its arguments out as in the examples
        self._label = spec.label
        self._autocast_dtype = autocast_dtype(self._device)
        self._routes: dict[buckets.Signature, _Route] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "GraphSet":
        """The graphs hold no state, so the copy shares them. It follows the model's copy."""
        twin = memo[id(self)] = copy.copy(self)
        twin._watch = copy.deepcopy(self._watch, memo)
        return twin

    def __call__(self, *args: Any) -> Any:
        call = Call.of(args)
        signature = buckets.signature(call)
        route = self._routes.get(signature)
        if route is None:
            route = self._route(call)
            if route is None:
                return self._run_eagerly(call, _UNDECIDED)
            self._routes[signature] = route
        calling, tensors = route.graph.calling, call.tensors
        if self._autocast != "off" or private.autocast_is_on():
            self._require_same_autocast()
        elif calling.enters_autocast:
            self._require_same_autocast_dtype()
        if self._unwatched:
            weights = self._unwatched[route.bucket]
        else:
            weights = self._watch.weights(route.bucket)
        if (
            calling.reads_strides
            and self._is_users
            and not all(map(_is_laid_out_as_traced, tensors))
        ):
            return self._run_eagerly(call, _BY_LAYOUT)
        if route.graph.written_arguments:
            _require_no_lost_alias(route, tensors)
        outputs = route.graph.run_padded(weights, tensors, route.axes, route.padding, route.rows)
        if route.padding is not None:
            pairs = zip(outputs, calling.output_axes, strict=True)
            outputs = [buckets.first_rows(output, axes, route.rows) for output, axes in pairs]
        tree = route.output_tree
        return outputs[0] if tree is None else pytree.tree_unflatten(outputs, tree)

    def bucket_for(self, rows: int) -> int:
        padded = self._padded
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

    def _route(self, call: Call) -> _Route | None:
        """None if the call is to run eagerly."""
        call.require_plain()
        given = buckets.describe_call(call, self._axes)
        matching = [size for size, expected in self._expected.items() if expected == given]
        if not matching:
            wanted = dict.fromkeys(", ".join(expected) for expected in self._expected.values())
            raise InputError(
                f"the graphs take ({') or ('.join(wanted)}) but were given ({', '.join(given)}); "
                "pass such arguments, or capture again with these"
            )
        for device in devices.accelerators(call.tensors):
            if device != self._torch_device:
                raise InputError(
                    f"the graphs are on {self._torch_device} but were given a tensor on {device}; "
                    "move it, or capture again there"
                )
        axes = self._axes or [()] * len(call.tensors)
        sizes = {t.shape[axis] for t, dims in zip(call.tensors, axes, strict=True) for axis in dims}
        if len(sizes) > 1:
            raise InputError(f"the arguments have batch sizes {sorted(sizes)}; make them equal")
        rows = sizes.pop() if sizes else matching[0]
        is_undecided = any(rows in graph.calling.eager_sizes for graph in self._graphs.values())
        if is_undecided and buckets.smallest_bucket(rows, self._padded) is None:
            return None
        bucket = self.bucket_for(rows)
        place = next((t.device for t, dims in zip(call.tensors, axes, strict=True) if dims), None)
        padding = buckets.padding_rows(rows, bucket, place) if place and rows < bucket else None
        graph = self._graphs[bucket]
        tree = self._output_trees[graph.calling.output_form]
        return _Route(graph, bucket, rows, axes, padding, None if tree.is_leaf() else tree)

    def _run_eagerly(self, call: Call, why: str) -> Any:
        warn_once(f"{self._label} {why}")
        args, kwargs = call.arguments()
        with torch.no_grad():
            return self._watch.model(*args, **kwargs)  # type: ignore[operator]

    def _require_same_autocast_dtype(self) -> None:
        now = autocast_dtype(self._device)
        if now != self._autocast_dtype:
            raise InputError(
                f"the model turns on autocast, whose dtype was {self._autocast_dtype} at capture "
                f"and is {now} now; capture again"
            )

    def _require_same_autocast(self) -> None:
        if (now := ingredients.autocast(self._device)) != self._autocast:
            raise InputError(
                f"autocast was {self._autocast} at capture and is {now} now; "
                "call the graphs as they were captured, or capture again"
            )


def _is_laid_out_as_traced(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() == 0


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
