"""Reads a safetensors file into memory of our own, and hashes what it reads.

The safetensors library maps the file. Its tensors then change when the file is overwritten, and
reading them kills the process when the file is cut short. Only tensors need torch, so bytes can be
read during its import.
"""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from graph_backend._errors import ModelError
from graph_backend.cache.key import digest, digest_json, hasher

if TYPE_CHECKING:
    import torch

# By the format's name: torch's name, and the size of a value.
_DTYPES = {
    "BOOL": ("bool", 1),
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "C64": ("complex64", 8),
}
ITEM_BYTES = dict(_DTYPES.values()) | {"complex128": 16}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_CHUNK_BYTES = 2**20  # so that it is still in the CPU's cache when it is hashed and cast


class ChangedError(ModelError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} changed during the start; start again once it has been written")


@dataclass
class StoredTensor:
    """A tensor that is still in its file. If it is read twice, it must be the same both times."""

    path: Path
    offset: int
    dtype_name: str
    shape: tuple[int, ...]
    _digests: set[str] = field(default_factory=set)

    @property
    def dtype(self) -> Any:
        import torch

        return getattr(torch, self.dtype_name)

    @property
    def nbytes(self) -> int:
        return self.numel() * ITEM_BYTES[self.dtype_name]

    def numel(self) -> int:
        return math.prod(self.shape)

    def read(self) -> "torch.Tensor":
        flat = self._empty(self.numel())
        self.read_into(flat)
        return flat.view(self.shape)

    def __getitem__(self, index: object) -> "torch.Tensor":
        """transformers reads each of safetensors' slices in this way, when it needs the values."""
        return self.read()[index]  # type: ignore[index]

    def read_into(self, flat: "torch.Tensor | None") -> None:
        """Casts the values to the dtype of `flat`. With None, they are only hashed."""
        count, step, hashed = self.numel(), _CHUNK_BYTES // self.dtype.itemsize, hasher()
        is_cast = flat is None or flat.dtype != self.dtype
        chunk = self._empty(min(step, count) if is_cast else 0)
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            for start in range(0, count, step):
                place = chunk[: count - start] if flat is None else flat[start : start + step]
                target = chunk[: len(place)] if is_cast else place
                content = _bytes_of(target)
                if file.readinto(content) != len(content):
                    raise ChangedError(self.path)
                hashed.update(content)
                if is_cast and flat is not None:
                    place.copy_(target)
        self._note(hashed.hexdigest())

    def read_bytes(self, place: memoryview) -> None:
        """Reads in one call, since after each a busy thread may keep Python's lock for long."""
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            if file.readinto(place) != self.nbytes:
                raise ChangedError(self.path)
        (hashed := hasher()).update(place)  # unlike `digest`, it lets go of that lock
        self._note(hashed.hexdigest())

    def peek(self, start: int, count: int) -> "torch.Tensor":
        """Returns a few values to search by. They are not hashed, so they must not be served."""
        values = self._empty(min(count, self.numel() - start))
        with open(self.path, "rb") as file:
            at = self.offset + start * values.itemsize
            if os.preadv(file.fileno(), [_bytes_of(values)], at) != values.nbytes:
                raise ChangedError(self.path)
        return values

    def digest(self) -> str:
        """Returns the digest of what was read. A tensor that nothing has read is read now."""
        if not self._digests:
            self.read_into(None)
        if len(self._digests) > 1:
            raise ChangedError(self.path)
        return next(iter(self._digests))

    def _note(self, of_bytes: str) -> None:
        self._digests.add(of_bytes)
        if len(self._digests) > 1:
            raise ChangedError(self.path)

    def _empty(self, count: int) -> "torch.Tensor":
        import torch

        return torch.empty(count, dtype=self.dtype, device="cpu")


def _bytes_of(tensor: "torch.Tensor") -> memoryview:
    import torch

    return tensor.view(torch.uint8).numpy().data


class SafetensorsFile:
    """Creating one reads only the header, which has each tensor's name, dtype and shape."""

    def __init__(self, path: Path) -> None:
        with open(path, "rb") as file:
            size, length = os.fstat(file.fileno()).st_size, int.from_bytes(file.read(8), "little")
            if length > min(size - 8, _MAX_HEADER_BYTES):
                raise ModelError(f"{path.name} is cut short, or is no safetensors file")
            header = file.read(length)
        self.header_digest = digest(header)
        self.tensors: dict[str, StoredTensor] = {}
        entries, end = json.loads(header), 0
        entries.pop("__metadata__", None)
        for name, entry in sorted(entries.items(), key=lambda each: each[1]["data_offsets"]):
            if (dtype := _DTYPES.get(entry["dtype"])) is None:
                raise ModelError(f"{path.name} has a tensor of the unknown type {entry['dtype']!r}")
            tensor = StoredTensor(path, 8 + length + end, dtype[0], tuple(entry["shape"]))
            start, end = end, end + tensor.nbytes
            if entry["data_offsets"] != [start, end] or end < start:
                raise ModelError(f"the header of {path.name} is damaged")
            self.tensors[name] = tensor
        if size != (stated := 8 + length + end):
            raise ModelError(f"{path.name} has {size} bytes, and its header says {stated}")

    def digest(self) -> str:
        return digest_json([self.header_digest, *(each.digest() for each in self.tensors.values())])
