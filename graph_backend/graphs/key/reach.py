"""Whether a trace can have come to a described value, given the attributes that it looked up.

A model may hold what cannot be checked, such as a tokenizer. That matters only if it is read.
"""

from collections.abc import Container, Iterator
from typing import Any, NamedTuple


class Unknown(NamedTuple):
    """A value that cannot be described."""

    path: str
    predicate: str

    def __str__(self) -> str:
        shown = self.path if len(self.path) <= 200 else f"{self.path[:100]}..."
        return f"{shown.removeprefix('global:')} {self.predicate}"


class Reach:
    """The ways from the roots of descriptions to each path."""

    def __init__(self) -> None:
        self.attributes: dict[str, tuple[Any, str]] = {}  # a path's dict or class, and its name
        self._parents: dict[str, str] = {}
        self._aliases: dict[str, list[str]] = {}

    @property
    def has_aliases(self) -> bool:
        return bool(self._aliases)

    def add(self, path: str, parent: str) -> None:
        self._parents[path] = parent

    def add_attribute(self, path: str, owner: Any, name: str) -> None:
        """Its lookups can be seen only in a class or a plain dict."""
        if type(owner) is dict or isinstance(owner, type):
            self.attributes[path] = owner, name

    def add_alias(self, path: str, alias: str) -> None:
        self._aliases.setdefault(path, []).append(alias)

    def update(self, other: "Reach") -> None:
        self.attributes |= other.attributes
        self._parents |= other._parents
        for path, aliases in other._aliases.items():
            self._aliases.setdefault(path, []).extend(aliases)

    def attributes_above(self, path: str) -> list[tuple[Any, str]]:
        """Those whose lookup could lead to the path."""
        return [self.attributes[at] for at in self._above(path, None) if at in self.attributes]

    def reaches(self, path: str, looked_up: Container[str]) -> bool:
        return any(at not in self._parents for at in self._above(path, looked_up))

    def _above(self, path: str, looked_up: Container[str] | None) -> Iterator[str]:
        seen, waiting = {path}, [path]
        while waiting:
            yield (at := waiting.pop())
            is_attribute = looked_up is not None and at in self.attributes
            is_shut = is_attribute and self.attributes[at][1] not in (looked_up or ())
            parent = [self._parents[at]] if at in self._parents and not is_shut else []
            new = {*parent, *self._aliases.get(at, ())} - seen
            seen |= new
            waiting += new
