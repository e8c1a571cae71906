"""Kernels for the operators that vllm-ascend's models use beside those of `operators`."""

import torch

from mock_cann.limits import alike, dtype_of, require


def packed_attention(query, key, value, **given):
    """The layout TND: the queries of all sequences, one after another."""
    alike(query, key, value)
    require(query.dtype != torch.float32, "float16 or bfloat16")
    ends, table = given["actual_seq_lengths"], given.get("block_table")
    require(ends[-1] == len(query), "the last query length is the number of tokens")
    require(len(ends) == len(given["actual_seq_lengths_kv"]), "two lengths for each sequence")
    mode, mask = given.get("sparse_mode", 0), given.get("atten_mask")
    is_causal = mode == 3 and mask.shape == (2048, 2048)
    require(is_causal or (mode, mask) == (0, None), "in the mock, no mask or the causal one")
    heads, size = query.shape[1:]
    kv_heads = given.get("num_key_value_heads") or heads
    scale = given.get("scale", 1.0)
    output, start, kv_start = torch.zeros_like(query), 0, 0
    for row, (end, kv_end) in enumerate(zip(ends, given["actual_seq_lengths_kv"], strict=True)):
        if table is None:
            rows = [each[kv_start:kv_end] for each in (key, value)]
        else:
            blocks = table[row, : -(-kv_end // given["block_size"])].long() if kv_end else []
            rows = [each[blocks].reshape(-1, kv_heads, size)[:kv_end] for each in (key, value)]
        keys, values = (each.float().repeat_interleave(heads // kv_heads, 1) for each in rows)
        scores = torch.einsum("qhd,thd->hqt", query[start:end].float(), keys) * scale
        hidden = torch.ones(scores.shape[1:], dtype=torch.bool).triu(len(keys) - (end - start) + 1)
        weights = scores.masked_fill(hidden & is_causal, -torch.inf).softmax(-1).nan_to_num(0)
        output[start:end] = torch.einsum("hqt,thd->qhd", weights, values)
        start, kv_start = end, kv_end
    return output, query.new_empty(0).float()


def scatter_pa_kv_cache(key, value, key_cache, value_cache, slots, *, cache_mode):
    alike(key, value, key_cache, value_cache)
    require(cache_mode == "Norm" and len(slots) == len(key), "a slot for each token")
    is_real, block = slots >= 0, key_cache.shape[1]
    places = slots[is_real].long()
    for rows, cache in ((key, key_cache), (value, value_cache)):
        cache[places // block, places % block] = rows[is_real]


def top_k_top_p(logits, p=None, k=None):
    values, order = logits.float().sort(-1)
    if k is not None:
        least = values.gather(1, (values.shape[1] - k.long())[:, None])
        values = values.masked_fill(values < least, -torch.inf)
    if p is not None:
        dropped = values.softmax(-1).cumsum(-1) <= 1 - p[:, None]
        dropped[:, -1] = False
        values = values.masked_fill(dropped, -torch.inf)
    return values.scatter(1, order, values).to(logits.dtype)


def gating_top_k(x, k, *, norm_type=0, renorm=0, routed_scaling_factor=1.0, **given):
    require(given.get("group_count", 1) == 1, "in the mock, one group of experts")
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    bias = given.get("bias")
    chosen = (scores if bias is None else scores + bias).topk(k).indices
    weights = scores.gather(1, chosen)
    if norm_type or renorm:
        weights = weights / (weights.sum(-1, keepdim=True) + given.get("eps", 1e-20))
    return (weights * routed_scaling_factor).to(x.dtype), chosen.int(), scores


def init_routing(x, experts, *, active_expert_range, expert_tokens_num_type, **given):
    require(experts.dtype == torch.int32 and len(experts) == len(x), "int32 experts for each row")
    require(expert_tokens_num_type == 1 and "quant_mode" not in given, "in the mock, plain counts")
    (first, last), flat = active_expert_range, experts.flatten().long()
    is_here = (first <= flat) & (flat < last)
    order = flat.masked_fill(~is_here, last).argsort(stable=True)
    places = order.argsort().masked_fill(~is_here, -1)
    counts = (flat[is_here] - first).bincount(minlength=last - first)
    return x[order // experts.shape[1]], places.int(), counts, torch.zeros(len(flat))


def unpermute(rows, places, probs):
    gathered = rows[places.long()].view(*probs.shape, -1).float()
    return (gathered * probs[..., None]).sum(1).to(rows.dtype)


def dynamic_quant(x, *, dst_type=1):
    alike(x)
    require(dtype_of(dst_type) == torch.int8, "int8 on A2")
    scale = x.float().abs().amax(-1) / 127
    return (x / scale[..., None]).nan_to_num(0).round().to(torch.int8), scale


def quantize(x, scales, zero_points, dtype, axis=1, div_mode=True):
    scaled = x.float() / scales if div_mode else x.float() * scales
    shifted = scaled if zero_points is None else scaled + zero_points
    return shifted.round().clamp(-128, 127).to(torch.int8)


def add_rms_norm_quant(x1, x2, gamma, scales, zero_points, *rest, epsilon=1e-6, div_mode=True):
    normalised, _, total = torch.ops.mock_cann.npu_add_rms_norm(x1, x2, gamma, epsilon)
    quantised = quantize(normalised, scales, zero_points, torch.int8, div_mode=div_mode)
    return quantised, quantised.clone(), total


def add_rms_norm_dynamic_quant(x1, x2, gamma, *, epsilon=1e-6, **given):
    normalised, _, total = torch.ops.mock_cann.npu_add_rms_norm(x1, x2, gamma, epsilon)
    quantised, scale = dynamic_quant(normalised)
    return quantised, quantised.new_empty(0), total, scale, scale.new_empty(0)


def quant_matmul(x, weight, scale, *, output_dtype, pertoken_scale=None, bias=None):
    require(x.dtype == weight.dtype == torch.int8, "int8 operands")
    require(scale.is_floating_point(), "in the mock, a scale that is not packed")
    total = x.double() @ weight.double()
    is_integer_bias = bias is not None and not bias.is_floating_point()
    total = (total + bias if is_integer_bias else total) * scale
    if pertoken_scale is not None:
        total = total * pertoken_scale[..., None]
    if bias is not None and not is_integer_bias:
        total = total + bias
    return total.to(dtype_of(output_dtype))


KERNELS = {
    "npu_scatter_pa_kv_cache": scatter_pa_kv_cache,
    "npu_top_k_top_p": top_k_top_p,
    "npu_moe_gating_top_k": gating_top_k,
    "npu_moe_init_routing_v2": init_routing,
    "npu_moe_token_unpermute": unpermute,
    "_npu_moe_token_unpermute": lambda rows, *rest: (unpermute(rows, *rest), rows.clone()),
    "npu_dynamic_quant": dynamic_quant,
    "npu_quantize": quantize,
    "npu_add_rms_norm_quant": add_rms_norm_quant,
    "npu_add_rms_norm_dynamic_quant": add_rms_norm_dynamic_quant,
    "npu_quant_matmul": quant_matmul,
}
