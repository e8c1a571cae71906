"""Reads a safetensors file into memory of our own, and hashes what it reads.

The safetensors library maps the file. Its tensors then change when the file is overwritten, and
reading them kills the process when the file is cut short.
"""

import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from graph_backend._errors import ModelError
from graph_backend.cache.key import digest, digest_json, hasher

_DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "C64": torch.complex64,
}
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
    dtype: torch.dtype
    shape: tuple[int, ...]
    _digests: set[str] = field(default_factory=set)

    def numel(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Tensor:
        flat = torch.empty(self.numel(), dtype=self.dtype, device="cpu")
        self.read_into(flat)
        return flat.view(self.shape)

    def __getitem__(self, index: object) -> Tensor:
        """transformers reads each of safetensors' slices in this way, when it needs the values."""
        return self.read()[index]  # type: ignore[index]

    def read_into(self, flat: Tensor | None) -> None:
        """Casts the values to the dtype of `flat`. With None, they are only hashed."""
        count, step, hashed = self.numel(), _CHUNK_BYTES // self.dtype.itemsize, hasher()
        is_cast = flat is None or flat.dtype != self.dtype
        chunk = torch.empty(min(step, count) if is_cast else 0, dtype=self.dtype, device="cpu")
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            for start in range(0, count, step):
                place = chunk[: count - start] if flat is None else flat[start : start + step]
                target = chunk[: len(place)] if is_cast else place
                content = target.view(torch.uint8).numpy().data
                if file.readinto(content) != len(content):
                    raise ChangedError(self.path)
                hashed.update(content)
                if is_cast and flat is not None:
                    place.copy_(target)
        self._digests.add(hashed.hexdigest())
        if len(self._digests) > 1:
            raise ChangedError(self.path)

    def peek(self, start: int, count: int) -> Tensor:
        """Returns a few values to search by. They are not hashed, so they must not be served."""
        size = min(count, self.numel() - start) * self.dtype.itemsize
        with open(self.path, "rb") as file:
            content = os.pread(file.fileno(), size, self.offset + start * self.dtype.itemsize)
        if len(content) != size:
            raise ChangedError(self.path)
        return torch.frombuffer(bytearray(content), dtype=self.dtype)

    def digest(self) -> str:
        """Returns the digest of what was read. A tensor that nothing has read is read now."""
        if not self._digests:
            self.read_into(None)
        if len(self._digests) > 1:
            raise ChangedError(self.path)
        return next(iter(self._digests))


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
            tensor = StoredTensor(path, 8 + length + end, dtype, tuple(entry["shape"]))
            start, end = end, end + tensor.numel() * dtype.itemsize
            if entry["data_offsets"] != [start, end] or end < start:
                raise ModelError(f"the header of {path.name} is damaged")
            self.tensors[name] = tensor
        if size != (stated := 8 + length + end):
            raise ModelError(f"{path.name} has {size} bytes, and its header says {stated}")

    def digest(self) -> str:
        return digest_json([self.header_digest, *(each.digest() for each in self.tensors.values())])
