"""The compiler that builds nothing: it stores the traced operators and runs them one by one."""

from collections.abc import Callable, Sequence

from graph_backend.compilers.base import Compiler, Files, Function, Piece
from graph_backend.compilers.source import load_forward


class FxCompiler(Compiler):
    def lower(self, pieces: Sequence[Piece]) -> Callable[[], list[Files]]:
        return lambda: [{} for _ in pieces]

    def load(self, files: Files) -> Function:
        return load_forward(files["graph.py"])
