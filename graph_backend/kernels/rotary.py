"""Rotary embedding, pairing each head's first half with its second."""

import torch
from torch import Tensor

from graph_backend.kernels.library import NpuKernel, alike, define


def reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return (x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin).contiguous()


def _limits(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    if not x.ndim == cos.ndim == sin.ndim == 4 or x.shape[3] % 2 or x.shape[3] >= 896:
        return "npu_rotary_mul takes 4-D input with an even head size below 896"
    return alike("npu_rotary_mul", x, cos, sin)


# Not `_npu_rotary_embedding`: that needs NNAL, and has no GE converter.
rotary = define(
    "rotary(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    reference,
    NpuKernel(
        "npu_rotary_mul",
        run=lambda x, cos, sin: torch.ops.npu.npu_rotary_mul(x.contiguous(), cos, sin),
        limits=_limits,
        sample=lambda random: (random(2, 4, 1, 128), random(2, 1, 1, 128), random(2, 1, 1, 128)),
    ),
)
