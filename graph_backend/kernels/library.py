"""The operator namespace, and the choice between a vendor's kernel and our reference."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from graph_backend import _torch_private as private
from graph_backend import _versions
from graph_backend._errors import is_out_of_resources, summary
from graph_backend._log import warn_once
from graph_backend.devices import npu as ascend
from graph_backend.settings import from_variable

NAMESPACE = "ascend_graph"
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
_TOLERANCE = 0.02  # of the largest value
_library = torch.library.Library(NAMESPACE, "DEF")


# What a vendor's operator takes, in words that follow "takes", and whether a call keeps to that.
Limits = dict[str, bool]


@dataclass(frozen=True)
class NpuKernel:
    """`run` and `takes` get the operator's arguments. Conversion itself enforces no limit.

    `takes_in_ge` holds in a GE graph, beside `takes`. `sample` makes arguments from a source of
    random tensors, and the first argument's last dimension: a head's size, or a layer's width.
    The self-test tries `sizes`, and the last of them tells whether the operator is there at all.
    """

    vendor_operator: str
    run: Callable[..., Any]
    takes: Callable[..., Limits]
    sample: Callable[[Callable[..., torch.Tensor], int], Sequence[Any]]
    takes_in_ge: Callable[..., Limits] = lambda *arguments: {}
    older_chips: tuple[str, ...] = ()  # those before A2 that have it: "310P", or the first "910"
    sizes: Sequence[int] = (64, 128)
    in_graphs: bool = True  # otherwise it runs between them, and `takes` may read values

    def limits(self, *arguments: Any, in_ge: bool = False) -> str | None:
        """Names the first limit that this call breaks on this chip, if it breaks any."""
        chips = ", or ".join(["an A2 or later chip", *(f"a {name}" for name in self.older_chips)])
        has_it = is_a2() or any(name in ascend.chip() for name in self.older_chips)
        broken = _first_broken({chips: has_it}) or _first_broken(self.takes(*arguments))
        if in_ge and not broken:
            broken = _first_broken(self.takes_in_ge(*arguments))
        return broken and f"{self.vendor_operator} takes {broken}"


@dataclass(frozen=True)
class Kernel:
    """`static_reference` reads no value on the host, so it can be part of a device's graph."""

    name: str
    reference: Callable[..., Any]
    static_reference: Callable[..., Any]
    npu: NpuKernel | None

    def for_npu(
        self,
        arguments: Sequence[Any],
        tell: Callable[[str], None],
        fault: Callable[["Case"], str | None],
        *,
        in_ge: bool = False,
    ) -> NpuKernel | None:
        """Returns the vendor's kernel if it can serve this call. Otherwise it may `tell` why."""
        if not (self.npu and from_variable("use_vendor_kernels")):
            return None
        if arguments[0].numel() == 0:  # several operators refuse this, and there is no work to save
            return None
        reason = (
            absence(self)
            or self.npu.limits(*arguments, in_ge=in_ge)
            or fault(Case(self, arguments[0].dtype, int(arguments[0].shape[-1])))
        )
        if reason:
            tell(f"using the slower reference kernel for {self.name}: {reason}")
        return None if reason else self.npu

    def eager_on_npu(self, *arguments: Any) -> Any:
        npu = self.for_npu(arguments, warn_once, eager_fault)
        return (npu.run if npu else self.reference)(*arguments)


class Case(NamedTuple):
    """One use of a vendor's operator. CANN has a kernel for each, and any may be missing."""

    kernel: Kernel
    dtype: torch.dtype
    size: int

    @property
    def npu(self) -> NpuKernel:
        assert self.kernel.npu
        return self.kernel.npu

    def sample(self, device: str) -> list[Any]:
        generator = torch.Generator().manual_seed(0)

        def random(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, device="cpu").to(self.dtype)

        values = self.npu.sample(random, self.size)
        return [value.to(device) if isinstance(value, torch.Tensor) else value for value in values]

    def expected(self) -> tuple[list[torch.Tensor], list[Any]]:
        """Returns the reference's results on the sample, and the sample as that left it."""
        sample = self.sample("cpu")
        return _tensors(self.kernel.reference(*sample)), sample

    def mismatch(self, results: Any, sample: Sequence[Any]) -> str | None:
        pairs = zip(_tensors([results, sample]), _tensors(self.expected()), strict=True)
        for got, wanted in pairs:
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return f"it gives {got.dtype}{[*got.shape]}"
            error = (got.cpu().float() - wanted.float()).abs().max().item()
            if not error <= _TOLERANCE * wanted.is_floating_point() * wanted.abs().max().item():
                return f"it is off by {error:.3g}"
        return None

    def failure(self, where: str, cause: str) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.npu.vendor_operator} fails {where} for {dtype} of size {self.size} ({cause})"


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


def _first_broken(limits: Limits) -> str | None:
    return next((limit for limit, holds in limits.items() if not holds), None)


def is_a2() -> bool:
    """Whether the chip is an A2 or a later one, which are exactly those with bfloat16."""
    return ascend.has_bfloat16()


def one_float_dtype(*tensors: torch.Tensor) -> Limits:
    if tensors[0].dtype == torch.bfloat16 and not is_a2():
        return {f"no bfloat16 on {ascend.chip()}; use float16": False}
    holds = all(each.dtype == tensors[0].dtype in FLOATS for each in tensors)
    return {"arguments that are all float16, all bfloat16 or all float32": holds}


def one_half_dtype(*tensors: torch.Tensor) -> Limits:
    return {
        "float16 or bfloat16": all(each.dtype == tensors[0].dtype in HALVES for each in tensors)
    }


@functools.cache
def absence(kernel: Kernel) -> str | None:
    """Says why the vendor's operator cannot be used at all. Runs it, since CANN may lack it."""
    if kernel.npu is None:
        return "it has no NPU version"
    name, version = kernel.npu.vendor_operator, ascend.torch_npu().__version__
    case = Case(kernel, torch.float16, kernel.npu.sizes[-1])
    if not is_a2():
        with private.outside_tracing():
            if broken := kernel.npu.limits(*case.sample("cpu")):
                return broken
    if not hasattr(torch.ops.npu, name):
        fault: str | None = f"torch-npu {version} has no {name}"
    else:
        fault = eager_fault(case)
    having = f"{_versions.OLDEST['torch-npu']} and {_versions.NEWEST['torch-npu']}"
    return fault and f"{fault}; torch-npu {having} have it, so install one of them with its CANN"


@functools.cache
def eager_fault(case: Case) -> str | None:
    """Runs the vendor's operator outside any graph, and says how it fails, if it does."""
    try:
        with private.outside_tracing(), private.without_autocast(), torch.no_grad():
            sample = case.sample("npu")
            fault = case.mismatch(case.npu.run(*sample), sample)
    except Exception as error:
        if is_out_of_resources(error):
            raise
        fault = summary(error)
    return fault and case.failure(f"in torch-npu {ascend.torch_npu().__version__}", fault)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in private.pytree.tree_leaves(values) if isinstance(leaf, torch.Tensor)]
