"""Rotary embedding, pairing each head's first half with its second."""

import itertools

import torch
from torch import Tensor

from graph_backend.kernels.library import NpuKernel, alike, define, first_broken


def reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return (x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin).contiguous()


def _limits(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    if not x.ndim == cos.ndim == sin.ndim == 4 or x.shape[3] % 2 or x.shape[3] >= 896:
        return "npu_rotary_mul takes 4-D input with an even head size below 896"
    # Which of the first three dimensions cos and sin have in full.
    layouts = ("001", "010", "100", "101", "110", "111")
    shapes = [
        [n if has == "1" else 1 for n, has in zip(x.shape[:3], each, strict=True)]
        for each in layouts
    ]
    # Fixed sizes first: to ask about an open one would tie a dynamic graph to the answer.
    sizes = sorted(x.shape[:3], key=lambda size: isinstance(size, torch.SymInt))
    has_two_small = any(a < 1000 and b < 1000 for a, b in itertools.combinations(sizes, 2))
    limits = {
        "a batch and heads of under 1000": has_two_small,
        "cos and sin in one of its six layouts": list(cos.shape[:3]) in shapes,
    }
    return first_broken("npu_rotary_mul", limits) or alike("npu_rotary_mul", x, cos, sin)


def _ge_limits(x: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    limits = {
        "a head size that is a multiple of 64 in GE": x.shape[3] % 64 == 0,
        "under 1024 heads and rows for each cos in GE": x.numel() < 1024 * cos.numel(),
    }
    return first_broken("npu_rotary_mul", limits)


# Not `_npu_rotary_embedding`: that needs NNAL, and has no GE converter.
rotary = define(
    "rotary(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    reference,
    NpuKernel(
        "npu_rotary_mul",
        run=lambda x, cos, sin: torch.ops.npu.npu_rotary_mul(x.contiguous(), cos, sin),
        limits=_limits,
        ge_limits=_ge_limits,
        sample=lambda random, size: tuple(random(2, heads, 1, size) for heads in (4, 1, 1)),
    ),
)
