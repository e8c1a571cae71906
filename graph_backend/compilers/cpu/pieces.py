"""Loading a compiled piece: generated kernels behind Inductor's wrapper, or a tuned operator."""

from collections.abc import Callable
from typing import Any

from graph_backend.compilers.base import Files, Function, Piece
from graph_backend.compilers.cpu import toolchain
from graph_backend.compilers.source import execute, load_forward
from graph_backend.kernels.cpu import CPU_KERNELS, native

LIBRARY, WRAPPER = "kernels.so", "wrapper.py"
Binder = Callable[[bytes, str, type[Exception]], native.Native]


def bind(library: bytes, symbol: str, error: type[Exception]) -> native.Native:
    return native.bind(toolchain.load_library(library), symbol, error)


def load_piece(files: Files, binder: Binder = bind, **replaced: Any) -> Function:
    """Loads a piece whose native calls `binder` makes. `replaced` override the wrapper's names."""
    if Piece.is_operator(files):
        operator = load_forward(files["graph.py"])
        kernel = CPU_KERNELS[operator]
        return kernel.bind(binder(files[LIBRARY], kernel.symbol, IndexError), operator)
    given = {"kernel": lambda symbol: binder(files[LIBRARY], symbol, RuntimeError)}
    names = execute(files[WRAPPER], "piece", given)
    names |= replaced
    forward: Function = names["forward"]
    return forward
