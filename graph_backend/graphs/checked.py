"""Running a model's graphs, after the checks that take the place of Dynamo's guards."""

import copy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend._errors import InputError
from graph_backend._torch_private import pytree
from graph_backend.graphs import buckets, locking
from graph_backend.graphs.build.effects import autocast_dtype
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.key import ingredients
from graph_backend.graphs.key.snapshot import UNDESCRIBED
from graph_backend.graphs.load import LoadedGraphs
from graph_backend.graphs.shapes import Sizes
from graph_backend.graphs.spec import Call
from graph_backend.graphs.watch import ModelWatch, Unwatched

# What each call checks for changes. "nothing" is for a model that no user can reach.
Watch = Literal["model", "weights", "nothing"]

_BY_LAYOUT = (
    "depends on how its arguments lie in memory, so calls with views run eagerly; "
    "pass contiguous clones to use the graphs"
)
_UNWATCHED = (
    "runs eagerly, since it uses a tensor from an object that cannot be watched for changes; "
    "register that tensor as a buffer to use the graphs"
)


class NoGraphError(InputError):
    """Only the model itself can serve a call. The text follows the model's name in a message."""


class WritesError(NoGraphError):
    """The forward pass writes to Python's objects. Once it has, it may not need to again."""

    def __init__(self, paths: Sequence[str]) -> None:
        named = ", ".join(path.removeprefix("global:") for path in paths[:5])
        super().__init__(
            f"sets {named} in its forward pass, which a graph would not repeat, so calls that do "
            "so run eagerly; return such values, or keep them in buffers and update those in place"
        )


@dataclass(frozen=True)
class Route:
    """How calls with one signature are served."""

    graph: Graph
    output_tree: Any  # None for a lone value
    axes: buckets.Axes
    rows: int = 0
    padding: torch.Tensor | None = None
    sizes: Sizes = ()


class CheckedGraphs:
    def __init__(self, loaded: LoadedGraphs, sizes: Iterable[int], watch: Watch) -> None:
        self.graphs = {size: loaded.graphs[size] for size in sorted(sizes)}
        self._output_trees, self._label = loaded.output_trees, loaded.spec.label
        self._device, self._torch_device = loaded.device.type, loaded.device
        self._autocast = ingredients.autocast(self._device)
        self._autocast_dtype = autocast_dtype(self._device)
        conventions = {size: graph.calling for size, graph in self.graphs.items()}
        self._is_users = watch == "model"  # an engine lays its arguments out as in the examples
        self._unwatched: set[int] = set()  # batch sizes
        for size, calling in conventions.items() if self._is_users else ():
            described = [path for path in calling.weights if not path.startswith(UNDESCRIBED)]
            if described != calling.weights:
                self._unwatched.add(size)
                conventions[size] = calling.model_copy(update={"weights": described})
        self._watch: ModelWatch | Unwatched
        if watch == "nothing" or loaded.snapshot is None:
            self._watch = Unwatched(loaded.spec.model, loaded.tensors, conventions)
        else:
            self._watch = ModelWatch(
                loaded.snapshot, conventions, loaded.reads, weights_only=not self._is_users
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "CheckedGraphs":
        """The graphs hold no state, so the copy shares them. It follows the model's copy."""
        twin = memo[id(self)] = copy.copy(self)
        twin._watch = copy.deepcopy(self._watch, memo)
        return twin

    @property
    def model(self) -> Any:
        return self._watch.model

    def output_tree(self, graph: Graph) -> Any:
        tree = self._output_trees[graph.calling.output_form]
        return None if tree.is_leaf() else tree

    def run(self, route: Route, call: Call) -> Any:
        graph, tensors = route.graph, call.tensors
        calling, weights = graph.calling, self.weights(graph)
        if self._unwatched and graph.manifest.batch_size in self._unwatched:
            raise NoGraphError(_UNWATCHED)
        if calling.written_attributes and self._is_users:
            raise WritesError(calling.written_attributes)
        if calling.reads_strides and self._is_users and not all(map(_is_as_traced, tensors)):
            raise NoGraphError(_BY_LAYOUT)
        if graph.written_arguments:
            _require_no_lost_alias(route, tensors)
        given = weights, tensors, route.axes, route.padding, route.rows, route.sizes
        if calling.written_inputs and self._is_users:
            with locking.using_models():  # a check in another thread would undo the writes
                outputs = graph.run_padded(*given)
        else:
            outputs = graph.run_padded(*given)
        if route.padding is not None:
            pairs = zip(outputs, calling.output_axes, strict=True)
            outputs = [buckets.first_rows(output, axes, route.rows) for output, axes in pairs]
        tree = route.output_tree
        return outputs[0] if tree is None else pytree.tree_unflatten(outputs, tree)

    def weights(self, graph: Graph) -> Sequence[torch.Tensor]:
        """Raises if the model, or autocast, is no longer what was captured."""
        if self._autocast != "off" or private.autocast_is_on():
            self._require_same_autocast()
        elif graph.calling.enters_autocast:
            self._require_same_autocast_dtype()
        return self._watch.weights(graph.manifest.batch_size)

    def require_same_device(self, call: Call) -> None:
        for device in devices.accelerators(call.tensors):
            if device != self._torch_device:
                raise InputError(
                    f"the graphs are on {self._torch_device} but were given a tensor on {device}; "
                    "move it, or capture again there"
                )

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


def keywords_of(call: Call) -> dict[str, str]:
    """Each with its value, or with nothing but that it is a tensor."""
    outline = Call(
        [torch.Tensor if torch.is_tensor(leaf) else leaf for leaf in call.leaves], call.tree
    )
    return {name: repr(value) for name, value in outline.arguments()[1].items()}


def require_keywords(call: Call, expected: Sequence[dict[str, str]]) -> None:
    """For a call that fits no example. Other keywords ask for another computation."""
    given = keywords_of(call)
    if given not in expected:
        names = sorted({name for name, _ in given.items() ^ expected[0].items()})
        raise NoGraphError(
            f"runs eagerly where a call differs from the examples in {', '.join(names)}; "
            "have make_inputs return the keywords that you pass to use the graphs"
        )


def _is_as_traced(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() == 0


def _require_no_lost_alias(route: Route, tensors: list[torch.Tensor]) -> None:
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
