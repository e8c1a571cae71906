"""How each weight is made from a checkpoint's tensors, and where it lies. Imports no torch."""

import math
from collections.abc import Iterator, Sequence

from graph_backend.cache.document import Document, Frozen
from graph_backend.runner.start.safetensors_file import ITEM_BYTES, StoredTensor

RECIPE = "start.json"
Part = tuple[str, bool]  # a tensor of the checkpoint, and whether it is transposed
HeadRows = tuple[int, int, int]  # a number of heads, and the start and end of each one's rows
_CACHE_LINE = 64


class Weight(Frozen):
    """Its values are those of its parts, one after another, in its dtype."""

    paths: list[str]
    shape: list[int]
    dtype: str
    is_parameter: bool
    parts: list[Part]  # none for a buffer that the record holds
    head_rows: HeadRows | None = None  # what it takes of its only part, if not all
    is_transposed: bool = False  # the parts make its transpose
    is_nz: bool = False

    @property
    def bytes(self) -> int:
        """Its size, rounded up to whole cache lines."""
        size = math.prod(self.shape) * ITEM_BYTES[self.dtype]
        return size + -size % _CACHE_LINE

    def stays_as_filled(self, device: str) -> bool:
        return device == "cpu" and bool(self.parts) and not self.is_transposed

    def is_copy_of(self, tensors: Sequence[StoredTensor]) -> bool:
        """Whether it has just the bytes of these, which are its parts."""
        is_moved = self.head_rows or any(is_transposed for _, is_transposed in self.parts)
        is_whole = sum(each.numel() for each in tensors) == math.prod(self.shape)
        return is_whole and not is_moved and {each.dtype_name for each in tensors} == {self.dtype}


class Layout(Document):
    """The part of a record's recipe that is of use before torch has been imported."""

    weights: list[Weight]


def on_host(weights: Sequence[Weight], device: str) -> Iterator[tuple[Weight, int]]:
    """Yields those that share one mapping, each with its offset there."""
    offset = 0
    for weight in (each for each in weights if each.stays_as_filled(device)):
        yield weight, offset
        offset += weight.bytes


def host_bytes(weights: Sequence[Weight], device: str) -> int:
    return sum(weight.bytes for weight, _ in on_host(weights, device))
