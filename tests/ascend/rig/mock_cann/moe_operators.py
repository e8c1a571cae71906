"""Kernels for the vendor's gating, routing and grouped matmul."""

import torch

from mock_cann.limits import alike, from_a2, require


def _best(scores, k):
    return scores.sort(dim=-1, descending=True, stable=True).indices[:, :k]


def gating_top_k_softmax(x, finished=None, k=1):
    alike(x), from_a2()
    require(x.ndim == 2 and finished is None, "in the mock, 2-D logits and no finished rows")
    require(0 < k <= min(x.shape[1], 1024), "k up to the experts, and 1024")
    scores = x.float().softmax(-1)
    chosen = _best(scores, k)
    rows = torch.arange(chosen.numel(), dtype=torch.int32).view(k, -1).T
    return scores.gather(1, chosen).to(x.dtype), chosen.int(), rows


def gating_top_k(x, k, *, bias=None, k_group=1, group_count=1, norm_type=0, **given):
    alike(x, *[bias] * (bias is not None)), from_a2()
    in_group, rest = divmod(x.shape[1], group_count)
    require(x.ndim == 2 and (bias is None or bias.shape == x.shape[1:]), "a bias for each expert")
    require(not rest and in_group > 2, "equal groups of more than 2 experts")
    require(-(-in_group // 32) * 32 * group_count <= 2048, "2048 experts, in groups aligned to 32")
    require(1 <= k_group <= group_count and 1 <= k <= in_group * k_group, "k within the groups")
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    biased = (scores if bias is None else scores + bias).view(len(x), group_count, -1)
    of_groups = biased.topk(1 + given.get("group_select_mode", 0)).values.sum(-1)
    is_hidden = torch.ones_like(of_groups, dtype=bool).scatter(1, _best(of_groups, k_group), False)
    chosen = _best(biased.masked_fill(is_hidden[..., None], -torch.inf).flatten(1), k)
    weights = scores.gather(1, chosen)
    if norm_type or given.get("renorm"):  # the documents know no renorm, but vllm-ascend passes it
        weights = weights / (weights.sum(-1, keepdim=True) + given.get("eps", 1e-20))
    return (weights * given.get("routed_scaling_factor", 1.0)).to(x.dtype), chosen.int(), scores


def init_routing(x, experts, *, active_expert_range, expert_tokens_num_type, expert_num, **given):
    from_a2()  # a 310P has it too, but gives running totals where counts are asked for
    require(experts.dtype == torch.int32 and len(experts) == len(x), "int32 experts for each row")
    require(
        x.ndim == experts.ndim == 2 and given["expert_tokens_num_flag"], "2-D input, and counts"
    )
    is_plain = given.get("quant_mode", -1) == -1 and not given.get("row_idx_type")
    require(expert_tokens_num_type == 1 and is_plain, "in the mock, plain counts")
    (first, last), flat = active_expert_range, experts.flatten().long()
    require(0 <= first < last <= expert_num <= 10240, "at most 10240 experts")
    require(flat.max() < expert_num, "experts that exist")
    is_here = (first <= flat) & (flat < last)
    order = flat.masked_fill(~is_here, last).argsort(stable=True)
    places = order.argsort().masked_fill(~is_here, -1)
    counts = (flat[is_here] - first).bincount(minlength=last - first)
    return x[order // experts.shape[1]], places.int(), counts, torch.zeros(len(flat))


def finalize_routing(rows, skip1, skip2, bias, scales, places, experts, drop_pad_mode=0, k=1):
    alike(*(each for each in (rows, skip1, skip2, scales) if each is not None)), from_a2()
    require(bias is None and drop_pad_mode in (0, 2), "in the mock, no bias and no dropping")
    require(skip1 is not None or skip2 is None, "the first skip before the second")
    require(rows.ndim == scales.ndim == 2 and len(rows) == scales.numel(), "a scale for each row")
    require(places.dtype == torch.int32 and places.shape == rows.shape[:1], "an int32 for each row")
    require(0 <= places.min() <= places.max() < len(rows), "places among the rows")
    by_token = places.view(scales.shape) if drop_pad_mode else places.view(scales.shape[::-1]).T
    total = (rows[by_token.long()].float() * scales[..., None]).sum(1)
    for skip in (each for each in (skip1, skip2) if each is not None):
        require(skip.shape == total.shape, "skips of the result's shape")
        total = total + skip
    return total.to(rows.dtype)


def unpermute(rows, places, probs):
    gathered = rows[places.long()].view(*probs.shape, -1).float()
    return (gathered * probs[..., None]).sum(1).to(rows.dtype)


def grouped_matmul(xs, weights, *, group_list, split_item, group_type, group_list_type=0, **more):
    [x], [stack] = xs, weights
    alike(x, stack), from_a2()
    require((split_item, group_type, group_list.dtype) == (2, 0, torch.int64), "groups of rows")
    require(x.ndim == 2 and x.shape[1] == stack.shape[1], "rows of the weights' depth")
    require(max(stack.shape[1:]) < 65536 and x.stride(1) == 1, "plain rows, of under 65536")
    require(group_list_type < len(stack) <= 1024, "at most 1024 groups, and counts for several")
    ends = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    require(len(ends) == len(stack) and ends[-1] <= len(x), "an end for each group")
    require(group_list_type or ends[-1] == len(x), "the last end is the number of rows")
    *groups, unrouted = x.float().tensor_split(ends)
    products = [rows @ w.float() for rows, w in zip(groups, stack, strict=True) if len(rows)]
    return [torch.cat([*products, unrouted.new_zeros(len(unrouted), stack.shape[2])]).to(x.dtype)]


KERNELS = {
    "npu_moe_gating_top_k": gating_top_k,
    "npu_moe_gating_top_k_softmax": gating_top_k_softmax,
    "npu_moe_init_routing_v2": init_routing,
    "npu_moe_finalize_routing": finalize_routing,
    "npu_moe_token_unpermute": unpermute,
    "_npu_moe_token_unpermute": lambda rows, *rest: (unpermute(rows, *rest), rows.clone()),
    "npu_grouped_matmul": grouped_matmul,
}
