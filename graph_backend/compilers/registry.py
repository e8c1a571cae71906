"""The compilers by name, and the choice among them.

A new compiler is a subclass of `base.Compiler` and a line in `COMPILERS`. Each is imported only
when it is chosen, since the settings need the names and must not import torch.
"""

import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from graph_backend._errors import SettingError

if TYPE_CHECKING:
    from graph_backend.compilers.base import Compiler
    from graph_backend.settings import Settings


class Registration(NamedTuple):
    device: str | None  # the type of device that it builds for; None for any
    factory: str  # below this package: a class or function that takes the name and the options
    npu_graph: str | None = None  # the vendor's graph that it builds by default: "GE" or "ACL"


# For each device, `auto` takes the first that builds for it.
COMPILERS = {
    "inductor": Registration("cpu", "cpu.inductor:InductorCompiler"),
    "fx": Registration(None, "fx:FxCompiler"),
    "torchair": Registration("npu", "ascend.ge:for_mode", npu_graph="GE"),
    "npugraph_ex": Registration("npu", "ascend.acl:AclGraphCompiler", npu_graph="ACL"),
}
COMPILER_NAMES = ("auto", *COMPILERS)
# It only repeats the traced operators, so it needs no toolchain and adds no fault of its own.
FALLBACK = "fx"


def names_for(device: str) -> list[str]:
    """The compilers that build for this type of device, best first."""
    return [name for it in (device, None) for name, each in COMPILERS.items() if each.device == it]


def resolve(name: str, device: str) -> str:
    """The compiler that the setting `compiler` selects on this type of device."""
    usable = names_for(device)
    if name in usable:
        return name
    if name == "auto" and COMPILERS[usable[0]].device:
        return usable[0]
    raise SettingError(
        f"compiler {name!r} does not build for the device {device!r}; "
        f"use {' or '.join(map(repr, usable))}"
    )


def create(name: str, options: Mapping[str, Any] | None = None) -> "Compiler":
    factory = pkgutil.resolve_name(f"{__package__}.{COMPILERS[name].factory}")
    compiler: Compiler = factory(name, options or {})
    return compiler


def candidates(settings: "Settings", device: str) -> list["Compiler"]:
    """The compilers whose entries a start may serve, best first. The last one builds."""
    best = create(resolve(settings.compiler, device), settings.compiler_options)
    if settings.compiler == "auto" and best.why_unavailable():
        return [best, create(FALLBACK, settings.compiler_options)]
    return [best]
