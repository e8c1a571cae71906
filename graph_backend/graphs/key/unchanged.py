"""The check of each call, which tells in a few native loops whether any place has changed."""

import itertools
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from types import WrapperDescriptorType
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend.compilers.base import TensorSpec
from graph_backend.graphs.key import places
from graph_backend.graphs.key.places import MISSING, Attribute, Held, Place, Probe, Slot
from graph_backend.graphs.spec import is_plain


class Unchanged:
    """A call tells whether the places and the tensors' layouts are as they were described.

    It says no in any doubt. Places are sorted by the quickest way to check them.
    """

    def __init__(self, watched: Iterable[Place], tensors: Iterable[torch.Tensor]) -> None:
        self._empty: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._dict_places: list[Held] = []
        self._versions: list[int | None] = []
        self._sequences: list[Any] = []
        self._items: list[Any] = []
        self._lengths: list[int] = []
        self._others: list[Place] = []
        slots = defaultdict(list)
        for place in {_identity(place): place for place in watched}.values():
            if isinstance(place, Held):
                self._add_container(place)
            elif isinstance(place, Slot) and (call := _native_read(place)):
                slots[call[0]].append((place.value, *call[1:]))
            # A model that reads a larger array is captured only if `extra_key` stands for it.
            elif not (isinstance(place, Probe) and place.size > places.MAX_HASHED_BYTES):
                self._others.append(place)
        # For each function: the results that it must give, and then a column for each argument.
        self._slots = {read: list(zip(*rows, strict=True)) for read, rows in slots.items()}
        self._tensors = tuple({id(each): each for each in tensors if is_plain(each)}.values())
        self._layouts = list(map(layout, self._tensors))
        self._layouts_hold = private.layout_check(self._tensors)

    def __call__(self) -> bool:
        try:
            return self._places_hold() and self._dicts_hold() and self._tensors_hold()
        except Exception:
            return False

    def _add_container(self, place: Held) -> None:
        container = places.members_of(place.container)
        if type(container) not in places.CONTAINERS:
            self._others.append(place)
        elif not place.values:
            self._empty.append(container)
        elif place.keys is None:
            self._add_sequence(container, place.values)
        else:
            self._dicts.append(container)
            self._dict_places.append(place)
            self._versions.append(None)  # the first call compares its items
            if type(container) is OrderedDict and len(place.keys) > 1:
                self._add_sequence(container, place.keys)  # its order is no part of its version

    def _add_sequence(self, container: Any, items: list[Any]) -> None:
        self._sequences.append(container)
        self._lengths.append(len(items))
        self._items += items

    def _places_hold(self) -> bool:
        for read, (values, *arguments) in self._slots.items():
            if not all(map(operator.is_, map(read, *arguments), values)):
                return False
        return (
            not any(self._empty)
            and list(map(len, self._sequences)) == self._lengths
            and all(map(operator.is_, itertools.chain.from_iterable(self._sequences), self._items))
            and not places.changes(self._others)
        )

    def _dicts_hold(self) -> bool:
        versions = list(map(private.dict_version, self._dicts))
        if versions != self._versions:
            written = map(operator.ne, versions, self._versions)
            if places.changes(itertools.compress(self._dict_places, written)):
                return False
            self._versions = versions
        return True

    def _tensors_hold(self) -> bool:
        if self._layouts_hold(*self._tensors):
            return True
        # That check also fails on entering or leaving inference mode, which changes nothing.
        if list(map(layout, self._tensors)) != self._layouts:
            return False
        self._layouts_hold = private.layout_check(self._tensors)
        return True


def layout(tensor: torch.Tensor) -> tuple[TensorSpec, torch.device] | None:
    return (TensorSpec.of(tensor), tensor.device) if is_plain(tensor) else None


def _native_read(slot: Slot) -> tuple[Any, ...] | None:
    """Returns a built-in function and its arguments, if one reads the slot with no Python."""
    owner = slot.container
    if type(slot) is not Attribute:
        members = places.members_of(owner)
        return (dict.get, members, slot.key, MISSING) if type(members) is dict else None
    if slot.key == "__class__":
        return type, owner
    is_native = isinstance(type(owner).__getattribute__, WrapperDescriptorType)
    return (getattr, owner, slot.key) if is_native and slot.value is not MISSING else None


def _identity(place: Place) -> object:
    """Several reads may lead to one place."""
    if isinstance(place, Slot):
        return id(place.container), place.key, id(place.value)
    return id(place.container if isinstance(place, Held) and not place.values else place)
