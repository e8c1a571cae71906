"""Running pieces on tensors without data, to write down their native calls as a tape."""

import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_backend import _torch_private as private
from graph_backend.compilers.base import Files, Function, Piece
from graph_backend.compilers.cpu import pieces, tape
from graph_backend.kernels.cpu import CPU_KERNELS, native

_ALIGNMENT = 64
_TUNED = {kernel.symbol for kernel in CPU_KERNELS.values()}  # their libraries hold `replay` too
_ALLOCATIONS = (torch.ops.aten.new_empty.default, torch.ops.aten.empty_strided.default)


class NotNativeError(Exception):
    """A piece does work that no tape can hold."""


class NativeCall(NamedTuple):
    function: tuple[bytes, str, type[Exception]]
    words: Sequence[Any]


class _OnlyAllocations(private.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _ALLOCATIONS:
            raise NotNativeError
        return func(*args, **(kwargs or {}))


class Recorder:
    def __init__(self) -> None:
        self._calls: list[NativeCall] = []

    def load(self, files: Files) -> Function:
        def empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")

        return pieces.load_piece(files, self._bind, empty_strided_cpu=empty)

    def record(self, run: Callable[[], Any]) -> tuple[list[NativeCall], Any]:
        self._calls = []
        with _OnlyAllocations():
            results = run()
        seen = private.pytree.tree_leaves([results, [call.words for call in self._calls]])
        if any(isinstance(each, Tensor) and not each.is_meta for each in seen):
            raise NotNativeError  # a piece's own constant
        return self._calls, results

    def _bind(self, library: bytes, symbol: str, error: type[Exception]) -> native.Native:
        return lambda *words: self._calls.append(NativeCall((library, symbol, error), words))


def tape_files(
    piece: Piece, inputs: Sequence[Tensor], calls: Sequence[NativeCall], results: Sequence[Tensor]
) -> Files:
    """`calls` made `results` from `inputs`, which share no memory with each other."""
    given = set(map(private.storage_id, inputs))
    made = {key: t for t in results if (key := private.storage_id(t)) not in given}
    scratch_number = len(inputs)
    numbers = {private.storage_id(tensor): number for number, tensor in enumerate(inputs)}
    numbers |= {key: number for number, key in enumerate(made, scratch_number + 1)}
    offsets, scratch_bytes = _scratch_offsets(calls, numbers)

    def spelled(word: Any) -> tuple[int, int]:
        if word is native.THREADS:
            return tape.THREADS_BASE, 0
        if not isinstance(word, Tensor):
            return tape.ZERO_BASE, native.as_integer(word)
        key, within = private.storage_id(word), int(word.storage_offset()) * word.itemsize
        base = tape.FIRST_TENSOR_BASE + numbers.get(key, scratch_number)
        return base, offsets.get(key, 0) + within

    functions = {f: n for n, f in enumerate(dict.fromkeys(call.function for call in calls))}
    words = array.array("q")
    for call in calls:
        words.extend((functions[call.function], len(call.words)))
        words.extend(half for word in call.words for half in spelled(word))
    libraries = dict.fromkeys(library for library, _, _ in functions)
    names = {library: f"{number}.so" for number, library in enumerate(libraries)}
    plan = tape.Plan(
        functions=[(names[library], name, error.__name__) for library, name, error in functions],
        replay_library=next(names[library] for library, name, _ in functions if name in _TUNED),
        checked=[
            (number, spec.shape, spec.stride)
            for number, spec in enumerate(piece.inputs)
            if number not in piece.fixed_inputs
        ],
        buffers=[(scratch_bytes, "uint8"), *map(_buffer, made.values())],
        results=[
            (numbers[private.storage_id(t)], tuple(t.shape), t.stride(), int(t.storage_offset()))
            for t in results
        ],
    )
    files = {name: library for library, name in names.items()}
    return files | {tape.TAPE: words.tobytes(), tape.PLAN: plan.model_dump_json().encode()}


def _buffer(view: Tensor) -> tuple[int, str]:
    return view.untyped_storage().nbytes() // view.itemsize, str(view.dtype).removeprefix("torch.")


def _scratch_offsets(
    calls: Sequence[NativeCall], placed: Mapping[int, int]
) -> tuple[dict[int, int], int]:
    """Where each other storage lies in one buffer, and its size. Only the dead are overlapped."""
    uses = [
        (time, key, word.untyped_storage().nbytes())
        for time, call in enumerate(calls)
        for word in call.words
        if isinstance(word, Tensor) and (key := private.storage_id(word)) not in placed
    ]
    last_use = {key: time for time, key, _ in uses}
    offsets: dict[int, int] = {}
    live: list[tuple[int, int, int]] = []  # start, end and last use
    total = 0
    for time, key, size in uses:
        if key not in offsets:
            live, start = sorted(each for each in live if each[2] >= time), 0
            for taken, end, _ in live:
                if taken - start >= size:
                    break
                start = max(start, end)
            offsets[key], end = start, start + -(-size // _ALIGNMENT) * _ALIGNMENT
            live.append((start, end, last_use[key]))
            total = max(total, end)
    return offsets, total
