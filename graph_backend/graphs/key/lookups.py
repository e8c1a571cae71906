"""Seeing which attributes a trace looks up, and so which of the described values it can reach.

A model may hold what cannot be checked, such as a tokenizer. That matters only if it is read,
perhaps under a computed name. A dict compares the name that it is asked for with its own key. So
for the length of a trace, a key is marked: it is replaced by an equal one whose comparison runs
Python, which the trace function then sees.
"""

import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from types import FrameType
from typing import Any


class _Marked(str):
    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other)

    def __getattribute__(self, attribute: str) -> Any:
        """Code that goes through `vars()` may ask a name for `endswith` and the like."""
        return getattr(str.__str__(self), attribute)


_MARKED_CODE = (_Marked.__eq__.__code__, _Marked.__getattribute__.__code__)


class Marks:
    """The keys that one trace has marked."""

    def __init__(self) -> None:
        self._dicts: dict[int, dict[Any, Any]] = {}

    def add(self, attributes: Iterable[tuple[Any, str]]) -> None:
        """Takes pairs of a class or an object's dict, and a name in it. It skips other owners."""
        names = defaultdict(set)
        for owner, name in attributes:
            members = dict_of(owner) if isinstance(owner, type) else owner
            if type(members) is dict and name in members:
                self._dicts[id(members)] = members
                names[id(members)].add(name)
                if members is not owner:  # Python then forgets where it has found the name
                    type.__setattr__(owner, name, members[name])
        for identity, wanted in names.items():
            _replace_keys(self._dicts[identity], _Marked, wanted.__contains__)

    def remove(self) -> None:
        while self._dicts:
            _replace_keys(self._dicts.popitem()[1], _unmarked, lambda key: True)


class Routes:
    """The ways that lead from the roots of descriptions to each of their paths."""

    def __init__(self) -> None:
        self.parents: dict[str, str] = {}
        self.aliases: dict[str, list[str]] = defaultdict(list)  # other paths to the same object
        # For a path that is an attribute whose key can be marked: its dict or class, and its name.
        self.attributes: dict[str, tuple[Any, str]] = {}

    def update(self, other: "Routes") -> None:
        self.attributes |= other.attributes
        self.parents |= other.parents
        for path, aliases in other.aliases.items():
            self.aliases[path] += aliases

    def attributes_above(self, path: str) -> list[tuple[Any, str]]:
        """Returns the attributes whose lookup could lead to the path."""
        return [self.attributes[at] for at in self._above(path, None) if at in self.attributes]

    def reaches(self, path: str, looked_up: Container[str]) -> bool:
        """Tells whether some way leads to the path with no attributes but those looked up."""
        return any(at not in self.parents for at in self._above(path, looked_up))

    def _above(self, path: str, looked_up: Container[str] | None) -> Iterator[str]:
        seen, waiting = {path}, [path]
        while waiting:
            yield (at := waiting.pop())
            attribute = self.attributes.get(at)
            is_open = looked_up is None or attribute is None or attribute[1] in looked_up
            parent = [self.parents[at]] if at in self.parents and is_open else []
            new = {*parent, *self.aliases.get(at, ())} - seen
            seen |= new
            waiting += new


def looked_up_in(frame: FrameType) -> str | None:
    """Returns the attribute whose lookup this frame belongs to, if any."""
    code = frame.f_code
    if code in _MARKED_CODE:
        return str.__str__(frame.f_locals["self"])
    # An attribute that an object lacks has no key to mark.
    if code.co_name in ("__getattr__", "__getattribute__") and code.co_argcount == 2:
        name = frame.f_locals.get(code.co_varnames[1])
        return str.__str__(name) if issubclass(type(name), str) else None
    return None


def dict_of(kind: type) -> dict[str, Any]:
    """Returns a class's own dict, which the class shows only through a proxy."""
    [members] = gc.get_referents(vars(kind))
    return members  # type: ignore[no-any-return]


def unmarked(keys: list[Any]) -> list[Any]:
    return list(map(_unmarked, keys)) if _Marked in set(map(type, keys)) else keys


def _unmarked(key: Any) -> Any:
    return sys.intern(str.__str__(key)) if type(key) is _Marked else key


def _replace_keys(
    members: dict[Any, Any], replace: Callable[[Any], Any], picks: Callable[[Any], bool]
) -> None:
    keys = list(members)
    new = [replace(key) if picks(key) else key for key in keys]
    # One native call that keeps the order, so that no other thread finds an attribute missing.
    members.update(zip(new, map(members.pop, keys), strict=True))
