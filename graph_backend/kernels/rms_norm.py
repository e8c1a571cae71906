"""RMS normalisation over the last dimension."""

import torch
from torch import Tensor

from graph_backend.kernels.library import Limits, NpuKernel, define, is_a2, one_float_dtype


def reference(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    wide = x.float()
    normed = wide * (wide.pow(2).mean(-1, keepdim=True) + epsilon).rsqrt()
    return (weight * normed.to(x.dtype)).contiguous()


def norm_limits(x: Tensor, *others: Tensor) -> Limits:
    return one_float_dtype(x, *others) | {
        "2 to 8 dimensions": 2 <= x.ndim <= 8,
        "rows of at least 32 bytes before A2": is_a2() or x.shape[-1] * x.itemsize >= 32,
    }


rms_norm = define(
    "rms_norm(Tensor x, Tensor weight, float epsilon) -> Tensor",
    reference,
    NpuKernel(
        "npu_rms_norm",
        run=lambda x, weight, epsilon: torch.ops.npu.npu_rms_norm(x, weight, epsilon)[0],
        takes=lambda x, weight, epsilon: norm_limits(x, weight),
        sample=lambda random, size: (random(2, size), random(size), 1e-6),
        older_chips=("310P", "910"),
    ),
)
