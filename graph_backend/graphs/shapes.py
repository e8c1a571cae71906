"""The sizes that graphs leave open, and where a call has them. Needs no sympy."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

Sizes = tuple[int, ...]  # a value for each symbol
Size = int | str  # a number, or Python that computes one from the symbols
_Place = tuple[int, str, int]  # a leaf of the call, "size", "stride" or "value", and a dimension


class TensorShape(NamedTuple):
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...] | None = None  # None for a tensor that is made contiguous


@dataclass(frozen=True)
class Shapes:
    """Says which sizes of a call may vary, each under the name of a symbol.

    `leaves` has an item for each leaf of the call: a str for an int that varies, and None for a
    constant. Each symbol stands alone in at least one place.
    """

    symbols: tuple[str, ...]
    leaves: Sequence[TensorShape | str | None]

    def sizes_of(self, leaves: Sequence[Any]) -> Sizes:
        return tuple([_read(leaves, place) for place in self._first_places])

    def fit(self, leaves: Sequence[Any]) -> bool:
        """Tells whether each symbol has one value throughout. Types and ranks must be right."""
        values = dict(zip(self.symbols, self.sizes_of(leaves), strict=True))
        return all(_read(leaves, place) == evaluate(size, values) for size, place in self._places())

    @property
    def axes(self) -> list[list[int]]:
        """Lists the open dimensions of each tensor whose layout is ours to choose."""
        tensors = (leaf for leaf in self.leaves if isinstance(leaf, TensorShape))
        return [
            [at for at, size in enumerate(sizes) if isinstance(size, str) and strides is None]
            for sizes, strides in tensors
        ]

    @property
    def has_each_symbol(self) -> bool:
        return {size for size, _ in self._places()}.issuperset(self.symbols)

    def is_length(self, symbol: str) -> bool:
        """Tells a size or a stride from a mere int argument, which may be negative."""
        return any(size == symbol and place[1] != "value" for size, place in self._places())

    @functools.cached_property
    def _first_places(self) -> list[_Place]:
        places = dict(reversed(list(self._places())))
        return [places[symbol] for symbol in self.symbols]

    def _places(self) -> Iterator[tuple[Size, _Place]]:
        for index, leaf in enumerate(self.leaves):
            if isinstance(leaf, str):
                yield leaf, (index, "value", 0)
            elif leaf is not None:
                for kind, sizes in (("size", leaf.sizes), ("stride", leaf.strides or ())):
                    yield from ((size, (index, kind, at)) for at, size in enumerate(sizes))


def evaluate(size: Size, values: Mapping[str, Any]) -> Any:
    if isinstance(size, int):
        return size
    return values[size] if size in values else eval(size, {}, values)


def predicate(symbols: Sequence[str], conditions: Sequence[str]) -> Callable[..., bool]:
    """Makes a function of the symbols that tells whether all conditions hold, tried in order."""
    body = " and ".join(f"({condition})" for condition in conditions) or "True"
    function: Callable[..., bool] = eval(f"lambda {', '.join(symbols)}: {body}", {"math": math})
    return function


def _read(leaves: Sequence[Any], place: _Place) -> int:
    index, kind, dimension = place
    size: int = leaves[index] if kind == "value" else getattr(leaves[index], kind)(dimension)
    return size
