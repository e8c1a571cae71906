"""The checks that each call makes in place of Dynamo's guards.

The main one is whether this is still the model that was captured. It looks at the places from which
the key and the reads were made. Only if one of them has changed is the model described again, and
compared as a new start would compare it.
"""

import copy
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import torch

from graph_backend._errors import InputError
from graph_backend._log import warn_once
from graph_backend.cache import harmless
from graph_backend.graphs import locking
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.key import places
from graph_backend.graphs.key.places import Held, Place, Slot
from graph_backend.graphs.key.readings import IDENTITY
from graph_backend.graphs.key.snapshot import UNDESCRIBED, ModelSnapshot
from graph_backend.graphs.key.unchanged import Unchanged, layout
from graph_backend.graphs.load import LoadedGraphs
from graph_backend.graphs.modes import Modes

# What each call checks for changes: all of a user's "model"; the "weights" of vLLM's; "nothing" of
# the runner's, which no user can reach; and nothing under "dynamo", which has guards of its own.
Watch = Literal["model", "weights", "nothing", "dynamo"]
_MANY_DESCRIPTIONS = 20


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


class ChangedError(InputError):
    """The graphs are no longer those of the model. `is_users` if no library has done that."""

    def __init__(self, change: str, *, is_users: bool) -> None:
        super().__init__(f"the model changed after capture ({change}); capture it again")
        self.change, self.is_users = change, is_users


class Guards:
    """Guards graphs that were loaded together, and gives them their weights.

    It follows a weight that is replaced by another of the same kind, and raises at other changes.
    """

    def __init__(self, loaded: LoadedGraphs, watch: Watch) -> None:
        self.model, self.watches_model = loaded.spec.model, watch == "model"
        self._autocast_dtype = Modes.current(loaded.device.type).autocast_dtype
        self._compares_identities = IDENTITY in loaded.reads
        self._paths = {graph: graph.calling.weights for graph in loaded.graphs.values()}
        self._bound: tuple[Unchanged | None, dict[Graph, list[torch.Tensor]]]
        if watch in ("nothing", "dynamo") or loaded.snapshot is None:
            self._bound = None, self._weights_in(loaded.tensors)
            return
        for graph, paths in self._paths.items() if self.watches_model else ():
            self._paths[graph] = [path for path in paths if not path.startswith(UNDESCRIBED)]
        # An edited file changes no code that is running. One read may lead to the next.
        self._reads = {k: v for k, v in loaded.reads.items() if not k.startswith("source:")}
        used = {path for paths in self._paths.values() for path in paths}
        self._layouts = {path: layout(loaded.tensors[path]) for path in used}
        self._descriptions = 0
        self._bind(loaded.snapshot)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Guards":
        twin = copy.copy(self)
        twin.model = copy.deepcopy(self.model, memo)
        twin._describe_again()
        return twin

    def check(self, graph: Graph, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """Returns the graph's weights, or raises if it would not give the model's result."""
        weights = self.weights(graph)
        if not self.watches_model:  # an engine makes its arguments as it made the examples
            return weights
        calling = graph.calling
        if len(weights) < len(calling.weights):
            raise NoGraphError(
                "runs eagerly, since it uses a tensor from an object that cannot be watched for "
                "changes; register that tensor as a buffer to use the graphs"
            )
        if calling.written_attributes:
            raise WritesError(calling.written_attributes)
        if calling.reads_strides and not all(map(_is_as_traced, tensors)):
            raise NoGraphError(
                "depends on how its arguments lie in memory, so calls with views run eagerly; "
                "pass contiguous clones to use the graphs"
            )
        if self._compares_identities and len(set(map(id, tensors))) < len(tensors):
            raise NoGraphError(
                "runs eagerly when it is given one tensor twice, since it may ask `a is b`; "
                "pass a view"
            )
        return weights

    def require_autocast_dtype(self, graph: Graph, now: Modes) -> None:
        if graph.calling.enters_autocast and now.autocast_dtype != self._autocast_dtype:
            raise InputError(
                f"the model turns on autocast, whose dtype was {self._autocast_dtype} at capture "
                f"and is {now.autocast_dtype} now; capture again"
            )

    def weights(self, graph: Graph) -> Sequence[torch.Tensor]:
        """Raises `ChangedError` if the model is no longer what was captured."""
        is_unchanged, weights = self._bound
        if is_unchanged and not is_unchanged():
            with locking.using_models():  # another thread's trace undoes its changes
                if not is_unchanged():
                    self._describe_again()
            _, weights = self._bound
        return weights[graph]

    def _weights_in(self, tensors: Mapping[str, torch.Tensor]) -> dict[Graph, list[torch.Tensor]]:
        return {graph: [tensors[path] for path in paths] for graph, paths in self._paths.items()}

    def _bind(self, snapshot: ModelSnapshot) -> None:
        weights = self._weights_in(snapshot.tensors)
        watched, tensors = snapshot.places(), list(snapshot.tensors.values())
        if not self.watches_model:
            tensors = list(itertools.chain(*weights.values()))
            watched = _slots_of(tensors, watched)
        self._snapshot = snapshot
        self._bound = Unchanged(watched, tensors), weights  # as one, for other threads

    def _describe_again(self) -> None:
        before, snapshot = self._snapshot, self._snapshot.again(self.model)
        differences = snapshot.differences(self._reads)
        changes = []  # each with whether it is the user's
        for path in before.facts | snapshot.facts if self.watches_model else self._layouts:
            facts = before.facts.get(path, "absent"), snapshot.facts.get(path, "absent")
            if facts[0] != facts[1]:
                was, now = (harmless.value(fact, path) for fact in facts)
                changes.append((f"{path} was {was} and is {now}", not path.startswith("torch")))
        for name in differences if self.watches_model else ():
            path = name.removeprefix("value:").removeprefix("global:")
            changes.append((f"{path} is not what it was", snapshot.reading(name).is_users))
        for path, then in self._layouts.items():
            tensor = snapshot.tensors.get(path)
            if tensor is None or layout(tensor) != then:
                how = "is of another kind"
                if tensor is not None and then and tensor.device != then[1]:
                    how = f"has moved to {tensor.device}"
                changes.append((f"{path} {how}", path.startswith("model")))
        if changes:
            change, is_users = max(changes, key=operator.itemgetter(1))
            raise ChangedError(change, is_users=is_users)
        self._descriptions += 1
        if self._descriptions == _MANY_DESCRIPTIONS and self.watches_model:
            path = [*places.changes(before.places()), "a weight"][0]
            warn_once(f"{path} is replaced again and again, and each time the next call is slow")
        self._bind(snapshot)


def _is_as_traced(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() == 0


def _slots_of(tensors: Iterable[torch.Tensor], described: Iterable[Place]) -> list[Place]:
    """Returns the places that hold one of these tensors."""
    wanted = set(map(id, tensors))
    slots: list[Place] = []
    for place in described:
        if isinstance(place, Slot) and id(place.value) in wanted:
            slots.append(place)
        elif isinstance(place, Held):
            for key, value in zip(place.keys or itertools.count(), place.values, strict=False):
                if id(value) in wanted:
                    slots.append(Slot(place.path, place.container, key, value))
    return slots
