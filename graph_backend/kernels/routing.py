"""Sorting tokens by their experts for `grouped_matmul`, and summing the results for each token."""

import torch
from torch import Tensor

from graph_backend.kernels.library import Limits, NpuKernel, define, one_float_dtype

_ROWS_BY_TOKEN = 2  # `places` holds a token's experts side by side, and no token is dropped


def _init(
    x: Tensor,  # [tokens, hidden]
    experts: Tensor,  # [tokens, k], int32
    count: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a row for each choice, by expert; each choice's place there; each expert's count."""
    chosen, k = experts.flatten(), experts.shape[1]
    order = chosen.float().sort()[1]  # GE's Sort takes floats
    places = order.float().sort()[1].int()
    counts = (chosen.long() == torch.arange(count, device=x.device)[:, None]).long().sum(1)
    return x.index_select(0, order // k), places, counts


def _init_on_npu(x: Tensor, experts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, places, counts, _ = torch.ops.npu.npu_moe_init_routing_v2(
        x,
        experts,
        expert_num=count,
        active_expert_range=[0, count],
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
    )
    return rows, places, counts


def _init_limits(x: Tensor, experts: Tensor, count: int) -> Limits:
    return one_float_dtype(x) | {"at most 10240 experts": count <= 10240}


def _finalize(
    rows: Tensor,  # [tokens * k, hidden]
    places: Tensor,  # [tokens * k]
    weights: Tensor,  # [tokens, k], perhaps of a wider dtype
    shared: Tensor | None,  # [tokens, hidden]: the shared experts' result
) -> Tensor:  # [tokens, hidden]
    by_token = rows.index_select(0, places).view(*weights.shape, rows.shape[1])
    total = (by_token * weights[:, :, None]).sum(1).to(rows.dtype)
    return total if shared is None else total + shared


def _finalize_on_npu(
    rows: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None
) -> Tensor:
    output: Tensor = torch.ops.npu.npu_moe_finalize_routing(
        rows, shared, None, None, weights.to(rows.dtype), places, None, _ROWS_BY_TOKEN
    )
    return output


def _finalize_limits(
    rows: Tensor, places: Tensor, weights: Tensor, shared: Tensor | None
) -> Limits:
    return one_float_dtype(rows, rows if shared is None else shared)


init_routing = define(
    "init_routing(Tensor x, Tensor experts, int count) -> (Tensor, Tensor, Tensor)",
    _init,
    NpuKernel(
        "npu_moe_init_routing_v2",
        run=_init_on_npu,
        takes=_init_limits,
        sample=lambda random, size: (
            random(3, size),
            torch.tensor([[2, 0], [0, 3], [3, 2]], dtype=torch.int32),
            4,
        ),
    ),
)
finalize_routing = define(
    "finalize_routing(Tensor rows, Tensor places, Tensor weights, Tensor? shared) -> Tensor",
    _finalize,
    NpuKernel(
        "npu_moe_finalize_routing",
        run=_finalize_on_npu,
        takes=_finalize_limits,
        sample=lambda random, size: (
            *(random(6, size), torch.tensor([2, 0, 1, 4, 5, 3], dtype=torch.int32)),
            *(random(3, 2), random(3, size)),
        ),
    ),
)
