"""How Python calls any native function of ours: with one array of 64-bit words."""

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import torch

THREADS = object()  # a word that stands for torch's thread count at the time of the call
Native = Callable[..., None]  # takes words: tensors, ints, floats and THREADS


def bind(library: ctypes.CDLL, symbol: str, error: type[Exception]) -> Native:
    """The function returns null, or a message to raise as an `error`."""
    function = library[symbol]
    function.restype = ctypes.c_char_p

    def call(*words: Any) -> None:
        if failure := function(struct.pack(f"{len(words)}q", *map(as_integer, words))):
            raise error(failure.decode(errors="replace"))

    return call


def as_integer(word: Any) -> int:
    if type(word) is int:
        return word
    if type(word) is float:
        return int(struct.unpack("q", struct.pack("d", word))[0])
    return torch.get_num_threads() if word is THREADS else int(word.data_ptr())
