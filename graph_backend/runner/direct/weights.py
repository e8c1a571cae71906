"""From a checkpoint's tensors to the model's: what loading did to them, and doing it again.

It is found from the values, bit for bit, so it needs no knowledge of any family's conversions.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import safetensors
import torch
from torch import Tensor

from graph_backend.cache.document import Record
from graph_backend.devices import npu
from graph_backend.runner.direct.files import CheckpointFiles
from graph_backend.runner.direct.host_memory import HostMemory

Part = tuple[str, bool]  # a tensor of the checkpoint, and whether it is transposed
HeadRows = tuple[int, int, int]  # a number of heads, and the start and end of each one's rows
_CACHE_LINE = 64


class Weight(Record):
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
        """In whole cache lines."""
        size = math.prod(self.shape) * int(getattr(torch, self.dtype).itemsize)
        return size + -size % _CACHE_LINE


@contextlib.contextmanager
def opened(files: CheckpointFiles) -> Iterator[dict[str, Tensor]]:
    """The checkpoint's tensors, mapped and not yet read."""
    tensors: dict[str, Tensor] = {}
    with contextlib.ExitStack() as stack:
        for name in files.weights:
            file: Any = stack.enter_context(safetensors.safe_open(files.folder / name, "pt"))
            tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        yield tensors


class PartFinder:
    def __init__(self, stored: Mapping[str, Tensor]) -> None:
        self._stored = stored
        self._by_first_value: dict[torch.dtype, dict[float, list[str]]] = {}

    def origin_of(self, tensor: Tensor) -> dict[str, Any] | None:
        """Those fields of its `Weight`. None if it is not made of the checkpoint's tensors."""
        values = tensor.cpu()
        for is_transposed in (False, True)[: 1 + (values.ndim == 3)]:
            made = values.mT if is_transposed else values
            if parts := self._parts_of(made):
                return {"parts": parts, "is_transposed": is_transposed}
            for name, rows in self._runs_of_heads(made):
                if _starts_with(made.flatten(), _head_rows(self._stored[name], rows)):
                    origin = {"parts": [(name, False)], "head_rows": rows}
                    return origin | {"is_transposed": is_transposed}
        return None

    def _runs_of_heads(self, stack: Tensor) -> Iterator[tuple[str, HeadRows]]:
        """Those that start as it does, at either end of each head."""
        for name, tensor in self._stored.items() if stack.ndim == 3 else ():
            heads, rows, depth = stack.shape
            if tensor.shape[1:] == (depth,) and len(tensor) % heads == 0:
                spare = len(tensor) // heads - rows
                for start in (0, spare) if spare > 0 else ():
                    if _starts_with(stack[0, 0], tensor[start]):
                        yield name, (heads, start, start + rows)

    def _parts_of(self, tensor: Tensor) -> list[Part]:
        rest, parts = tensor.flatten(), []
        while len(rest):
            fitting = (
                p for p in self._candidates(rest) if _starts_with(rest, _source(self._stored, p))
            )
            part = next(fitting, None)
            if part is None:
                return []
            parts.append(part)
            rest = rest[self._stored[part[0]].numel() :]
        return parts

    def _candidates(self, values: Tensor) -> Iterator[Part]:
        if values.dtype not in self._by_first_value:
            index = self._by_first_value[values.dtype] = defaultdict(list)
            # The largest first, or a tensor of ones would be made of smaller ones.
            for name, tensor in sorted(self._stored.items(), key=lambda each: -each[1].numel()):
                if tensor.numel():
                    index[tensor.flatten()[0].to(values.dtype).item()].append(name)
        names = self._by_first_value[values.dtype].get(values[0].item(), ())
        yield from ((name, False) for name in names)
        yield from ((name, True) for name in names if self._stored[name].ndim > 1)


def _starts_with(values: Tensor, source: Tensor) -> bool:
    if source.numel() > len(values):
        return False
    first_row = source[(0,) * (source.ndim - 1)]  # tells most others apart, at no cost
    return all(
        torch.equal(_bits(each.to(values.dtype)), _bits(values[: each.numel()]))
        for each in (first_row, source)
    )


def host_bytes(weights: Sequence[Weight], stored: Mapping[str, Tensor]) -> int:
    """On a CPU, a weight that needs no conversion takes none: it stays mapped from its file."""
    return sum(each.bytes for each in weights if _stays_as_filled(each, stored))


def load(
    weights: Sequence[Weight],
    stored: Mapping[str, Tensor],
    buffers: Mapping[str, Tensor],
    device: torch.device,
    memory: HostMemory,
) -> dict[str, Tensor]:
    """By path."""
    size = host_bytes(weights, stored) if device.type == "cpu" else 0
    pages, taken = memory.take(size) if size else None, 0
    tensors: dict[str, Tensor] = {}
    for weight in weights:
        shape = list(weight.shape)
        if not weight.parts:
            tensor = buffers[weight.paths[0]].clone()
        elif _is_as_stored(weight, stored):
            tensor = stored[weight.parts[0][0]]
        else:
            dtype, count = getattr(torch, weight.dtype), math.prod(shape)
            if pages and _stays_as_filled(weight, stored):
                tensor = torch.frombuffer(pages, dtype=dtype, count=count, offset=taken)
                taken += weight.bytes
            else:
                tensor = torch.empty(count, dtype=dtype, device="cpu")
            sources = [_source(stored, part) for part in weight.parts]
            _fill(tensor, [_head_rows(source, weight.head_rows) for source in sources])
        if weight.is_transposed:  # on the device, which is quicker at it
            tensor = tensor.view(*shape[:-2], shape[-1], shape[-2]).to(device).mT.contiguous()
        tensor = tensor.view(shape).to(device)
        if weight.is_nz:
            tensor = npu.as_nz(tensor)
        if weight.is_parameter:  # a device's compiler takes these to keep their address
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        tensors |= dict.fromkeys(weight.paths, tensor)
    return tensors


def _fill(flat: Tensor, sources: Sequence[Tensor]) -> None:
    for place, source in zip(flat.split([each.numel() for each in sources]), sources, strict=True):
        place.view(source.shape).copy_(source)


def _stays_as_filled(weight: Weight, stored: Mapping[str, Tensor]) -> bool:
    return bool(weight.parts) and not (weight.is_transposed or _is_as_stored(weight, stored))


def _is_as_stored(weight: Weight, stored: Mapping[str, Tensor]) -> bool:
    (name, is_transposed), *others = weight.parts
    is_whole = not (others or is_transposed or weight.head_rows)
    return is_whole and stored[name].dtype == getattr(torch, weight.dtype)


def _source(stored: Mapping[str, Tensor], part: Part) -> Tensor:
    name, is_transposed = part
    return stored[name].mT if is_transposed else stored[name]


def _head_rows(matrix: Tensor, rows: HeadRows | None) -> Tensor:
    if rows is None:
        return matrix
    heads, start, end = rows
    return matrix.view(heads, -1, matrix.shape[1])[:, start:end]


def _bits(tensor: Tensor) -> Tensor:
    width = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.int64)
    return tensor.contiguous().flatten().view(width)
