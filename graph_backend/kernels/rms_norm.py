"""RMS normalisation over the last dimension."""

import torch
from torch import Tensor

from graph_backend.kernels.library import NpuKernel, alike, define, first_broken, is_a2, needs_a2


def reference(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.float()
    normed = wide * (wide.pow(2).mean(-1, keepdim=True) + epsilon).rsqrt()
    return (weight * normed.to(x.dtype)).contiguous()


def limits(operator: str, chips: dict[str, bool], x: Tensor, *others: Tensor) -> str | None:
    holds = {
        **chips,
        "2 to 8 dimensions": 2 <= x.ndim <= 8,
        "rows of at least 32 bytes before A2": is_a2() or x.shape[-1] * x.itemsize >= 32,
    }
    return alike(operator, x, *others) or first_broken(operator, holds)


rms_norm = define(
    "rms_norm(Tensor x, Tensor weight, float epsilon) -> Tensor",
    reference,
    NpuKernel(
        "npu_rms_norm",
        run=lambda x, weight, epsilon: torch.ops.npu.npu_rms_norm(x, weight, epsilon)[0],
        limits=lambda x, weight, _: limits("npu_rms_norm", needs_a2("310P", "910"), x, weight),
        sample=lambda random, size: (random(2, size), random(size), 1e-6),
    ),
)
