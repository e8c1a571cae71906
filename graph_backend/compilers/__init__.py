"""Compilers turn pieces of a graph into files, and those files back into functions."""

from graph_backend._errors import SettingError
from graph_backend.compilers.base import Compiler
from graph_backend.compilers.cpu.inductor import InductorCompiler
from graph_backend.compilers.fx import FxCompiler
from graph_backend.config import GraphConfig


def candidates(config: GraphConfig, device: str) -> list[Compiler]:
    """The compilers whose entries may be served, best first. The first that can build does."""
    if config.compiler == "fx":
        return [FxCompiler()]
    if device == "npu" and config.compiler != "inductor":
        return [_for_npu(config)]
    if device != "cpu" or config.compiler not in ("auto", "inductor"):
        raise SettingError(
            f"compiler {config.compiler!r} does not build for the device {device!r}; "
            "use 'inductor' on a CPU, 'torchair' or 'npugraph_ex' on an NPU, or 'fx' on any"
        )
    native = InductorCompiler()
    if config.compiler == "auto" and native.why_unavailable():
        return [native, FxCompiler()]
    return [native]


def _for_npu(config: GraphConfig) -> Compiler:
    from graph_backend.compilers.ascend.acl import AclGraphCompiler
    from graph_backend.compilers.ascend.ge import GeCompiler

    name = "torchair" if config.compiler == "auto" else config.compiler
    if name == "torchair" and config.compiler_options.get("mode") != "reduce-overhead":
        return GeCompiler(name, config.compiler_options)
    return AclGraphCompiler(name, config.compiler_options)
