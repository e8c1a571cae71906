"""RMS normalisation over the last dimension."""

import torch
from torch import Tensor

from graph_backend.kernels.library import NpuKernel, alike, define


def reference(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.float()
    normed = wide * (wide.pow(2).mean(-1, keepdim=True) + epsilon).rsqrt()
    return (weight * normed.to(x.dtype)).contiguous()


rms_norm = define(
    "rms_norm(Tensor x, Tensor weight, float epsilon) -> Tensor",
    reference,
    NpuKernel(
        "npu_rms_norm",
        run=lambda x, weight, epsilon: torch.ops.npu.npu_rms_norm(x, weight, epsilon)[0],
        limits=lambda x, weight, epsilon: alike("npu_rms_norm", x, weight),
        sample=lambda random: (random(2, 64), random(64), 1e-6),
    ),
)
