"""The compilers, by name. A new one is a subclass of `base.Compiler`, and a line here.

Imports none of them, since the settings need the names and must not import torch.
"""

from typing import NamedTuple


class Registration(NamedTuple):
    device: str | None  # the type of device that it builds for; None for any
    factory: str  # below this package: a class or function that takes the name and the options


# For each device, `auto` takes the first that builds for it.
COMPILERS = {
    "inductor": Registration("cpu", "cpu.inductor:InductorCompiler"),
    "fx": Registration(None, "fx:FxCompiler"),
    "torchair": Registration("npu", "ascend.ge:for_mode"),
    "npugraph_ex": Registration("npu", "ascend.acl:AclGraphCompiler"),
}
COMPILER_NAMES = ("auto", *COMPILERS)
