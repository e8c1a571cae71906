"""Native CPU code. Inductor writes it; we build it, and load it without Inductor."""

import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend._identity import this_start
from graph_backend._log import warn_once
from graph_backend.compilers.base import Compiler, Files, Function, Piece
from graph_backend.compilers.cpu import tape, toolchain
from graph_backend.compilers.cpu.pieces import LIBRARY, load_piece
from graph_backend.devices import cpu
from graph_backend.kernels.cpu import CPU_KERNELS

_TUNED_FLAGS = ["-ffp-contract=fast"]


class InductorCompiler(Compiler):
    """Imports what only building needs when it builds, so that a warm start does not pay for it."""

    own_kernels = CPU_KERNELS

    def __init__(self, name: str, options: Mapping[str, Any]) -> None:
        super().__init__(name, options)
        self._takes: dict[str, bool] = {}
        self._libraries: dict[str, bytes] = {}
        self._locks: dict[str, threading.Lock] = {}

    def identity(self) -> dict[str, str]:
        # The C++ compiler's version stays out: a serving machine may have none.
        found = cpu.identity()
        if found["cpu.features"]:
            return found
        warn_once(
            "each start compiles again, since /proc/cpuinfo does not name this processor's "
            "features, and native code for another might not run; use the compiler 'fx'"
        )
        return found | this_start()

    def why_unavailable(self) -> str | None:
        return toolchain.why_unavailable()

    def rewrite(self, graph: fx.Graph) -> None:
        from graph_backend.compilers.cpu.projections import fuse_projections

        fuse_projections(graph)

    def has_kernel_for(self, node: fx.Node) -> bool:
        if node.target not in CPU_KERNELS or node.kwargs or not node.meta["static"]:
            return False
        call = f"{node.target}{fx.map_arg(node.args, lambda given: given.meta['spec'])}"
        if call not in self._takes:
            outlines = fx.map_arg(node.args, lambda given: given.meta["spec"].outline())
            self._takes[call] = CPU_KERNELS[node.target].takes(*outlines)  # type: ignore[misc]
        return self._takes[call]

    def lower(self, pieces: Sequence[Piece]) -> Callable[[], list[Files]]:
        from graph_backend.compilers.cpu import codegen

        generated = [codegen.generate(piece) for piece in pieces if not piece.operator]
        kernels = {name: code for each in generated for name, code in each.kernels.items()}
        flags = _torch_flags()
        flags += private.inductor_vector_flags() if kernels else []

        def build() -> list[Files]:
            # One library for all: parsing torch's headers costs more than the kernels do.
            source = codegen.library_source(kernels)
            library = {LIBRARY: toolchain.build_library(source, flags)} if kernels else {}
            wrappers = (each.files | (library if each.kernels else {}) for each in generated)
            return [
                {LIBRARY: self._tuned(CPU_KERNELS[piece.operator].source())}
                if piece.operator
                else next(wrappers)
                for piece in pieces
            ]

        return build

    def _tuned(self, source: str) -> bytes:
        """Several operators share a source file, and may be in different jobs."""
        with self._locks.setdefault(source, threading.Lock()):
            if source not in self._libraries:
                self._libraries[source] = toolchain.build_library(source, _TUNED_FLAGS)
            return self._libraries[source]

    def link(
        self, program: fx.Graph, compiled: Sequence[Files], sizes: Mapping[Any, int]
    ) -> list[Files]:
        from graph_backend.compilers.cpu import linking

        return linking.link(program, compiled, sizes)

    def load(self, files: Files) -> Function:
        return tape.Linked(files) if tape.TAPE in files else load_piece(files)


def _torch_flags() -> list[str]:
    """A wheel has torch's headers and libraries in its package, and conda in its prefix."""
    package = Path(torch.__file__).resolve().parent
    homes = (each for each in (package, *package.parents) if (each / "include/c10").is_dir())
    home = next(homes, package)
    # conda's torch_cpu does not hold Sleef's functions, but leads the loader to them.
    libraries = "-Wl,--no-as-needed", "-lc10", "-ltorch_cpu"
    return [f"-I{home / 'include'}", f"-L{home / 'lib'}", *libraries]
