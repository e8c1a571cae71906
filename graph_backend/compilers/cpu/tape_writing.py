"""From recorded calls to the files of a tape: where each tensor lies, and each call's words."""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_backend import _torch_private as private
from graph_backend.compilers.base import Files, Piece
from graph_backend.compilers.cpu import tape
from graph_backend.compilers.cpu.recording import NotNativeError, Recording
from graph_backend.kernels.cpu import CPU_KERNELS, native

_ALIGNMENT = 64
_TUNED = {kernel.symbol for kernel in CPU_KERNELS.values()}  # their libraries hold `replay` too


def tape_files(piece: Piece, recording: Recording) -> Files:
    """Lays out a recording's tensors, and returns the tape, its plan and its libraries."""
    calls, results, size = recording.calls, recording.results, recording.size
    inputs = recording.inputs[: len(piece.inputs)]
    given = set(map(private.storage_id, inputs))
    made = {key: t for t in results if (key := private.storage_id(t)) not in given}
    scratch_number = len(inputs)
    numbers = {private.storage_id(tensor): number for number, tensor in enumerate(inputs)}
    numbers |= {key: number for number, key in enumerate(made, scratch_number + 1)}
    uses = [
        _Use(time, key, size(word.untyped_storage().nbytes()))
        for time, call in enumerate(calls)
        for word in call.words
        if isinstance(word, Tensor) and (key := private.storage_id(word)) not in numbers
    ]
    offsets, scratch_bytes = _scratch_offsets([use for use in uses if isinstance(use.bytes, int)])
    buffers: list[tuple[tape.Size, str]] = [(scratch_bytes, "uint8")]
    for view in made.values():
        length = size(view.untyped_storage().nbytes() // view.itemsize)
        buffers.append((length, str(view.dtype).removeprefix("torch.")))
    slots, slot_bytes = _scratch_slots([use for use in uses if isinstance(use.bytes, str)])
    numbers |= {key: len(inputs) + len(buffers) + slot for key, slot in slots.items()}
    buffers += [(length, "uint8") for length in slot_bytes]
    first_size_base = tape.FIRST_TENSOR_BASE + len(inputs) + len(buffers)
    sizes: dict[str, int] = {}

    def spelled(word: Any) -> tuple[int, int]:
        if word is native.THREADS:
            return tape.THREADS_BASE, 0
        if not isinstance(word, Tensor):
            word = size(word) if isinstance(word, torch.SymInt) else word
            if isinstance(word, str):
                return first_size_base + sizes.setdefault(word, len(sizes)), 0
            return tape.ZERO_BASE, native.as_integer(word)
        key, within = private.storage_id(word), size(word.storage_offset() * word.itemsize)
        if isinstance(within, str):
            raise NotNativeError
        base = tape.FIRST_TENSOR_BASE + numbers.get(key, scratch_number)
        return base, offsets.get(key, 0) + within

    def layout(tensor: Tensor) -> tuple[tape.Sizes, tape.Sizes]:
        return tuple(map(size, tensor.shape)), tuple(map(size, tensor.stride()))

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
        checked=[(n, *layout(t)) for n, t in enumerate(inputs) if n not in piece.fixed_inputs],
        buffers=buffers,
        results=[
            (numbers[private.storage_id(t)], *layout(t), size(t.storage_offset())) for t in results
        ],
        symbols=[symbol.name for symbol in piece.sizes],
        conditions=recording.symbols.conditions() if recording.symbols else [],
        sizes=list(sizes),
    )
    files = {name: library for library, name in names.items()}
    return files | {tape.TAPE: words.tobytes(), tape.PLAN: plan.model_dump_json().encode()}


class _Use(NamedTuple):
    time: int
    storage: int
    bytes: Any


def _scratch_slots(uses: Sequence[_Use]) -> tuple[dict[int, int], list[tape.Size]]:
    """Gives each storage of symbolic size a buffer, and returns that choice and their sizes.

    Such sizes cannot be ordered, so a buffer is reused only for a storage of the same size.
    """
    last_use = {key: time for time, key, _ in uses}
    slots: dict[int, int] = {}
    lengths: list[tape.Size] = []
    busy_until: dict[int, int] = {}
    for time, key, size in uses:
        if key not in slots:
            free = (
                n for n, length in enumerate(lengths) if length == size and busy_until[n] < time
            )
            slots[key] = next(free, len(lengths))
            if slots[key] == len(lengths):
                lengths.append(size)
            busy_until[slots[key]] = last_use[key]
    return slots, lengths


def _scratch_offsets(uses: Sequence[_Use]) -> tuple[dict[int, int], int]:
    """Places storages of known size in one buffer, and returns their offsets and its size.

    A storage overlaps only those that no later call uses.
    """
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
