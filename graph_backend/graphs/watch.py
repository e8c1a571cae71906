"""The cheap check that takes the place of guards: is this still the model that was captured?"""

from collections.abc import Mapping, Sequence
from operator import getitem, is_

import torch

from graph_backend import _torch_private as private
from graph_backend._errors import InputError
from graph_backend.cache.manifest import Manifest
from graph_backend.compilers.base import TensorSpec
from graph_backend.graphs.key.snapshot import ModelSnapshot
from graph_backend.graphs.spec import is_plain


class ModelWatch:
    """Follows weights that are replaced by others of the same kind, and refuses other changes.

    With `weights_only`, for an engine's model, attributes and hooks are not watched.
    """

    def __init__(
        self, snapshot: ModelSnapshot, manifests: Mapping[int, Manifest], *, weights_only: bool
    ) -> None:
        self._paths = {size: manifest.calling.weights for size, manifest in manifests.items()}
        self._weights_only = weights_only
        self._facts = snapshot.facts
        self._volatile = {p for m in manifests.values() for p in m.calling.written_attributes}
        self._globals = {
            name: value
            for manifest in manifests.values()
            for name, value in manifest.reads.items()
            if name.startswith("global:") and not weights_only
            if not any(_is_under(path, name) for path in self._volatile)
        }
        self._bind(snapshot)

    def _bind(self, snapshot: ModelSnapshot) -> None:
        self._snapshot = snapshot
        self._weights = {
            n: [snapshot.tensors[p] for p in paths] for n, paths in self._paths.items()
        }
        used = {id(tensor): tensor for tensors in self._weights.values() for tensor in tensors}
        self._tensors = tuple(used.values())
        self._specs = list(map(TensorSpec.of, self._tensors))
        self._layouts_hold = private.layout_check(self._tensors)
        slots = [
            slot
            for slot in snapshot.slots
            if id(slot.value) in used or not (self._weights_only or self._is_volatile(slot.path))
        ]
        self._containers = [slot.container for slot in slots]
        self._keys = [slot.key for slot in slots]
        self._values = [slot.value for slot in slots]
        held = [] if self._weights_only else snapshot.containers
        self._collections = [found for path, found, _ in held if not self._is_volatile(path)]
        self._lengths = list(map(len, self._collections))

    def weights(self, batch_size: int) -> Sequence[torch.Tensor]:
        try:
            is_same = all(map(is_, map(getitem, self._containers, self._keys), self._values))
        except LookupError:
            is_same = False
        if not (is_same and list(map(len, self._collections)) == self._lengths):
            self._rebind()
        elif not self._layouts_hold(*self._tensors):
            # That check also fails on entering or leaving inference mode, which changes nothing.
            if list(map(TensorSpec.of, self._tensors)) != self._specs:
                self._rebind()
            self._layouts_hold = private.layout_check(self._tensors)
        return self._weights[batch_size]

    def _rebind(self) -> None:
        snapshot = ModelSnapshot(self._snapshot.model, self._snapshot.is_ignored)
        used = {path for paths in self._paths.values() for path in paths}
        changed = [
            f"{path} was {self._facts.get(path, 'absent')} "
            f"and is {snapshot.facts.get(path, 'absent')}"
            for path in (used if self._weights_only else self._facts | snapshot.facts)
            if self._facts.get(path) != snapshot.facts.get(path) and not self._is_volatile(path)
        ]
        changed += [name.removeprefix("global:") for name in snapshot.differences(self._globals)]
        for path in used:
            if path not in snapshot.tensors or not is_plain(snapshot.tensors[path]):
                changed.append(f"{path} is no plain tensor")
        if changed:
            raise InputError(f"the model changed after capture ({changed[0]}); capture it again")
        self._bind(snapshot)

    def _is_volatile(self, path: str) -> bool:
        """Set by the forward pass itself, and shown not to matter when the graph was built."""
        return any(_is_under(path, written) for written in self._volatile)


def _is_under(path: str, parent: str) -> bool:
    return path == parent or path.startswith(parent + ".")
