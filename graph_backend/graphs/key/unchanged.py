"""Telling in a few native loops whether thousands of places hold what they did."""

import itertools
import operator
from collections import OrderedDict
from collections.abc import Iterable
from types import WrapperDescriptorType
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend.compilers.base import TensorSpec
from graph_backend.graphs.key import places
from graph_backend.graphs.key.lookups import dict_of
from graph_backend.graphs.key.places import MISSING, Attributes, Held, Place, Probe, Slot
from graph_backend.graphs.spec import is_plain


class Unchanged:
    """Is called to ask. It says no in any doubt."""

    def __init__(self, watched: Iterable[Place], tensors: Iterable[torch.Tensor]) -> None:
        self._empty: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._of_dicts: list[Held] = []
        self._versions: list[int | None] = []
        self._sequences: list[Any] = []
        self._items: list[Any] = []
        self._lengths: list[int] = []
        self._entries: tuple[list[Any], ...] = [], [], []  # dicts, keys and values
        self._attributes: tuple[list[Any], ...] = [], [], []  # objects, names and values
        self._instances: tuple[list[Any], list[type]] = [], []  # objects and their classes
        self._others: list[Place] = []
        seen = set()
        for place in watched:
            if (identity := _identity(place)) not in seen:
                seen.add(identity)
                self._add(place)
        self._tensors = tuple({id(each): each for each in tensors if is_plain(each)}.values())
        self._layouts = list(map(layout, self._tensors))
        self._layouts_hold = private.layout_check(self._tensors)

    def __call__(self) -> bool:
        try:
            return self._places_hold() and self._dicts_hold() and self._tensors_hold()
        except Exception:
            return False

    def _add(self, place: Place) -> None:
        if isinstance(place, Slot):
            self._add_slot(place)
            return
        if isinstance(place, Probe):
            # A model that reads a larger one is captured only if `extra_key` stands for it.
            self._others += [place] if place.size <= places.MAX_HASHED_BYTES else []
            return
        container = place.container
        if type(container) is Attributes:
            container = dict_of(container.owner)
        if type(container) not in places.CONTAINERS:
            self._others.append(place)
        elif not place.values:
            self._empty.append(container)
        elif place.keys is None:
            self._add_sequence(container, place.values)
        else:
            self._dicts.append(container)
            self._of_dicts.append(place)
            self._versions.append(None)  # the first call compares its items
            if type(container) is OrderedDict and len(place.keys) > 1:
                self._add_sequence(container, place.keys)  # its order is no part of its version

    def _add_sequence(self, container: Any, items: list[Any]) -> None:
        self._sequences.append(container)
        self._lengths.append(len(items))
        self._items += items

    def _add_slot(self, slot: Slot) -> None:
        owner = places.owner_of(slot.container)
        if type(slot.container) is Attributes and slot.key == "__class__":
            self._instances[0].append(owner)
            self._instances[1].append(slot.value)
            return
        if type(slot.container) is dict:
            columns = self._entries
        elif isinstance(owner, type) and slot.key != "__mro__":
            owner, columns = dict_of(owner), self._entries
        elif type(slot.container) is Attributes and slot.value is not MISSING and _is_native(owner):
            columns = self._attributes
        else:
            self._others.append(slot)
            return
        for column, value in zip(columns, (owner, slot.key, slot.value), strict=True):
            column.append(value)

    def _places_hold(self) -> bool:
        (dicts, keys, values), (owners, names, attributes) = self._entries, self._attributes
        return (
            not any(self._empty)
            and list(map(type, self._instances[0])) == self._instances[1]
            and all(
                map(operator.is_, map(dict.get, dicts, keys, itertools.repeat(MISSING)), values)
            )
            and all(map(operator.is_, map(getattr, owners, names), attributes))
            and list(map(len, self._sequences)) == self._lengths
            and all(map(operator.is_, itertools.chain.from_iterable(self._sequences), self._items))
            and not places.changes(self._others)
        )

    def _dicts_hold(self) -> bool:
        versions = list(map(private.dict_version, self._dicts))
        if versions != self._versions:
            written = map(operator.ne, versions, self._versions)
            if places.changes(itertools.compress(self._of_dicts, written)):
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


def _is_native(owner: object) -> bool:
    """Whether `getattr` finds its attributes with no Python of its class."""
    return isinstance(type(owner).__getattribute__, WrapperDescriptorType)


def _identity(place: Place) -> object:
    """Several reads may lead to one place."""
    if isinstance(place, Slot):
        return id(places.owner_of(place.container)), place.key, id(place.value)
    if isinstance(place, Held) and not place.values:
        return id(places.owner_of(place.container))
    return id(place)


def layout(tensor: torch.Tensor) -> tuple[TensorSpec, torch.device] | None:
    return (TensorSpec.of(tensor), tensor.device) if is_plain(tensor) else None
