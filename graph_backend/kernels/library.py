"""The operator namespace, and the choice between a vendor's kernel and our reference."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend import _versions
from graph_backend._errors import summary
from graph_backend._log import warn_once
from graph_backend.devices import npu as ascend
from graph_backend.settings import from_variable

NAMESPACE = "ascend_graph"
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_library = torch.library.Library(NAMESPACE, "DEF")


@dataclass(frozen=True)
class NpuKernel:
    """`run` and `limits` take the operator's arguments. Conversion itself enforces no limit."""

    vendor_operator: str
    run: Callable[..., Any]
    limits: Callable[..., str | None]
    sample: Callable[[Callable[..., torch.Tensor]], Sequence[Any]]


@dataclass(frozen=True)
class Kernel:
    """`static_reference` reads no value on the host, so it can be part of a device's graph."""

    name: str
    reference: Callable[..., Any]
    static_reference: Callable[..., Any]
    npu: NpuKernel | None

    def for_npu(self, arguments: Sequence[Any], tell: Callable[[str], None]) -> NpuKernel | None:
        if not (self.npu and from_variable("use_vendor_kernels")):
            return None
        if reason := absence(self) or self.npu.limits(*arguments):
            tell(f"using the slower reference kernel for {self.name}: {reason}")
        return None if reason else self.npu

    def eager_on_npu(self, *arguments: Any) -> Any:
        npu = self.for_npu(arguments, warn_once)
        return (npu.run if npu else self.reference)(*arguments)


KERNELS: dict[Any, Kernel] = {}


def define(
    schema: str,
    reference: Callable[..., Any],
    npu: NpuKernel | None = None,
    *,
    shape: Callable[..., Any] | None = None,
    static_reference: Callable[..., Any] | None = None,
) -> Any:
    """Schemas are spelled out because older torch cannot infer one from `list[int]`."""
    name = _library.define(schema)
    kernel = Kernel(name, reference, static_reference or reference, npu)
    _library.impl(name, reference, "CompositeExplicitAutograd")
    _library.impl(name, kernel.eager_on_npu, "PrivateUse1")
    torch.library.register_fake(f"{NAMESPACE}::{name}", shape or reference, lib=_library)
    operator = getattr(getattr(torch.ops, NAMESPACE), name).default
    KERNELS[operator] = kernel
    return operator


def first_broken(operator: str, limits: Mapping[str, bool]) -> str | None:
    return next((f"{operator} takes {limit}" for limit, holds in limits.items() if not holds), None)


def alike(operator: str, *tensors: torch.Tensor) -> str | None:
    if tensors[0].dtype in FLOATS and len({tensor.dtype for tensor in tensors}) == 1:
        return None
    return f"{operator} takes arguments that are all float16, all bfloat16 or all float32"


@functools.cache
def absence(kernel: Kernel) -> str | None:
    """Why the vendor's operator cannot be used. It is run once, since CANN too may lack it."""
    if kernel.npu is None:
        return "it has no NPU version"
    name, version = kernel.npu.vendor_operator, ascend.torch_npu().__version__
    having = " and ".join(_versions.TESTED["torch-npu"])
    fix = f"torch-npu {having} have it, so install one of them with its CANN"
    if not hasattr(torch.ops.npu, name):
        return f"torch-npu {version} has no {name}; {fix}"
    try:
        with private.outside_tracing(), torch.no_grad():
            got, expected = (
                _tried(kernel.npu, kernel.npu.run, "npu"),
                _tried(kernel.npu, kernel.reference, "cpu"),
            )
            torch.testing.assert_close(got, expected, rtol=0.02, atol=0.02)
    except Exception as error:
        return f"{name} fails in torch-npu {version} ({summary(error)}); {fix}"
    return None


def _tried(npu: NpuKernel, run: Callable[..., Any], device: str) -> Any:
    """The result on the sample, and the arguments afterwards."""
    generator = torch.Generator().manual_seed(0)
    sample = npu.sample(lambda *shape: torch.randn(shape, generator=generator).half())
    given = [value.to(device) if isinstance(value, torch.Tensor) else value for value in sample]
    result = run(*given)
    return private.pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, (result, given))
