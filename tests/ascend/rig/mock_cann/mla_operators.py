"""Kernels for the vendor's operators for multi-head latent attention."""

import torch

from mock_cann.limits import alike, contiguous, from_a2, halves, paged, require


def interleave_rope(x, cos, sin):
    halves(x, cos, sin), contiguous(x, cos, sin), from_a2()
    require(x.ndim == 4 and x.shape[3] == 64, "4-D input with a head size of 64")
    batch, _, tokens, size = x.shape
    shapes = (batch, 1, tokens, size), (batch, 1, 1, size)
    require(cos.shape == sin.shape and cos.shape in shapes, "cos and sin with one head")
    even, odd = x[..., 0::2].float(), x[..., 1::2].float()
    return (torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin).to(x.dtype)


def kv_rmsnorm_rope_cache(kv, gamma, cos, sin, index, ropes, latents, *, cache_mode, epsilon=1e-5):
    halves(kv, gamma, ropes, latents), from_a2()
    batch, _, tokens, _ = kv.shape
    blocks, block = ropes.shape[:2]
    require((kv.shape[1::2], gamma.shape) == ((1, 576), (512,)), "one head of 512 and 64")
    require(cache_mode in ("PA", "PA_BNSD"), "in the mock, a paged cache in plain rows")
    shapes = (blocks, block, 1, 64), (blocks, block, 1, 512)
    require((ropes.shape, latents.shape) == shapes, "4-D caches with one head")
    require(blocks >= -(-tokens // block) * batch, "blocks for each row")
    require(cos.shape == (batch, 1, tokens, 64), "cos and sin for each token")
    require((index.dtype, *index.shape) == (torch.int64, batch * tokens), "an int64 for each token")
    require(-1 <= index.min() <= index.max() < blocks * block, "slots in the cache, or -1")
    slots = index[index >= 0]
    require(len(slots.unique()) == len(slots), "no slot twice")
    latent, rope = kv.split([512, 64], -1)
    scale = (latent.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    rows = interleave_rope(rope.contiguous(), cos, sin), (latent * scale * gamma).to(kv.dtype)
    for cache, written in zip((ropes, latents), rows, strict=True):
        cache[slots // block, slots % block] = written.flatten(0, 2)[index >= 0, None]
    # Without is_output_kv, these results hold nothing.
    return tuple(torch.full_like(each, torch.nan) for each in rows)


def transpose_batchmatmul(x, weight, *, perm_x1, perm_x2, perm_y):
    alike(x, weight), from_a2()
    require(x.ndim == weight.ndim == 3 and max(weight.shape) < 65536, "3-D input, under 65536")
    orders = list(perm_x2), list(perm_y)
    require(orders == ([0, 1, 2], [1, 0, 2]) and perm_x1[2] == 2, "the documented orders")
    heads, depth, columns = weight.shape
    require(depth % 16 == columns % 16 == 0, "multiples of 16")
    require(perm_x1[0] == 0 or heads * depth < 65536, "transposed rows of under 65536")
    return x.permute(*perm_x1).float().bmm(weight.float()).transpose(0, 1).to(x.dtype)


def decode_attention(query, key, value, *, query_rope, key_rope, block_table, **given):
    halves(query, key, value, query_rope, key_rope), from_a2()
    contiguous(query, key, value, query_rope, key_rope)
    (batch, heads, *rest), block = query.shape, given["block_size"]
    require(given["input_layout"] == "BNSD" and rest == [1, 512], "in the mock, one BNSD token")
    require(
        heads == given.get("num_heads", 1) in [2**n for n in range(8)], "1, 2, 4, ... or 128 heads"
    )
    require(given["num_key_value_heads"] == 1 and given.get("atten_mask") is None, "one KV head")
    require(key.shape == value.shape and key.shape[1:] == (1, block, 512), "cache shape")
    ropes = (batch, heads, 1, 64), (*key.shape[:3], 64)
    require((query_rope.shape, key_rope.shape) == ropes, "rotary parts of 64")
    require(block % 16 == 0 and block <= 1024 and batch <= 65536, "blocks, and at most 65536 rows")
    paged(key, block_table, given["actual_seq_lengths_kv"], block)
    rows = []
    for row, length in enumerate(map(int, given["actual_seq_lengths_kv"])):
        blocks = block_table[row, : -(-length // block)].long()
        keys, ropes, values = (
            c[blocks].flatten(0, 2)[:length].float() for c in (key, key_rope, value)
        )
        scores = query[row, :, 0].float() @ keys.T + query_rope[row, :, 0].float() @ ropes.T
        rows.append((scores * given["scale"]).softmax(-1) @ values)
    return torch.stack(rows).view(query.shape).to(query.dtype), query.new_empty(0).float()


def with_rope_joined(query, key, value, query_rope, key_rope):
    """The query and the key of a packed prefill."""
    halves(query, query_rope, key_rope), contiguous(query, key, value, query_rope, key_rope)
    require(query.shape[2] == key.shape[2] == value.shape[2] == 128, "with rope, heads of 128")
    ropes = (*query.shape[:2], 64), (*key.shape[:2], 64)
    require((query_rope.shape, key_rope.shape) == ropes, "rotary parts of 64")
    return torch.cat([query, query_rope], 2), torch.cat([key, key_rope], 2)


KERNELS = {
    "npu_interleave_rope": interleave_rope,
    "npu_kv_rmsnorm_rope_cache_v2": kv_rmsnorm_rope_cache,
    "npu_transpose_batchmatmul": transpose_batchmatmul,
}
