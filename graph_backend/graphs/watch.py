"""The check that takes the place of guards: is this still the model that was captured?

It looks at the places from which the key and the reads were made. Only if one of them has changed
is the model described again, and compared as a new start would compare it.
"""

import copy
import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from graph_backend._errors import InputError
from graph_backend._log import warn_once
from graph_backend.cache import harmless
from graph_backend.cache.manifest import CallingConvention
from graph_backend.graphs import locking
from graph_backend.graphs.key import places
from graph_backend.graphs.key.places import Held, Place, Slot
from graph_backend.graphs.key.snapshot import ModelSnapshot
from graph_backend.graphs.key.unchanged import Unchanged, layout

_MANY_DESCRIPTIONS = 20


class ChangedError(InputError):
    """The graphs are no longer those of the model. `is_users` if no library has done that."""

    def __init__(self, change: str, *, is_users: bool) -> None:
        super().__init__(f"the model changed after capture ({change}); capture it again")
        self.change, self.is_users = change, is_users


class Unwatched:
    """For weights that no user can reach."""

    def __init__(
        self,
        model: Any,
        tensors: Mapping[str, torch.Tensor],
        conventions: Mapping[int, CallingConvention],
    ) -> None:
        self.model = model
        self._weights = {
            size: [tensors[path] for path in calling.weights]
            for size, calling in conventions.items()
        }

    def weights(self, batch_size: int) -> Sequence[torch.Tensor]:
        return self._weights[batch_size]


class ModelWatch:
    """Follows weights that are replaced by others of the same kind, and raises at other changes.

    With `weights_only`, for an engine's model, nothing but the weights is watched.
    """

    def __init__(
        self,
        snapshot: ModelSnapshot,
        conventions: Mapping[int, CallingConvention],
        reads: Mapping[str, str],
        *,
        weights_only: bool,
    ) -> None:
        self._paths = {size: calling.weights for size, calling in conventions.items()}
        self._weights_only = weights_only
        # An edited file changes no code that is running. One read may lead to the next.
        self._reads = {name: reads[name] for name in reads if not name.startswith("source:")}
        used = {path for paths in self._paths.values() for path in paths}
        self._layouts = {path: layout(snapshot.tensors[path]) for path in used}
        self._descriptions = 0
        self._bind(snapshot)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelWatch":
        twin = copy.copy(self)
        twin._describe_again(copy.deepcopy(self.model, memo))
        return twin

    @property
    def model(self) -> Any:
        return self._snapshot.model

    def weights(self, batch_size: int) -> Sequence[torch.Tensor]:
        is_unchanged, weights = self._bound
        if not is_unchanged():
            with locking.using_models():  # another thread's trace undoes its changes
                if not is_unchanged():
                    self._describe_again(self.model)
            is_unchanged, weights = self._bound
        return weights[batch_size]

    def _bind(self, snapshot: ModelSnapshot) -> None:
        weights = {
            size: [snapshot.tensors[path] for path in paths] for size, paths in self._paths.items()
        }
        watched, tensors = snapshot.places(), list(snapshot.tensors.values())
        if self._weights_only:
            tensors = list(itertools.chain(*weights.values()))
            watched = _slots_of(tensors, watched)
        self._snapshot = snapshot
        self._bound = Unchanged(watched, tensors), weights  # as one, for other threads

    def _describe_again(self, model: object) -> None:
        before, snapshot = self._snapshot, self._snapshot.again(model)
        differences = snapshot.differences(self._reads)
        changes = []  # each with whether it is the user's
        for path in self._layouts if self._weights_only else before.facts | snapshot.facts:
            facts = before.facts.get(path, "absent"), snapshot.facts.get(path, "absent")
            if facts[0] != facts[1]:
                was, now = (harmless.value(fact, path) for fact in facts)
                changes.append((f"{path} was {was} and is {now}", not path.startswith("torch")))
        for name in () if self._weights_only else differences:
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
        if self._descriptions == _MANY_DESCRIPTIONS and not self._weights_only:
            path = [*places.changes(before.places()), "a weight"][0]
            warn_once(f"{path} is replaced again and again, and each time the next call is slow")
        self._bind(snapshot)


def _slots_of(tensors: Iterable[torch.Tensor], described: Iterable[Place]) -> list[Place]:
    """The places that hold one of these."""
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
