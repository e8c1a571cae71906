"""Seeing which attributes a trace looks up, even under names that it computes.

A dict compares the name that it is asked for with its own key. So for the length of a trace, a key
is replaced by an equal one whose comparison runs Python, which the trace function then sees.
"""

import gc
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any


class _Name(str):
    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other)

    def __getattribute__(self, attribute: str) -> Any:
        """Code that goes through `vars()` may ask a name for `endswith` and the like."""
        return getattr(str.__str__(self), attribute)


_CODE = (_Name.__eq__.__code__, _Name.__getattribute__.__code__)


class Lookups:
    def __init__(self) -> None:
        self._marked: dict[int, dict[Any, Any]] = {}

    def mark(self, attributes: Iterable[tuple[Any, str]]) -> None:
        """Takes pairs of a class or an object's dict, and a name in it."""
        names: dict[int, set[str]] = {}
        for owner, name in attributes:
            container = dict_of(owner) if isinstance(owner, type) else owner
            if type(container) is dict and name in container:
                self._marked[id(container)] = container
                names.setdefault(id(container), set()).add(name)
                if container is not owner:  # Python then forgets where it has found the name
                    type.__setattr__(owner, name, container[name])
        for identity, wanted in names.items():
            _replace_keys(self._marked[identity], _Name, wanted.__contains__)

    def unmark(self) -> None:
        while self._marked:
            _, container = self._marked.popitem()
            _replace_keys(container, _plain, lambda key: True)

    @staticmethod
    def name_in(frame: FrameType) -> str | None:
        """The attribute whose lookup this frame belongs to, if any."""
        code = frame.f_code
        if code in _CODE:
            return str.__str__(frame.f_locals["self"])
        # An attribute that an object lacks has no key to mark.
        if code.co_name in ("__getattr__", "__getattribute__") and code.co_argcount == 2:
            name = frame.f_locals.get(code.co_varnames[1])
            return str.__str__(name) if issubclass(type(name), str) else None
        return None


def dict_of(kind: type) -> dict[str, Any]:
    """A class shows it only through a proxy."""
    [members] = gc.get_referents(vars(kind))
    return members  # type: ignore[no-any-return]


def all_plain(keys: list[Any]) -> list[Any]:
    return list(map(_plain, keys)) if _Name in set(map(type, keys)) else keys


def _plain(key: Any) -> Any:
    return sys.intern(str.__str__(key)) if type(key) is _Name else key


def _replace_keys(
    container: dict[Any, Any], replace: Callable[[Any], Any], picks: Callable[[Any], bool]
) -> None:
    keys = list(container)
    new = [replace(key) if picks(key) else key for key in keys]
    # One native call that keeps the order, so that no other thread finds an attribute missing.
    container.update(zip(new, map(container.pop, keys), strict=True))
