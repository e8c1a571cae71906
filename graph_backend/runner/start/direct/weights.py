"""Makes the model's weights from a checkpoint's tensors, as a full start has recorded it."""

import math
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from graph_backend.cache.document import Frozen
from graph_backend.devices import npu
from graph_backend.runner.start.direct.host_memory import HostMemory
from graph_backend.runner.start.safetensors_file import StoredTensor
from graph_backend.settings import from_variable

Stored = Mapping[str, StoredTensor]
Part = tuple[str, bool]  # a tensor of the checkpoint, and whether it is transposed
HeadRows = tuple[int, int, int]  # a number of heads, and the start and end of each one's rows
_CACHE_LINE = 64
_MAX_READERS = 8  # each may start a team of OpenMP threads for its casts
_READ_AHEAD = 1 / 16  # of all weights may wait on the host for their turn to go to a device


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
        size = math.prod(self.shape) * int(getattr(torch, self.dtype).itemsize)
        return size + -size % _CACHE_LINE


def host_bytes(weights: Sequence[Weight], device: torch.device) -> int:
    return sum(each.bytes for each in weights if _stays_as_filled(each, device))


def load(
    weights: Sequence[Weight], stored: Stored, device: torch.device, memory: HostMemory
) -> dict[str, Tensor]:
    """Returns the weights that are made from the checkpoint, by path. None maps a file."""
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
    """Returns the weight as the graphs take it, under each of its paths."""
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
        source = head_rows(stored[weight.parts[0][0]].read(), weight.head_rows)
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


def head_rows(matrix: Tensor, rows: HeadRows) -> Tensor:
    heads, start, end = rows
    return matrix.view(heads, -1, matrix.shape[1])[:, start:end]
