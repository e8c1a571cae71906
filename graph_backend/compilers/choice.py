"""Which of the registered compilers serve a start."""

import pkgutil

from graph_backend._errors import SettingError
from graph_backend.compilers.base import Compiler
from graph_backend.compilers.registry import COMPILERS
from graph_backend.settings import Settings


def candidates(settings: Settings, device: str) -> list[Compiler]:
    """The compilers whose entries may be served, best first. The last one builds."""
    name = settings.compiler
    if name == "auto":
        name = next((name for name, each in COMPILERS.items() if each.device == device), name)
    if name == "auto" or COMPILERS[name].device not in (None, device):
        raise SettingError(
            f"compiler {settings.compiler!r} does not build for the device {device!r}; "
            "use 'inductor' on a CPU, 'torchair' or 'npugraph_ex' on an NPU, or 'fx' on any"
        )
    best = _create(name, settings)
    if settings.compiler == "auto" and best.why_unavailable():
        return [best, _create("fx", settings)]
    return [best]


def _create(name: str, settings: Settings) -> Compiler:
    factory = pkgutil.resolve_name(f"{__package__}.{COMPILERS[name].factory}")
    compiler: Compiler = factory(name, settings.compiler_options)
    return compiler
