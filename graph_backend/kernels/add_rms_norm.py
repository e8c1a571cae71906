"""A residual sum and its RMS normalisation. Returns the normalised sum, and the sum."""

import torch
from torch import Tensor

from graph_backend.kernels.library import NpuKernel, define
from graph_backend.kernels.rms_norm import norm_limits
from graph_backend.kernels.rms_norm import reference as normalised


def reference(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    total = (x + residual).contiguous()
    return normalised(total, weight, epsilon), total


def _on_npu(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    normed, _, total = torch.ops.npu.npu_add_rms_norm(x, residual, weight, epsilon)
    return normed, total


add_rms_norm = define(
    "add_rms_norm(Tensor x, Tensor residual, Tensor weight, float epsilon) -> (Tensor, Tensor)",
    reference,
    NpuKernel(
        "npu_add_rms_norm",
        run=_on_npu,
        takes=lambda x, residual, weight, epsilon: norm_limits(x, residual, weight),
        sample=lambda random, size: (random(2, size), random(2, size), random(size), 1e-6),
        older_chips=("310P",),
    ),
)
