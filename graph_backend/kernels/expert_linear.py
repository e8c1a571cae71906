"""Each row through the linear layer of the expert that it has chosen. No weight is copied."""

import torch
from torch import Tensor

from graph_backend.devices import npu
from graph_backend.kernels.library import NpuKernel, define, first_broken


def reference(
    x: Tensor,  # [rows, depth]
    weights: Tensor,  # [experts, columns, depth]
    experts: Tensor,  # [rows]
) -> Tensor:  # [rows, columns]
    output = _shape(x, weights, experts)
    for expert in experts.unique().tolist():
        rows = (experts == expert).nonzero().flatten()
        output.index_copy_(0, rows, x.index_select(0, rows) @ weights[expert].T)
    return output


def _shape(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    if x.shape != (*experts.shape, weights.shape[2]):
        raise ValueError(f"rows {[*x.shape]} do not fit {[*weights.shape]} and {[*experts.shape]}")
    return x.new_empty(x.shape[0], weights.shape[1])


def _static(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """The last resort in a device's graph: this one does copy the chosen weights."""
    return weights.index_select(0, experts).bmm(x[:, :, None]).flatten(1)


def _on_npu(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    # The vendor's operator wants each expert's rows together. GE's Sort takes floats.
    order = experts.float().sort()[1]
    ends = (experts <= torch.arange(len(weights), device=x.device)[:, None]).long().sum(1)
    [output] = torch.ops.npu.npu_grouped_matmul(
        [x.index_select(0, order)], [weights.mT], group_list=ends, split_item=2, group_type=0
    )
    restored: Tensor = output.index_select(0, order.float().sort()[1])
    return restored


def _limits(x: Tensor, weights: Tensor, experts: Tensor) -> str | None:
    limits = {
        "an A2 or later chip": npu.has_bfloat16(),
        "float16 or bfloat16": x.dtype == weights.dtype in (torch.float16, torch.bfloat16),
        "layers narrower than 65536": max(weights.shape[1:]) < 65536,
    }
    return first_broken("npu_grouped_matmul", limits)


expert_linear = define(
    "expert_linear(Tensor x, Tensor weights, Tensor experts) -> Tensor",
    reference,
    NpuKernel(
        "npu_grouped_matmul",
        run=_on_npu,
        limits=_limits,
        sample=lambda random, size: (
            *(random(4, size), random(3, 16, size)),
            torch.tensor([2, 0, 2, 0]),
        ),
    ),
    shape=_shape,
    static_reference=_static,
)
