"""The cheap check that takes the place of guards: is this still the model that was captured?"""

import copy
from collections.abc import Mapping, Sequence
from operator import getitem, is_
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend._errors import InputError
from graph_backend.cache.manifest import CallingConvention
from graph_backend.compilers.base import TensorSpec
from graph_backend.graphs.key.snapshot import ModelSnapshot
from graph_backend.graphs.spec import is_plain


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
    """Follows weights that are replaced by others of the same kind, and refuses other changes.

    With `weights_only`, for an engine's model, attributes and hooks are not watched.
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
        self._facts = snapshot.facts
        self._volatile = {path for each in conventions.values() for path in each.written_attributes}
        # In their order, since one may lead to the next.
        self._reads = {name: value for name, value in reads.items() if snapshot.has_values(name)}
        self._bind(snapshot)

    def _bind(self, snapshot: ModelSnapshot) -> None:
        self.model, self._exemptions = snapshot.model, snapshot.exemptions
        self._weights = {
            size: [snapshot.tensors[path] for path in paths] for size, paths in self._paths.items()
        }
        used = {id(tensor): tensor for tensors in self._weights.values() for tensor in tensors}
        self._tensors = tuple(used.values())
        self._specs = self._layouts()
        self._layouts_hold = private.layout_check(self._tensors)

        readings = [snapshot.reading(name) for name in self._reads]
        described = [(each.description, each.is_watched) for each in readings if each.description]
        slots = []
        self._collections: list[Any] = []
        for description, is_watched in [(snapshot.root, True), *described]:
            is_watched = is_watched and not self._weights_only
            for slot in description.slots:
                if id(slot.value) in used or (is_watched and not self._is_volatile(slot.path)):
                    slots.append(slot)
            for path, container, _ in description.containers if is_watched else ():
                if not self._is_volatile(path):
                    self._collections.append(container)
        self._containers = [slot.container for slot in slots]
        self._keys = [slot.key for slot in slots]
        self._values = [slot.value for slot in slots]
        self._lengths = list(map(len, self._collections))

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModelWatch":
        twin = copy.copy(self)
        twin._rebind(copy.deepcopy(self.model, memo))
        return twin

    def weights(self, batch_size: int) -> Sequence[torch.Tensor]:
        try:
            is_same = all(map(is_, map(getitem, self._containers, self._keys), self._values))
        except Exception:
            is_same = False
        if not (is_same and list(map(len, self._collections)) == self._lengths):
            self._rebind(self.model)
        elif not self._layouts_hold(*self._tensors):
            # That check also fails on entering or leaving inference mode, which changes nothing.
            if self._layouts() != self._specs:
                self._rebind(self.model)
            self._layouts_hold = private.layout_check(self._tensors)
        return self._weights[batch_size]

    def _layouts(self) -> list[tuple[TensorSpec, torch.device]]:
        return [(TensorSpec.of(tensor), tensor.device) for tensor in self._tensors]

    def _rebind(self, model: object) -> None:
        snapshot = ModelSnapshot(model, self._exemptions)
        used = {path for paths in self._paths.values() for path in paths}
        changed = []
        for path in used if self._weights_only else self._facts | snapshot.facts:
            then, now = self._facts.get(path, "absent"), snapshot.facts.get(path, "absent")
            if then != now and not self._is_volatile(path):
                changed.append(f"{path} was {then} and is {now}")
        for name in snapshot.differences(self._reads):
            path = name.removeprefix("value:")
            is_volatile = any(_is_under(written, path) for written in self._volatile)
            if snapshot.reading(name).is_watched and not (self._weights_only or is_volatile):
                changed.append(path.removeprefix("global:"))
        places = {device for _, device in self._specs}
        for path in used:
            if path not in snapshot.tensors or not is_plain(snapshot.tensors[path]):
                changed.append(f"{path} is no plain tensor")
            elif snapshot.tensors[path].device not in places:
                changed.append(f"{path} has moved to {snapshot.tensors[path].device}")
        if changed:
            raise InputError(f"the model changed after capture ({changed[0]}); capture it again")
        self._bind(snapshot)

    def _is_volatile(self, path: str) -> bool:
        """Set by the forward pass itself, and shown not to matter when the graph was built."""
        return any(_is_under(path, written) for written in self._volatile)


def _is_under(path: str, parent: str) -> bool:
    return path == parent or path.startswith(parent + ".")
