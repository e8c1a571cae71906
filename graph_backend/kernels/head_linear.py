"""Each head through a linear layer of its own, as latent attention's up-projections are."""

import torch
from torch import Tensor

from graph_backend.kernels.library import Limits, NpuKernel, define, one_float_dtype

_LONGEST_AXIS = 65535


def reference(
    x: Tensor,  # [rows, heads, depth]
    weights: Tensor,  # [heads, columns, depth]
) -> Tensor:  # [rows, heads, columns]
    return x.transpose(0, 1).bmm(weights.mT).transpose(0, 1).contiguous()


def _on_npu(x: Tensor, weights: Tensor) -> Tensor:
    _, heads, depth = x.shape
    order = [1, 0, 2]
    if heads * depth > _LONGEST_AXIS:  # the operator cannot transpose such rows itself
        x, order = x.transpose(0, 1), [0, 1, 2]
    output: Tensor = torch.ops.npu.npu_transpose_batchmatmul(
        x.contiguous(), weights.mT, perm_x1=order, perm_x2=[0, 1, 2], perm_y=[1, 0, 2]
    )
    return output


def _limits(x: Tensor, weights: Tensor) -> Limits:
    _, columns, depth = weights.shape
    return one_float_dtype(x, weights) | {
        "sizes that are multiples of 16": columns % 16 == depth % 16 == 0,
        "sizes under 65536": max(weights.shape) <= _LONGEST_AXIS,
    }


head_linear = define(
    "head_linear(Tensor x, Tensor weights) -> Tensor",
    reference,
    NpuKernel(
        "npu_transpose_batchmatmul",
        run=_on_npu,
        takes=_limits,
        sample=lambda random, size: (random(3, 2, size), random(2, 32, size)),
    ),
)
