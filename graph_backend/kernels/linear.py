"""Several linear layers that share their input, such as the query, key and value projections."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graph_backend.kernels.library import define


def reference(
    x: Tensor,  # [rows, depth]
    weights: Sequence[Tensor],  # [columns, depth] each
    biases: Sequence[Tensor | None],
) -> list[Tensor]:
    pairs = zip(weights, biases, strict=True)
    return [torch.nn.functional.linear(x, weight, bias) for weight, bias in pairs]


linear = define("linear(Tensor x, Tensor[] weights, Tensor?[] biases) -> Tensor[]", reference)
