"""A linked piece: many native calls that run as one, with no Python between them.

A tape holds no address. Each word is an offset from a base, and each call of the piece supplies the
bases anew. So it keeps no state: weights may move, and threads may share it.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any

import torch
from pydantic import BaseModel

from graph_backend import _torch_private as private
from graph_backend.compilers.base import Files
from graph_backend.compilers.cpu import toolchain

TAPE, PLAN = "tape", "tape.json"
# The bases: these two, then the piece's inputs, then the buffers that it allocates.
ZERO_BASE, THREADS_BASE, FIRST_TENSOR_BASE = range(3)
Sizes = tuple[int, ...]
_ERRORS = {"IndexError": IndexError, "RuntimeError": RuntimeError}


class Plan(BaseModel):
    """What goes with a tape. A tensor's number counts the inputs, and then the buffers."""

    functions: list[tuple[str, str, str]]  # file, symbol, and the error that it raises
    replay_library: str
    checked: list[tuple[int, Sizes, Sizes]]  # an input's number, shape and strides
    buffers: list[tuple[int, str]]  # length and dtype; the first holds all that is not returned
    results: list[tuple[int, Sizes, Sizes, int]]  # a tensor's number, and the view of it


class Linked:
    def __init__(self, files: Files) -> None:
        self._plan = plan = Plan.model_validate_json(files[PLAN])
        self._tape = files[TAPE]
        functions = (toolchain.load_library(files[file])[name] for file, name, _ in plan.functions)
        addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
        self._functions = struct.pack(f"{len(addresses)}P", *addresses)
        self._buffers = [((length,), (1,), getattr(torch, dtype)) for length, dtype in plan.buffers]
        self._length = ctypes.c_int64(len(self._tape) // 8)
        self._replay = toolchain.load_library(files[plan.replay_library])["replay"]
        self._replay.restype = ctypes.c_char_p

    def __call__(self, *inputs: torch.Tensor) -> Sequence[Any]:
        for number, shape, strides in self._plan.checked:
            private.assert_size_stride(inputs[number], shape, strides)
        tensors = [*inputs, *(private.empty_on_cpu(*buffer) for buffer in self._buffers)]
        bases = [0, torch.get_num_threads(), *map(torch.Tensor.data_ptr, tensors)]
        last = ctypes.c_int64()
        given = self._functions, struct.pack(f"{len(bases)}q", *bases), ctypes.byref(last)
        if failure := self._replay(self._tape, self._length, *given):
            raise _ERRORS[self._plan.functions[last.value][2]](failure.decode(errors="replace"))
        return [private.reinterpret(tensors[n], *view) for n, *view in self._plan.results]
