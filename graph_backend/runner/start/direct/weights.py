"""From a checkpoint's tensors to the model's: what loading did to them, and doing it again.

It is found from the values, bit for bit, so it needs no knowledge of any family's conversions.
"""

import math
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from graph_backend.cache.document import Record
from graph_backend.devices import npu
from graph_backend.runner.start.direct.host_memory import HostMemory
from graph_backend.runner.start.safetensors_file import StoredTensor
from graph_backend.settings import from_variable

Stored = Mapping[str, StoredTensor]
Part = tuple[str, bool]  # a tensor of the checkpoint, and whether it is transposed
HeadRows = tuple[int, int, int]  # a number of heads, and the start and end of each one's rows
_CACHE_LINE = 64
_PEEKED = 8  # values, which tell most tensors apart with no need to read them
_MAX_READERS = 8  # each may start a team of OpenMP threads for its casts
_READ_AHEAD = 1 / 16  # of all weights may wait on the host for their turn to go to a device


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


class PartFinder:
    def __init__(self, stored: Stored) -> None:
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
                if _starts_with(made.flatten(), _head_rows(self._stored[name].read(), rows)):
                    origin = {"parts": [(name, False)], "head_rows": rows}
                    return origin | {"is_transposed": is_transposed}
        return None

    def _runs_of_heads(self, stack: Tensor) -> Iterator[tuple[str, HeadRows]]:
        """Those that start as it does, at either end of each head."""
        for name, tensor in self._stored.items() if stack.ndim == 3 else ():
            heads, rows, depth = stack.shape
            if tensor.shape[1:] == (depth,) and tensor.shape[0] % heads == 0:
                spare = tensor.shape[0] // heads - rows
                for start in (0, spare) if spare > 0 else ():
                    if _starts_with(stack[0, 0], tensor.peek(start * depth, depth)):
                        yield name, (heads, start, start + rows)

    def _parts_of(self, tensor: Tensor) -> list[Part]:
        rest, parts = tensor.flatten(), []
        while len(rest):
            part = next((each for each in self._candidates(rest) if self._fits(rest, each)), None)
            if part is None:
                return []
            parts.append(part)
            rest = rest[self._stored[part[0]].numel() :]
        return parts

    def _fits(self, values: Tensor, part: Part) -> bool:
        tensor = self._stored[part[0]]
        if tensor.numel() > len(values):
            return False
        if part[1]:
            *_, rows, columns = tensor.shape
            first = torch.cat([tensor.peek(row * columns, 1) for row in range(min(rows, _PEEKED))])
        else:
            first = tensor.peek(0, _PEEKED)
        return _starts_with(values, first) and _starts_with(values, _source(self._stored, part))

    def _candidates(self, values: Tensor) -> Iterator[Part]:
        if values.dtype not in self._by_first_value:
            index = self._by_first_value[values.dtype] = defaultdict(list)
            # The largest first, or a tensor of ones would be made of smaller ones.
            for name, tensor in sorted(self._stored.items(), key=lambda each: -each[1].numel()):
                if tensor.numel():
                    index[tensor.peek(0, 1).to(values.dtype).item()].append(name)
        names = self._by_first_value[values.dtype].get(values[0].item(), ())
        yield from ((name, False) for name in names)
        yield from ((name, True) for name in names if len(self._stored[name].shape) > 1)


def _starts_with(values: Tensor, source: Tensor) -> bool:
    count = source.numel()
    return count <= len(values) and torch.equal(
        _bits(source.to(values.dtype)), _bits(values[:count])
    )


def host_bytes(weights: Sequence[Weight], device: torch.device) -> int:
    return sum(each.bytes for each in weights if _stays_as_filled(each, device))


def load(
    weights: Sequence[Weight], stored: Stored, device: torch.device, memory: HostMemory
) -> dict[str, Tensor]:
    """The weights that are made from the checkpoint, by path. None of them depends on a file."""
    size = host_bytes(weights, device)
    pages, taken = memory.take(size) if size else None, 0
    room = _READ_AHEAD * sum(each.bytes for each in weights)
    waiting: deque[tuple[Weight, Future[Tensor]]] = deque()
    tensors: dict[str, Tensor] = {}
    readers = min(from_variable("max_jobs"), _MAX_READERS)
    pool = ThreadPoolExecutor(readers, initializer=_set_up_thread, initargs=(threading.Lock(),))
    try:
        for weight in (each for each in weights if each.parts):
            dtype, count = getattr(torch, weight.dtype), math.prod(weight.shape)
            if pages and _stays_as_filled(weight, device):
                flat = torch.frombuffer(pages, dtype=dtype, count=count, offset=taken)
                taken += weight.bytes
            else:
                flat = torch.empty(count, dtype=dtype, device="cpu")
                room -= weight.bytes
            waiting.append((weight, pool.submit(_fill, flat, weight, stored)))
            while room < 0:
                first, filled = waiting.popleft()
                tensors |= placed(first, filled.result(), device)
                room += 0 if _stays_as_filled(first, device) else first.bytes
        for weight, filled in waiting:
            tensors |= placed(weight, filled.result(), device)
    finally:
        pool.shutdown(cancel_futures=True)
    return tensors


def placed(weight: Weight, values: Tensor, device: torch.device) -> dict[str, Tensor]:
    """The weight as the graphs take it, under each of its paths."""
    shape = weight.shape
    if weight.is_transposed:  # on the device, which is quicker at it
        values = values.view(*shape[:-2], shape[-1], shape[-2]).to(device).mT.contiguous()
    tensor = values.view(shape).to(device)
    if weight.is_nz:
        tensor = npu.as_nz(tensor)
    if weight.is_parameter:  # a device's compiler takes these to keep their address
        tensor = torch.nn.Parameter(tensor, requires_grad=False)
    return dict.fromkeys(weight.paths, tensor)


def _set_up_thread(turn: threading.Lock) -> None:
    """After a fork, torch renews its thread pool on first use, which two threads must not race."""
    with turn:
        torch.get_num_threads()


def _fill(flat: Tensor, weight: Weight, stored: Stored) -> Tensor:
    if weight.head_rows:
        source = _head_rows(_source(stored, weight.parts[0]), weight.head_rows)
        return flat.view(source.shape).copy_(source)
    places = flat.split([stored[name].numel() for name, _ in weight.parts])
    for place, (name, is_transposed) in zip(places, weight.parts, strict=True):
        if is_transposed:
            source = stored[name].read().mT
            place.view(source.shape).copy_(source)
        else:
            stored[name].read_into(place)
    return flat


def _stays_as_filled(weight: Weight, device: torch.device) -> bool:
    return device.type == "cpu" and bool(weight.parts) and not weight.is_transposed


def _source(stored: Stored, part: Part) -> Tensor:
    name, is_transposed = part
    return stored[name].read().mT if is_transposed else stored[name].read()


def _head_rows(matrix: Tensor, rows: HeadRows) -> Tensor:
    heads, start, end = rows
    return matrix.view(heads, -1, matrix.shape[1])[:, start:end]


def _bits(tensor: Tensor) -> Tensor:
    width = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(tensor.itemsize, torch.int64)
    return tensor.contiguous().flatten().view(width)
