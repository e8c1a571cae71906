"""Native CPU code. Inductor writes it; we build it, and load it without Inductor."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from graph_backend import _torch_private as private
from graph_backend.compilers import inductor_codegen, toolchain
from graph_backend.compilers.protocol import Files, Function, Piece
from graph_backend.compilers.source import execute


class InductorCompiler:
    name = "inductor"
    whole_graph = False

    def identity(self) -> dict[str, str]:
        # The C++ compiler's version stays out: a serving machine may have none.
        return toolchain.cpu_identity()

    def obstacle(self) -> str | None:
        return toolchain.obstacle()

    def lower(self, pieces: Sequence[Piece]) -> Callable[[], list[Files]]:
        generated = [inductor_codegen.generate(piece) for piece in pieces]
        kernels = {name: code for piece in generated for name, code in piece.kernels.items()}
        home = Path(torch.__file__).parent
        flags = [f"-I{home / 'include'}", f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu"]
        flags += private.inductor_vector_flags()

        def build() -> list[Files]:
            # One library for all: parsing torch's headers costs more than the kernels do.
            source = inductor_codegen.library_source(kernels)
            library = {"kernels.so": toolchain.build_library(source, flags)} if kernels else {}
            return [
                {"wrapper.py": piece.wrapper.encode(), **(library if piece.kernels else {})}
                for piece in generated
            ]

        return build

    def load(self, files: Files) -> Function:
        def bind(name: str) -> Callable[..., None]:
            return _kernel(toolchain.load_library(files["kernels.so"]), name)

        forward: Function = execute(files["wrapper.py"], "piece", {"kernel": bind})["forward"]
        return forward


def _kernel(library: ctypes.CDLL, name: str) -> Callable[..., None]:
    function = library[name]
    function.restype = ctypes.c_char_p

    def call(*tensors: torch.Tensor) -> None:
        if failure := function((ctypes.c_void_p * len(tensors))(*map(_address, tensors))):
            raise RuntimeError(failure.decode(errors="replace"))

    return call


_address = torch.Tensor.data_ptr
