"""A model as it is now: the facts for its key, and the present value of what a trace read.

A later start compares the facts and the values. Each call checks the places that they came from.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch

from graph_backend import _torch_private as private
from graph_backend.graphs.key import origin
from graph_backend.graphs.key.describe import CACHE, Deferred, Description, Shared
from graph_backend.graphs.key.exemptions import EXEMPTIONS, Exemption
from graph_backend.graphs.key.origin import Origin
from graph_backend.graphs.key.places import Held, Place, Probe, Slot, changes, is_class, restore
from graph_backend.graphs.key.readings import Reading

# How the path of a tensor starts that a trace has found, and no description.
UNDESCRIBED = "<undescribed>"


class Writes(NamedTuple):
    """The paths that a forward pass has written to."""

    undone: list[str]
    in_place: list[str]  # these cannot be put back


class ModelSnapshot:
    """The description of a model and of torch's patches, with the readings made of it so far."""

    def __init__(self, model: object, exemptions: Sequence[Exemption] = ()) -> None:
        self.model, self.exemptions = model, exemptions
        self._shared = Shared((*EXEMPTIONS, *exemptions))
        self.root = Description(self._shared)
        self.root.add("model", model)
        with self.root.failing_closed("torch"):
            _add_torchs_patches(self.root)
        self._shared.paths = self.root.paths
        self.facts = self.root.facts
        self.tensors: dict[str, torch.Tensor] = {}
        self._deferred: dict[str, tuple[Deferred, Description]] = {}  # by the name of its read
        self._readings: dict[str, Reading] = {}
        self._include(self.root)

    def reading(self, name: str) -> Reading:
        """Returns it as it was when first asked for, before a forward pass could change it."""
        if name in self._readings:
            return self._readings[name]
        deferred, parent = self._deferred.get(name, (None, None))
        reading = Reading(name, self._shared, deferred, parent)
        if deferred or not name.startswith("value:"):  # otherwise a later read may yet lead to it
            self._readings[name] = reading
            self._include(reading)
        return reading

    def adopt(self, tensor: torch.Tensor) -> str:
        """Gives a path to a tensor that lies in something unknown. Only a trace finds it again."""
        path = f"{UNDESCRIBED}.{sum(path.startswith(UNDESCRIBED) for path in self.tensors)}"
        self.tensors[path] = tensor
        return path

    def differences(self, reads: Mapping[str, str]) -> dict[str, str]:
        """Returns the present value of each recorded read that has changed."""
        now = {name: self.reading(name).value for name in reads}
        return {name: value for name, value in now.items() if value != reads[name]}

    def descriptions(self) -> list[Description]:
        return [self.root, *self._readings.values()]

    def places(self) -> list[Place]:
        return [place for description in self.descriptions() for place in description.places]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[Writes]:
        """Undoes what the body writes to Python's objects, and then tells what that was."""
        writes = Writes([], [])
        # Globals may have been read in another state, such as inside an engine's step.
        before = [place.now() for place in self.places() if not _is_torchs(place)]
        count = len(self.descriptions())
        try:
            yield writes
        finally:
            earliest: dict[Any, Slot | Held] = {}
            probes = []
            for place in (*before, *self._places_found_since(count)):
                if isinstance(place, Probe):
                    probes += [] if place.path.endswith(CACHE) else [place]
                else:
                    key = place.key if isinstance(place, Slot) else Held
                    earliest.setdefault((id(place.container), key), place)
            writes.undone.extend(sorted(restore(earliest.values())))
            for cache in self._shared.empty_caches:
                cache.cache_clear()
            writes.in_place.extend(changes(probes))

    def again(self, model: object = None) -> "ModelSnapshot":
        """Takes a new snapshot of the model, or of the given copy of it."""
        snapshot = ModelSnapshot(self.model if model is None else model, self.exemptions)
        snapshot._shared.empty_caches += self._shared.empty_caches
        return snapshot

    def _places_found_since(self, count: int) -> Iterator[Place]:
        """Skips those in an object that was known before, which the trace may have changed."""
        descriptions = self.descriptions()
        known = {identity for description in descriptions[:count] for identity in description.paths}
        for description in descriptions[count:]:
            again = tuple(f"{description.paths[at][0]}." for at in known & description.paths.keys())
            for place in description.places:
                # A slot has the path of its value, and lies in what is above that.
                path = place.path if isinstance(place, Slot) else f"{place.path}."
                if not (path.startswith(again) or _is_torchs(place)):
                    yield place
            known |= description.paths.keys()

    def _include(self, description: Description) -> None:
        self.tensors |= description.tensors
        for path, deferred in description.deferred.items():
            self._deferred[f"value:{path}"] = deferred, description


def _add_torchs_patches(root: Description) -> None:
    """torch's layers call its hooks and functions from code whose reads are not recorded."""
    for index, hooks in enumerate(private.global_module_hooks()):
        root.add_hooks(f"global_hooks.{index}", hooks)
    root.add("torch.classes", (torch.Tensor, torch.nn.Module))
    for module in (torch, torch.nn.functional):
        for name, value in root.hold(module.__name__, vars(module), _is_no_public_function).items():
            is_original = type(value) is BuiltinFunctionType and value.__name__ == name  # most are
            if is_original or _is_no_public_function(name, value):
                continue
            is_python = isinstance(value, FunctionType)
            if is_python and origin.of_namespace(value.__globals__) not in origin.VERSIONED:
                root.add(f"{module.__name__}.{name}", value)
            elif (own_name := getattr(value, "__name__", None)) != name:  # it may be an alias
                root.add(f"{module.__name__}.{name}", own_name or value)


def _is_no_public_function(name: str, value: object) -> bool:
    return name.startswith("_") or not callable(value) or isinstance(value, type)


def _is_torchs(place: Place) -> bool:
    """torch patches its own functions and classes as more of it is imported."""
    owner: Any = None if isinstance(place, Probe) else place.container
    if is_class(owner):
        return origin.of_class(owner) is Origin.FRAMEWORK
    return owner is vars(torch) or owner is vars(torch.nn.functional)
