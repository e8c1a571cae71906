"""A linked piece: many native calls that run as one, with no Python between them.

A tape holds no address. Each word is an offset from a base, and each call of the piece supplies the
bases anew. So it keeps no state: weights may move, and threads may share it.
"""

import ctypes
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pydantic import BaseModel

from graph_backend import _torch_private as private
from graph_backend._stack import with_large_stack
from graph_backend.compilers.base import Files, Function
from graph_backend.compilers.cpu import toolchain
from graph_backend.compilers.cpu.pieces import load_piece
from graph_backend.compilers.source import load_forward

TAPE, PLAN = "tape", "tape.json"
# The bases: these two, then the piece's inputs, then the buffers that it allocates, then `sizes`.
ZERO_BASE, THREADS_BASE, FIRST_TENSOR_BASE = range(3)
Size = int | str  # a number, or Python that computes one from the symbols
Sizes = tuple[Size, ...]
_ERRORS = {"IndexError": IndexError, "RuntimeError": RuntimeError}


class Plan(BaseModel):
    """What replaying a tape needs to know. Tensors are numbered: the inputs, then the buffers."""

    functions: list[tuple[str, str, str]]  # file, symbol, and the error that it raises
    replay_library: str
    checked: list[tuple[int, Sizes, Sizes]]  # an input's number, shape and strides
    buffers: list[tuple[Size, str]]  # length and dtype
    results: list[tuple[int, Sizes, Sizes, Size]]  # a tensor's number, and the view of it
    symbols: list[str] = []  # in a dynamic graph, the last arguments
    conditions: list[str] = []  # where they do not hold, the pieces are called one by one
    sizes: list[str] = []


def with_pieces(pieces: Mapping[str, Files]) -> Files:
    """Renames these pieces' files, so that a linked piece can hold them and call them itself."""
    return {f"{piece}+{name}": files[name] for piece, files in pieces.items() for name in files}


class Linked:
    """A loaded tape, called like any other piece."""

    def __init__(self, files: Files) -> None:
        self._plan = plan = Plan.model_validate_json(files[PLAN])
        self._tape = files[TAPE]
        functions = (toolchain.load_library(files[file])[name] for file, name, _ in plan.functions)
        addresses = [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
        self._functions = struct.pack(f"{len(addresses)}P", *addresses)
        self._dtypes = [getattr(torch, dtype) for _, dtype in plan.buffers]
        parts = plan.checked, [length for length, _ in plan.buffers], plan.results, plan.sizes
        holds = " and ".join(f"({each})" for each in plan.conditions) or "True"
        source = f"lambda {', '.join(plan.symbols)}: {_source(parts)} if {holds} else None"
        self._for_sizes = eval(source, {"math": math})
        self._one_by_one = with_large_stack(_unlinked(files)) if plan.symbols else None
        self._length = ctypes.c_int64(len(self._tape) // 8)
        self._replay = toolchain.load_library(files[plan.replay_library])["replay"]
        self._replay.restype = ctypes.c_char_p

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        count = len(arguments) - len(self._plan.symbols)
        resolved = self._for_sizes(*arguments[count:])
        if resolved is None:
            assert self._one_by_one
            return self._one_by_one(*arguments)
        checked, lengths, results, sizes = resolved
        for number, shape, strides in checked:
            private.assert_size_stride(arguments[number], shape, strides)
        buffers = zip(lengths, self._dtypes, strict=True)
        tensors = [*arguments[:count], *(private.empty_on_cpu((n,), (1,), t) for n, t in buffers)]
        bases = [0, torch.get_num_threads(), *map(torch.Tensor.data_ptr, tensors), *sizes]
        last = ctypes.c_int64()
        given = self._functions, struct.pack(f"{len(bases)}q", *bases), ctypes.byref(last)
        if failure := self._replay(self._tape, self._length, *given):
            raise _ERRORS[self._plan.functions[last.value][2]](failure.decode(errors="replace"))
        return [private.reinterpret(tensors[n], *view) for n, *view in results]


def _source(sizes: Any) -> str:
    if isinstance(sizes, list | tuple):
        return f"({''.join(f'{_source(each)}, ' for each in sizes)})"
    return str(sizes)


def _unlinked(files: Files) -> Function:
    pieces: dict[str, dict[str, bytes]] = {}
    for path, content in files.items():
        if "+" in path:
            piece, name = path.split("+")
            pieces.setdefault(piece, {})[name] = content
    functions = {piece: load_piece(own) for piece, own in pieces.items()}
    return load_forward(files["graph.py"], functions)
