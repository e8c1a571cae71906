"""Routers: from float32 logits, [tokens, experts], to the chosen weights and experts, [tokens, k].

Experts are int32, the likeliest first. A grouped router chooses among its best groups only.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graph_backend.kernels.library import Limits, NpuKernel, define, one_float_dtype

Choice = tuple[Tensor, Tensor]
_SOFTMAX_AND_BEST: dict[str, Any] = {"norm_type": 0, "group_select_mode": 0}
_SIGMOID_AND_BEST_TWO = {"norm_type": 1, "group_select_mode": 1}


def _softmax(logits: Tensor, k: int) -> Choice:
    weights, experts = logits.softmax(1).topk(k)
    return weights, experts.int()


def _grouped_softmax(logits: Tensor, k: int, groups: int, chosen_groups: int) -> Choice:
    scores = logits.softmax(1)
    best = scores.unflatten(1, (groups, -1)).max(2)[0]
    weights, experts = _within_groups(scores, best, chosen_groups, 0.0).topk(k)
    return weights, experts.int()


def _sigmoid(
    logits: Tensor,
    bias: Tensor | None,  # [experts]; it counts for the choice, and not for the weights
    k: int,
    groups: int,
    chosen_groups: int,
    epsilon: float,
    scale: float,
) -> Choice:
    scores = logits.sigmoid()
    biased = scores if bias is None else scores + bias
    if groups > 1:
        best_two = biased.unflatten(1, (groups, -1)).topk(2)[0].sum(2)
        biased = _within_groups(biased, best_two, chosen_groups, -torch.inf)
    experts = biased.topk(k)[1]
    weights = scores.gather(1, experts)
    return weights / (weights.sum(1, keepdim=True) + epsilon) * scale, experts.int()


def _within_groups(scores: Tensor, of_groups: Tensor, count: int, elsewhere: float) -> Tensor:
    is_left_out = torch.zeros_like(of_groups).scatter(1, of_groups.topk(count)[1], 1) == 0
    grouped: Tensor = scores.unflatten(1, (of_groups.shape[1], -1))
    return grouped.masked_fill(is_left_out[:, :, None], elsewhere).flatten(1)


def _on_npu(logits: Tensor, k: int, groups: int, chosen_groups: int, **options: Any) -> Choice:
    weights, experts, _ = torch.ops.npu.npu_moe_gating_top_k(
        logits, k, group_count=groups, k_group=chosen_groups, **options
    )
    return weights, experts


def _sigmoid_on_npu(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    groups: int,
    chosen_groups: int,
    epsilon: float,
    scale: float,
) -> Choice:
    numbers = {"eps": epsilon, "routed_scaling_factor": scale}
    return _on_npu(logits, k, groups, chosen_groups, bias=bias, **numbers, **_SIGMOID_AND_BEST_TWO)


def _grouped_limits(
    logits: Tensor, k: int, groups: int, chosen_groups: int, *rest: object
) -> Limits:
    in_group = logits.shape[1] // groups
    return {
        "more than 2 experts in a group": in_group > 2,
        "at most 2048 experts, with each group rounded up to 32": (
            (in_group + -in_group % 32) * groups <= 2048
        ),
        "no more experts for a token than its groups have": k <= in_group * chosen_groups,
    }


def _sigmoid_limits(logits: Tensor, bias: Tensor | None, *rest: Any) -> Limits:
    other = logits if bias is None else bias
    return _grouped_limits(logits, *rest) | one_float_dtype(logits, other)


def _logits(random: Callable[..., Tensor], experts: int) -> Tensor:
    """Makes sample logits with no ties, whatever the dtype of `random`."""
    return random(4, experts).argsort(stable=True).float() * 4 / experts - 2


def _choice(experts: int) -> tuple[int, int, int]:
    """Chooses k and the groups within the limits: DeepSeek's groups, where they fit."""
    groups = next(count for count in (8, 2, 1) if count == 1 or experts % (4 * count) == 0)
    return 3, groups, max(groups // 2, 1)


softmax_gating = define(
    "softmax_gating(Tensor logits, int k) -> (Tensor, Tensor)",
    _softmax,
    NpuKernel(
        "npu_moe_gating_top_k_softmax",
        run=lambda logits, k: torch.ops.npu.npu_moe_gating_top_k_softmax(logits, None, k)[:2],
        takes=lambda logits, k: {"at most 1024 experts for a token": k <= 1024},
        sample=lambda random, size: (_logits(random, size), min(size, 3)),
    ),
)
grouped_softmax_gating = define(
    "grouped_softmax_gating(Tensor logits, int k, int groups, int chosen_groups) "
    "-> (Tensor, Tensor)",
    _grouped_softmax,
    NpuKernel(
        "npu_moe_gating_top_k",
        run=lambda *arguments: _on_npu(*arguments, **_SOFTMAX_AND_BEST),
        takes=_grouped_limits,
        sample=lambda random, size: (_logits(random, size), *_choice(size)),
    ),
)
sigmoid_gating = define(
    "sigmoid_gating(Tensor logits, Tensor? bias, int k, int groups, int chosen_groups, "
    "float epsilon, float scale) -> (Tensor, Tensor)",
    _sigmoid,
    NpuKernel(
        "npu_moe_gating_top_k",
        run=_sigmoid_on_npu,
        takes=_sigmoid_limits,
        sample=lambda random, size: (
            *(_logits(random, size), random(size).float() / 8),
            *(*_choice(size), 1e-20, 2.5),
        ),
    ),
)
