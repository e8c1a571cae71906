"""Rotary embedding of neighbouring pairs, as in DeepSeek. Each pair's first value comes out in a
head's first half, and its second in the other."""

import torch
from torch import Tensor

from graph_backend.kernels.library import Limits, NpuKernel, define, one_half_dtype


def reference(
    x: Tensor,  # [..., size]
    cos: Tensor,  # [..., size / 2], perhaps of a wider dtype
    sin: Tensor,
) -> Tensor:
    first, second = x[..., 0::2], x[..., 1::2]
    turned = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat(turned, -1).to(x.dtype).contiguous()


def for_each_half(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Repeats `cos` or `sin` for both halves of a head, as the vendor's operators take them."""
    return torch.cat([values, values], -1).to(dtype)


def _on_npu(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    angles = for_each_half(cos, x.dtype), for_each_half(sin, x.dtype)
    output: Tensor = torch.ops.npu.npu_interleave_rope(x.contiguous(), *angles)
    return output


def _limits(x: Tensor, cos: Tensor, sin: Tensor) -> Limits:
    if not x.ndim == cos.ndim == 4 or x.shape[3] != 64:
        return {"4-D input with a head size of 64": False}
    batch, _, tokens, _ = x.shape
    return {
        **one_half_dtype(x),
        "cos and sin for each row, which its heads share": (
            cos.shape[:3] in ((batch, 1, tokens), (batch, 1, 1))
        ),
    }


interleaved_rotary = define(
    "interleaved_rotary(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    reference,
    NpuKernel(
        "npu_interleave_rope",
        run=_on_npu,
        takes=_limits,
        sample=lambda random, size: (
            random(2, 4, 1, size),
            *(random(2, 1, 1, size // 2).sin() for _ in range(2)),
        ),
        sizes=(64,),
    ),
)
