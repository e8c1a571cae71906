"""Where a described value was found, so that it can be looked at again and put back."""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from graph_backend.graphs.key.lookups import all_plain

# A subclass comes before its base.
CONTAINERS = (collections.OrderedDict, dict, tuple, list, set, frozenset, collections.deque)
_BY_REPR = (int, float, complex, str, bytes, torch.device, torch.Size)
MAX_HASHED_BYTES = 2**22  # of one array, at each call
_FIRST, _SECOND = operator.itemgetter(0), operator.itemgetter(1)
MISSING: Any = object()  # what a place holds that has no value
Ignores = Callable[[Any, Any], bool]  # from a key and its value


class Attributes:
    """An object's `__slots__`, a cell or a class, indexed as a dict is."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        if isinstance(self.owner, type) and name != "__mro__":
            return vars(self.owner)[name]
        try:
            return object.__getattribute__(self.owner, name)
        except (AttributeError, ValueError):  # ValueError is from an empty cell
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        self._base.__setattr__(self.owner, name, value)

    def __delitem__(self, name: str) -> None:
        self._base.__delattr__(self.owner, name)

    @property
    def _base(self) -> Any:
        return type if isinstance(self.owner, type) else object


class Items:
    """A container as its built-in base sees it. A subclass's own methods may raise or never end."""

    def __init__(self, owner: Any, base: Any) -> None:
        self.owner, self.base = owner, base

    def __len__(self) -> int:
        return int(self.base.__len__(self.owner))

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = self.base.__iter__(self.owner)
        return items

    def __getitem__(self, key: Any) -> Any:
        return self.base.__getitem__(self.owner, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.base.__setitem__(self.owner, key, value)

    def __delitem__(self, key: Any) -> None:
        self.base.__delitem__(self.owner, key)


def items_of(container: Any) -> Any:
    kind = type(container)
    base = next((base for base in CONTAINERS if issubclass(kind, base)), kind)
    return container if base is kind else Items(container, base)


def owner_of(container: Any) -> Any:
    return container.owner if type(container) in (Attributes, Items) else container


class Slot(NamedTuple):
    """A place that held `value` when it was described."""

    path: str
    container: Any
    key: Any
    value: Any

    @classmethod
    def of(cls, path: str, container: Any, key: Any) -> "Slot":
        is_dict = issubclass(type(owner_of(container)), dict) and type(container) is not Attributes
        try:
            # Indexing would fill a defaultdict.
            value = dict.get(owner_of(container), key, MISSING) if is_dict else container[key]
        except (KeyError, IndexError):
            value = MISSING
        return cls(path, container, key, value)

    def now(self) -> "Slot":
        return Slot.of(self.path, self.container, self.key)

    def changes(self) -> list[str]:
        return [] if self.now().value is self.value else [self.path]

    def restore(self) -> None:
        if self.value is MISSING:
            del self.container[self.key]
        else:
            self.container[self.key] = self.value


class Held(NamedTuple):
    """A container or a class, and its items when it was described.

    The items that `ignores` picks are in no fact, so a change to them is none.
    """

    path: str
    container: Any
    keys: list[Any] | None  # None if it is no mapping
    values: list[Any]
    ignores: Ignores | None = None

    @classmethod
    def of(cls, path: str, container: Any, ignores: Ignores | None = None) -> "Held":
        if type(container) in (dict, collections.OrderedDict) and not container:  # as most are
            return cls(path, container, [], [], ignores)
        owner = owner_of(container)
        if type(container) is Attributes:
            items = list(vars(owner).items())
        elif issubclass(type(owner), collections.OrderedDict):
            items = list(collections.OrderedDict.items(owner))
        elif issubclass(type(owner), dict):
            items = list(dict.items(owner))
        elif hasattr(container, "keys"):  # as TorchScript's list of a module's members has
            items = list(container.items())
        else:
            return cls(path, container, None, list(container))
        keys, values = list(map(_FIRST, items)), list(map(_SECOND, items))
        return cls(path, container, all_plain(keys), values, ignores)

    def now(self) -> "Held":
        return Held.of(self.path, self.container, self.ignores)

    def changes(self) -> list[str]:
        if not self.values and type(self.container) in CONTAINERS and not self.container:
            return []
        now = self.now()
        if self.keys is None or now.keys is None:
            return [] if are_identical(self.values, now.values) else [self.path]
        if are_identical(self.values, now.values) and are_identical(self.keys, now.keys):
            return []
        before, after = self._counted(), now._counted()
        changed = [
            # Only attributes have `ignores`. A dict's key may be a secret.
            f"{self.path}.{name}" if self.ignores and isinstance(name, str) else self.path
            for name in before | after
            if before.get(name, MISSING) is not after.get(name, MISSING)
        ]
        return changed or ([] if list(before) == list(after) else [self.path])

    def restore(self) -> None:
        if type(self.container) is Attributes:
            before = dict(zip(self.keys or (), self.values, strict=True))
            for name in {*before, *vars(self.container.owner)}:
                slot = Slot(self.path, self.container, name, before.get(name, MISSING))
                if slot.changes():
                    slot.restore()
            return
        owner = owner_of(self.container)
        base: Any = next(base for base in CONTAINERS if issubclass(type(owner), base))
        base.clear(owner)
        if self.keys is None:
            (base.update if base is set else base.extend)(owner, self.values)
        for key, value in zip(self.keys or (), self.values, strict=False):
            base.__setitem__(owner, key, value)

    def _counted(self) -> dict[Any, Any]:
        """Other keys than strings go by their identity, since 1 equals 1.0 and True."""
        return {
            key if type(key) is str else id(key): value
            for key, value in zip(self.keys or (), self.values, strict=True)
            if not (self.ignores and self.ignores(key, value))
        }


class Probe(NamedTuple):
    """State that only a call can read, such as an array's content. It cannot be put back."""

    path: str
    read: Callable[[], Any]
    value: Any
    size: int = 0  # the bytes that each reading hashes

    @classmethod
    def of(cls, path: str, read: Callable[[], Any], size: int = 0) -> "Probe":
        return cls(path, read, read(), size)

    def now(self) -> "Probe":
        return Probe.of(self.path, self.read, self.size)

    def changes(self) -> list[str]:
        return [] if _is_same(self.read(), self.value) else [self.path]


Place = Slot | Held | Probe


def are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def changes(places: Iterable[Place]) -> list[str]:
    """The paths that hold something else by now."""
    found = []
    for place in places:
        try:
            found += place.changes()
        except Exception:
            found.append(place.path)
    return found


def restore(places: Iterable[Slot | Held]) -> set[str]:
    """Returns the paths that had changed."""
    changed = [(place, paths) for place in places if (paths := changes([place]))]
    for place, _ in changed:
        # What cannot be put back still differs afterwards, and the trace reports that.
        with contextlib.suppress(Exception):
            if place.changes():
                place.restore()
    return {path for _, paths in changed for path in paths}


def _is_same(first: Any, second: Any) -> bool:
    """A probe builds its result anew, from plain values and from objects that it has found."""
    kind = type(first)
    if first is second or kind is not type(second):
        return first is second
    if kind is dict:
        return _is_same(list(first.items()), list(second.items()))
    if kind in (tuple, list):
        return len(first) == len(second) and all(map(_is_same, first, second))
    return kind in _BY_REPR and repr(first) == repr(second)
