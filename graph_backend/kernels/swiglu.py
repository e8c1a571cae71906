"""SwiGLU: the last dimension's first half gates its second."""

import torch
from torch import Tensor

from graph_backend.kernels.library import NpuKernel, define, one_float_dtype


def reference(gate_up: Tensor) -> Tensor:
    half = gate_up.shape[-1] // 2
    return (torch.nn.functional.silu(gate_up[..., :half]) * gate_up[..., half:]).contiguous()


swiglu = define(
    "swiglu(Tensor gate_up) -> Tensor",
    reference,
    NpuKernel(
        "npu_swiglu",
        run=lambda gate_up: torch.ops.npu.npu_swiglu(gate_up.contiguous(), -1),
        takes=lambda x: {"at most 8 dimensions": x.ndim <= 8, **one_float_dtype(x)},
        sample=lambda random, size: (random(2, size),),
    ),
)
