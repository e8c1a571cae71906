"""Rotary embedding, pairing each head's first half with its second."""

import torch
from torch import Tensor

from graph_backend.kernels.library import Limits, NpuKernel, define, is_a2, one_float_dtype

# By the axis of the sequence: which of the first three dimensions cos and sin may have in full.
_LAYOUTS = {2: ("001", "101", "111"), 1: ("010", "110", "111"), 0: ("100", "110", "111")}


def reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return (x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin).contiguous()


def _limits(x: Tensor, cos: Tensor, sin: Tensor) -> Limits:
    if not x.ndim == cos.ndim == sin.ndim == 4 or x.shape[3] % 2 or x.shape[3] >= 896:
        return {"4-D input with an even head size below 896": False}
    # An open size is tried as the sequence first: to ask about it would tie a dynamic graph to it.
    axes = sorted(_LAYOUTS, key=lambda axis: not isinstance(x.shape[axis], torch.SymInt))
    return {
        "a batch and heads of under 1000, with cos and sin in one of its layouts": any(
            _fits(x, cos, axis) for axis in axes
        ),
        "a head size of 128, and under 1024 heads and rows for each cos, before A2": (
            is_a2() or (x.shape[3] == 128 and x.numel() < 1024 * cos.numel())
        ),
        **one_float_dtype(x, cos, sin),
    }


def _fits(x: Tensor, cos: Tensor, sequence_axis: int) -> bool:
    sizes = x.shape[:3]
    layouts = _LAYOUTS[sequence_axis] if is_a2() else _LAYOUTS[sequence_axis][:1]
    shapes = [[n if has == "1" else 1 for n, has in zip(sizes, e, strict=True)] for e in layouts]
    others = (size for axis, size in enumerate(sizes) if axis != sequence_axis)
    return list(cos.shape[:3]) in shapes and all(size < 1000 for size in others)


def _limits_in_ge(x: Tensor, cos: Tensor, sin: Tensor) -> Limits:
    return {
        "a head size that is a multiple of 64 in GE": x.shape[3] % 64 == 0,
        "under 1024 heads and rows for each cos in GE": x.numel() < 1024 * cos.numel(),
    }


# Not `_npu_rotary_embedding`: that needs NNAL, and has no GE converter.
rotary = define(
    "rotary(Tensor x, Tensor cos, Tensor sin) -> Tensor",
    reference,
    NpuKernel(
        "npu_rotary_mul",
        run=lambda x, cos, sin: torch.ops.npu.npu_rotary_mul(x.contiguous(), cos, sin),
        takes=_limits,
        takes_in_ge=_limits_in_ge,
        sample=lambda random, size: tuple(random(2, heads, 1, size) for heads in (4, 1, 1)),
        older_chips=("310P", "910"),
    ),
)
