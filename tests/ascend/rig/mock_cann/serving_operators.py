"""Kernels for the operators that vllm-ascend's models use beside those of `operators`."""

import torch

from mock_cann import mla_operators
from mock_cann.limits import alike, contiguous, dtype_of, from_a2, paged, require

# Off under vllm-ascend, whose own calls have any head size and share blocks.
holds_packed_limits = True


def _packed_limits(query, key, value, given):
    contiguous(query, key, value)
    (tokens, heads, size), lengths = query.shape, given["actual_seq_lengths_kv"]
    require(size in (64, 128, 192), "packed heads of 64, 128 or 192")
    require(heads <= 256 and heads <= 64 * (given.get("num_key_value_heads") or heads), "heads")
    if (table := given.get("block_table")) is None:
        tokens = max(tokens, len(key))
        longest = max(end - start for start, end in zip([0, *lengths], lengths, strict=False))
        require(longest <= 262144, "a context of at most 262144")
    else:
        require(given["block_size"] in range(128, 513, 128), "blocks of 128, 256, 384 or 512")
        require(key.shape == value.shape and key[0, 0].numel() <= 65535, "cache shape")
        paged(key, table, lengths, given["block_size"])
    require(tokens <= 2**20, "at most 1048576 packed tokens")


def packed_attention(query, key, value, **given):
    """The layout TND: the queries of all sequences, one after another."""
    if holds_packed_limits:
        _packed_limits(query, key, value, given)
    ends, table = given["actual_seq_lengths"], given.get("block_table")
    require(ends[-1] == len(query), "the last query length is the number of tokens")
    require(len(ends) == len(given["actual_seq_lengths_kv"]), "two lengths for each sequence")
    mode, mask = given.get("sparse_mode", 0), given.get("atten_mask")
    is_causal = mode == 3 and mask.shape == (2048, 2048)
    require(is_causal or (mode, mask) == (0, None), "in the mock, no mask or the causal one")
    require(len(ends) <= 4096, "at most 4096 sequences")
    output = torch.zeros_like(query)
    if "query_rope" in given:
        require(table is None, "in the mock, rotary parts only beside packed keys")
        ropes = given["query_rope"], given["key_rope"]
        query, key = mla_operators.with_rope_joined(query, key, value, *ropes)
    heads, size = query.shape[1:]
    kv_heads = given.get("num_key_value_heads") or heads
    scale = given.get("scale", 1.0)
    start = kv_start = 0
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
    alike(logits, *[p] * (p is not None)), from_a2()
    require(logits.ndim == 2 and not (p is None and k is None), "2-D logits, and a p or a k")
    require(all(t is None or t.shape == logits.shape[:1] for t in (p, k)), "one for each row")
    if k is not None:
        is_in_range = 1 <= k.min() <= k.max() <= min(1024, logits.shape[1])
        require(k.dtype == torch.int32 and is_in_range, "an int32 k from 1 to 1024")
    values, order = logits.float().sort(-1)
    if k is not None:
        least = values.gather(1, (values.shape[1] - k.long())[:, None])
        values = values.masked_fill(values < least, -torch.inf)
    if p is not None:
        dropped = values.softmax(-1).cumsum(-1) <= 1 - p[:, None]
        dropped[:, -1] = False
        values = values.masked_fill(dropped, -torch.inf)
    return values.scatter(1, order, values).to(logits.dtype)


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
    "npu_dynamic_quant": dynamic_quant,
    "npu_quantize": quantize,
    "npu_add_rms_norm_quant": add_rms_norm_quant,
    "npu_add_rms_norm_dynamic_quant": add_rms_norm_dynamic_quant,
    "npu_quant_matmul": quant_matmul,
}
