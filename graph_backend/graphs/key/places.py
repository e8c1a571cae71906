"""The places in which described values were found, so that they can be checked and restored."""

import collections
import contextlib
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from graph_backend.graphs.key.lookups import dict_of, unmarked

# A subclass comes before its base.
CONTAINERS = (collections.OrderedDict, dict, tuple, list, set, frozenset, collections.deque)
MAX_HASHED_BYTES = 2**22  # of one array, at each call
MISSING: Any = object()  # what a place holds that has no value
Ignores = Callable[[Any, Any], bool]  # from a key and its value
_BY_REPR = (int, float, complex, str, bytes, torch.device, torch.Size)
_FIRST, _SECOND = operator.itemgetter(0), operator.itemgetter(1)


def base_of(container: Any) -> Any:
    """Returns the built-in type to read it with. A subclass's methods may raise or never end."""
    kind = type(container)
    if kind in CONTAINERS:
        return kind
    return next((base for base in CONTAINERS if issubclass(kind, base)), kind)


def is_class(value: object) -> bool:
    """Unlike `isinstance`, this does not ask the value, which may be a proxy."""
    return issubclass(type(value), type)


def members_of(container: Any) -> Any:
    return dict_of(container) if issubclass(type(container), type) else container


class Slot(NamedTuple):
    """An item of a container or a member of a class, with its value when it was described."""

    path: str
    container: Any
    key: Any
    value: Any

    @classmethod
    def of(cls, path: str, container: Any, key: Any) -> "Slot":
        members = members_of(container)
        if issubclass(type(members), dict):  # indexing would fill a defaultdict
            return cls(path, container, key, dict.get(members, key, MISSING))
        try:
            return cls(path, container, key, base_of(members).__getitem__(members, key))
        except LookupError:
            return cls(path, container, key, MISSING)

    def now(self) -> "Slot":
        return self.of(self.path, self.container, self.key)

    def changes(self) -> list[str]:
        return [] if self.now().value is self.value else [self.path]

    def restore(self) -> None:
        if is_class(self.container):
            self._put_back(type.__setattr__, type.__delattr__)
        else:
            self._put_back(base_of(self.container).__setitem__, base_of(self.container).__delitem__)

    def _put_back(self, assign: Callable[..., None], delete: Callable[..., None]) -> None:
        if self.value is MISSING:
            delete(self.container, self.key)
        else:
            assign(self.container, self.key, self.value)


class Attribute(Slot):
    """An attribute that lies in no dict, such as one of `__slots__` or a function's `__code__`."""

    __slots__ = ()

    @classmethod
    def of(cls, path: str, container: Any, key: Any) -> "Slot":
        try:
            return cls(path, container, key, object.__getattribute__(container, key))
        except (AttributeError, ValueError):  # ValueError is from an empty cell
            return cls(path, container, key, MISSING)

    def restore(self) -> None:
        self._put_back(object.__setattr__, object.__delattr__)


class Held(NamedTuple):
    """A whole container or class, with the items that it held when it was described.

    The items that `ignores` picks are in no fact, so changing them does not count.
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
        members = members_of(container)
        base = base_of(members)
        if not hasattr(base, "keys"):  # TorchScript's members have them, though they are no dict
            return cls(path, container, None, list(base.__iter__(members)))
        items = list(base.items(members))
        keys, values = list(map(_FIRST, items)), list(map(_SECOND, items))
        return cls(path, container, unmarked(keys), values, ignores)

    def items(self) -> Iterable[tuple[Any, Any]]:
        """Returns nothing unless it is a mapping."""
        return zip(self.keys or (), self.values, strict=False)

    def now(self) -> "Held":
        return Held.of(self.path, self.container, self.ignores)

    def changes(self) -> list[str]:
        if not self.values and type(self.container) in CONTAINERS and not self.container:
            return []
        now = self.now()
        if _are_identical(self.values, now.values) and _are_identical(self.keys, now.keys):
            return []
        if self.keys is None:
            return [self.path]
        before, after = self._counted(), now._counted()
        changed = [
            # Only attributes have `ignores`. A dict's key may be a secret.
            f"{self.path}.{name}" if self.ignores and isinstance(name, str) else self.path
            for name in before | after
            if before.get(name, MISSING) is not after.get(name, MISSING)
        ]
        return changed or ([] if list(before) == list(after) else [self.path])

    def restore(self) -> None:
        if is_class(self.container):
            before = dict.fromkeys(vars(self.container), MISSING) | dict(self.items())
            restore(Slot(self.path, self.container, *member) for member in before.items())
            return
        base = base_of(self.container)
        base.clear(self.container)
        if self.keys is None:
            (base.update if base is set else base.extend)(self.container, self.values)
        for key, value in self.items():
            base.__setitem__(self.container, key, value)

    def _counted(self) -> dict[Any, Any]:
        """Keys other than strings go by their identity, since 1 equals 1.0 and True."""
        return {
            key if type(key) is str else id(key): value
            for key, value in self.items()
            if not (self.ignores and self.ignores(key, value))
        }


class Probe(NamedTuple):
    """State that only a call can read, such as an array's content. It cannot be restored."""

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


def changes(places: Iterable[Place]) -> list[str]:
    """Returns the paths that hold something else by now, or can no longer be read."""
    found = []
    for place in places:
        try:
            found += place.changes()
        except Exception:
            found.append(place.path)
    return found


def restore(places: Iterable[Slot | Held]) -> set[str]:
    """Puts the described values back, and returns the paths that had changed."""
    changed = [(place, paths) for place in places if (paths := changes([place]))]
    for place, _ in changed:
        # What cannot be put back still differs afterwards, and the trace reports that.
        with contextlib.suppress(Exception):
            if place.changes():
                place.restore()
    return {path for _, paths in changed for path in paths}


def _are_identical(first: list[Any] | None, second: list[Any] | None) -> bool:
    first, second = first or [], second or []
    return len(first) == len(second) and all(map(operator.is_, first, second))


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
