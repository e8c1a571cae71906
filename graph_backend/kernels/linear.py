"""Several linear layers that share their input, such as the query, key and value projections."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graph_backend.kernels.library import define

_BLOCK_VALUES = 2**18  # so that widened weights are used from the processor's cache


def reference(
    x: Tensor,  # [..., depth]
    weights: Sequence[Tensor],  # [columns, depth] each, in the dtype of `x` or a narrower one
    biases: Sequence[Tensor | None],
) -> list[Tensor]:
    return [one_layer(x, *layer) for layer in zip(weights, biases, strict=True)]


def one_layer(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.dtype == x.dtype:
        return torch.nn.functional.linear(x, weight, bias)
    blocks = weight.split(max(_BLOCK_VALUES // max(weight.size(1), 1), 1))
    output = torch.cat([x @ block.to(x.dtype).T for block in blocks], dim=-1)
    return output if bias is None else output + bias


def _shape(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None]) -> list[Tensor]:
    if any(weight.size(1) != x.size(-1) for weight in weights):
        raise ValueError(f"rows {[*x.shape]} do not fit {[[*each.shape] for each in weights]}")
    return [x.new_empty(*x.shape[:-1], weight.size(0)) for weight in weights]


linear = define(
    "linear(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor[]", reference, shape=_shape
)
