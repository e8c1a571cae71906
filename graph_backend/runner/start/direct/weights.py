"""Makes the model's weights from a checkpoint's tensors, as a full start has recorded it."""

import math
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from graph_backend.devices import npu
from graph_backend.runner.start.direct.layout import HeadRows, Weight, host_bytes, on_host
from graph_backend.runner.start.direct.read_ahead import ReadAhead
from graph_backend.runner.start.safetensors_file import StoredTensor
from graph_backend.settings import from_variable

Stored = Mapping[str, StoredTensor]
_MAX_READERS = 8  # each may start a team of OpenMP threads for its casts
_WAITING_SHARE = 1 / 16  # of all weights may wait on the host for their turn to go to a device


def load(
    weights: Sequence[Weight], stored: Stored, device: torch.device, ahead: ReadAhead
) -> dict[str, Tensor]:
    """Returns the weights that are made from the checkpoint, by path. None maps a file."""
    size = host_bytes(weights, device.type)
    offsets = {id(weight): offset for weight, offset in on_host(weights, device.type)}
    pages, read = ahead.take(size) if size else (None, {})
    room = _WAITING_SHARE * sum(each.bytes for each in weights)
    waiting: deque[tuple[Weight, Future[Tensor]]] = deque()
    tensors: dict[str, Tensor] = {}
    readers = min(from_variable("max_jobs"), _MAX_READERS)
    pool = ThreadPoolExecutor(readers, initializer=_set_up_thread, initargs=(threading.Lock(),))
    try:
        for weight in (each for each in weights if each.parts):
            dtype, count = getattr(torch, weight.dtype), math.prod(weight.shape)
            if pages and (offset := offsets.get(id(weight))) is not None:
                flat = torch.frombuffer(pages, dtype=dtype, count=count, offset=offset)
                is_there = read.get(offset) == weight.parts
                if is_there and weight.is_copy_of([stored[name] for name, _ in weight.parts]):
                    tensors |= placed(weight, flat, device)
                    continue
            else:
                flat = torch.empty(count, dtype=dtype, device="cpu")
                room -= weight.bytes
            waiting.append((weight, pool.submit(_fill, flat, weight, stored)))
            while room < 0:
                first, filled = waiting.popleft()
                tensors |= placed(first, filled.result(), device)
                room += 0 if first.stays_as_filled(device.type) else first.bytes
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


def head_rows(matrix: Tensor, rows: HeadRows) -> Tensor:
    heads, start, end = rows
    return matrix.view(heads, -1, matrix.shape[1])[:, start:end]
