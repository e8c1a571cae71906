"""Compilers turn pieces of a graph into files, and those files back into functions."""

from graph_backend._errors import SettingError
from graph_backend.compilers.fx import FxCompiler
from graph_backend.compilers.inductor import InductorCompiler
from graph_backend.compilers.protocol import Compiler
from graph_backend.config import GraphConfig


def candidates(config: GraphConfig, device: str) -> list[Compiler]:
    """The compilers whose entries may be served, best first. The first that can build does."""
    if config.compiler == "fx":
        return [FxCompiler()]
    if device != "cpu":
        raise SettingError(
            f"compiler {config.compiler!r} does not build for the device {device!r}; "
            "move the model to the CPU or use the compiler 'fx'"
        )
    native = InductorCompiler()
    if config.compiler == "auto" and native.obstacle():
        return [native, FxCompiler()]
    return [native]
