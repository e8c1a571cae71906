"""Where a described value was found, so that it can be looked at again and put back."""

import collections
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

# A subclass comes before its base.
CONTAINERS = (collections.OrderedDict, dict, tuple, list, set, frozenset, collections.deque)
_GONE = object()


class Attributes:
    """An object's `__slots__`, a cell or a class, indexed as a dict is."""

    def __init__(self, owner: object) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        if isinstance(self.owner, type):
            return vars(self.owner)[name]
        try:
            return object.__getattribute__(self.owner, name)
        except (AttributeError, ValueError):  # ValueError is from an empty cell
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self.owner, name, value)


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


def items_of(container: Any) -> Any:
    kind = type(container)
    base = next((base for base in CONTAINERS if issubclass(kind, base)), kind)
    return container if base is kind else Items(container, base)


def identity(container: Any) -> int:
    return id(container.owner if type(container) in (Attributes, Items) else container)


class Slot(NamedTuple):
    """A place that held `value` when it was described."""

    path: str
    container: Any
    key: Any
    value: Any

    def now(self) -> "Slot":
        return Slot(self.path, self.container, self.key, _held(self))


class Held(NamedTuple):
    """A container, and its items when it was described."""

    path: str
    container: Any
    copy: Any

    @classmethod
    def of(cls, path: str, container: Any) -> "Held":
        return cls(path, container, _copy(container))

    def now(self) -> "Held":
        return Held.of(self.path, self.container)


def restore(slots: Iterable[Slot], containers: Iterable[Held]) -> set[str]:
    """Returns the paths that had changed."""
    changed = [slot for slot in slots if _held(slot) is not slot.value]
    written = {slot.path for slot in changed}
    for path, container, copy in containers:
        if len(container) == len(copy):
            continue
        if isinstance(copy, dict):
            written.update(f"{path}.{key}" for key in set(container) ^ copy.keys())
        else:
            written.add(path)
        items = container if type(container) is Items else Items(container, type(container))
        refill = items.base.update if issubclass(items.base, dict | set) else items.base.extend
        items.base.clear(items.owner)
        refill(items.owner, copy)
    for slot in changed:
        if slot.value is not _GONE:
            slot.container[slot.key] = slot.value
    return written


def _copy(container: Any) -> Any:
    if type(container) is Items and issubclass(container.base, dict):
        return {key: container[key] for key in container}
    return dict(container) if hasattr(container, "keys") else list(container)


def _held(slot: Slot) -> object:
    try:
        return slot.container[slot.key]
    except Exception:
        return _GONE
