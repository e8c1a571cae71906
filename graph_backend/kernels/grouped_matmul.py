"""Rows that are sorted by their experts, each through its expert's matrix."""

import torch
from torch import Tensor

from graph_backend.kernels.library import Limits, NpuKernel, define, one_half_dtype


def reference(
    x: Tensor,  # [rows, depth]
    weights: Tensor,  # [experts, depth, columns]
    counts: Tensor,  # [experts]: how many rows each has
) -> Tensor:  # [rows, columns]
    groups = enumerate(x.split(counts.tolist()))
    return torch.cat([rows @ weights[expert] for expert, rows in groups if len(rows)])


def _static(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """The last resort in a device's graph: this one copies each row's weights."""
    rows = torch.arange(x.shape[0], device=x.device)
    experts = (rows[:, None] >= counts.cumsum(0)).long().sum(1)
    return x[:, None].bmm(weights.index_select(0, experts)).flatten(1)


def _on_npu(x: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    output: Tensor = torch.ops.npu.npu_grouped_matmul(
        [x.contiguous()],
        [weights],
        group_list=counts,
        group_list_type=1,
        split_item=2,
        group_type=0,
    )[0]
    return output


def _limits(x: Tensor, weights: Tensor, *rest: object) -> Limits:
    return {
        **one_half_dtype(x, weights),
        "2 to 1024 experts": 2 <= len(weights) <= 1024,
        "layers narrower than 65536": max(weights.shape[1:]) < 65536,
    }


_NPU = NpuKernel(
    "npu_grouped_matmul",
    run=_on_npu,
    takes=_limits,
    sample=lambda random, size: (random(5, size), random(3, size, 16), torch.tensor([2, 0, 3])),
)
limits = _NPU.limits
grouped_matmul = define(
    "grouped_matmul(Tensor x, Tensor weights, Tensor counts) -> Tensor",
    reference,
    _NPU,
    shape=lambda x, weights, counts: x.new_empty(x.shape[0], weights.shape[2]),
    static_reference=_static,
)
