"""SwiGLU: the last dimension's first half gates its second."""

import torch
from torch import Tensor

from graph_backend.kernels.library import NpuKernel, alike, define, first_broken, needs_a2


def reference(gate_up: Tensor) -> Tensor:
    half = gate_up.shape[-1] // 2
    return (torch.nn.functional.silu(gate_up[..., :half]) * gate_up[..., half:]).contiguous()


def _limits(gate_up: Tensor) -> str | None:
    limits = {**needs_a2(), "at most 8 dimensions": gate_up.ndim <= 8}
    return first_broken("npu_swiglu", limits) or alike("npu_swiglu", gate_up)


swiglu = define(
    "swiglu(Tensor gate_up) -> Tensor",
    reference,
    NpuKernel(
        "npu_swiglu",
        run=lambda gate_up: torch.ops.npu.npu_swiglu(gate_up.contiguous(), -1),
        limits=_limits,
        sample=lambda random, size: (random(2, size),),
    ),
)
