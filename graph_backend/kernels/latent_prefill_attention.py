"""`prefill_attention` over a latent cache.

The context is expanded to keys and values: with many queries, absorbing takes three times the work.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from graph_backend.kernels import attention_limits
from graph_backend.kernels.attention_limits import MOST_PACKED_TOKENS, MOST_SEQUENCES
from graph_backend.kernels.library import Limits, NpuKernel, define
from graph_backend.kernels.prefill_attention import CAUSAL_MODE, attend, causal_mask

# Heads take turns, so that a long context needs no more memory than a short one: about 200 MB.
_EXPANDED_AT_ONCE = 2**18  # tokens times heads


def _attend(
    query: Tensor,  # [tokens, heads, key_size]
    query_rope: Tensor,  # [tokens, heads, rope_size]
    keys: Tensor,  # [context, heads, key_size]
    key_rope: Tensor,  # [context, heads, rope_size]
    values: Tensor,  # [context, heads, value_size]
    query_ends: Sequence[int],
    key_ends: Sequence[int],
    scale: float,
    window: int,
) -> Tensor:
    query, keys = torch.cat([query, query_rope], 2), torch.cat([keys, key_rope], 2)
    value_size = values.shape[2]
    # For values of another size than the keys, torch would hold all scores at once.
    values = torch.nn.functional.pad(values, (0, max(keys.shape[2] - value_size, 0)))
    sequences = zip(
        query.tensor_split(query_ends[:-1]),
        keys.tensor_split(key_ends[:-1]),
        values.tensor_split(key_ends[:-1]),
        strict=True,
    )
    return torch.cat([attend(*each, scale, window)[..., :value_size] for each in sequences])


def _attend_on_npu(
    query: Tensor,
    query_rope: Tensor,
    keys: Tensor,
    key_rope: Tensor,
    values: Tensor,
    query_ends: Sequence[int],
    key_ends: Sequence[int],
    scale: float,
    window: int,
) -> Tensor:
    output: Tensor = torch.ops.npu.npu_fused_infer_attention_score(
        *(each.contiguous() for each in (query, keys, values)),
        query_rope=query_rope.contiguous(),
        key_rope=key_rope.contiguous(),
        atten_mask=causal_mask(query.device),
        actual_seq_lengths=query_ends,
        actual_seq_lengths_kv=key_ends,
        num_heads=query.shape[1],
        num_key_value_heads=query.shape[1],
        scale=scale,
        input_layout="TND",
        sparse_mode=CAUSAL_MODE,
    )[0]
    return output


def reference(
    query: Tensor,  # [tokens, heads, key_size]
    query_rope: Tensor,  # [tokens, heads, rope_size]
    key_up: Tensor,  # [heads, rank, key_size]
    value_up: Tensor,  # [heads, value_size, rank]
    rope_cache: Tensor,  # [blocks, block_size, 1, rope_size], the new tokens included
    latent_cache: Tensor,  # [blocks, block_size, 1, rank]
    block_tables: Tensor,  # [sequences, blocks of the longest possible sequence]
    seq_lens: Tensor,  # [sequences], the new tokens included
    query_ends: Tensor,  # [sequences]: where each one's new tokens end in `query`
    scale: float,
    window: int = 0,  # attend to this many last tokens; 0 means all
    *,
    attention: Callable[..., Tensor] = _attend,
) -> Tensor:  # [tokens, heads, value_size]
    lengths = seq_lens.tolist()
    ends = query_ends.tolist(), list(itertools.accumulate(lengths))
    ropes, latents = (_packed(each, block_tables, lengths) for each in (rope_cache, latent_cache))
    outputs, step = [], max(_EXPANDED_AT_ONCE // len(latents), 1)
    for first in range(0, query.shape[1], step):
        heads = slice(first, first + step)
        keys = torch.einsum("tr,hrd->thd", latents, key_up[heads])
        values = torch.einsum("tr,hdr->thd", latents, value_up[heads])
        key_rope = ropes[:, None].expand(-1, keys.shape[1], -1)
        queries = query[:, heads], query_rope[:, heads]
        outputs.append(attention(*queries, keys, key_rope, values, *ends, scale, window))
    return torch.cat(outputs, 1).contiguous()


def _packed(cache: Tensor, block_tables: Tensor, lengths: Sequence[int]) -> Tensor:
    """The sequences' rows, one after another."""
    block_size, size = cache.shape[1], cache.shape[3]
    rows = [
        cache.index_select(0, table[: -(-length // block_size)]).view(-1, size)[:length]
        for table, length in zip(block_tables, lengths, strict=True)
    ]
    return torch.cat(rows)


def _shape(
    query: Tensor, query_rope: Tensor, key_up: Tensor, value_up: Tensor, *rest: object
) -> Tensor:
    return query.new_empty(*query.shape[:2], value_up.shape[1])


def _limits(
    query: Tensor,
    query_rope: Tensor,
    key_up: Tensor,
    value_up: Tensor,
    rope_cache: Tensor,
    latent_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    query_ends: Tensor,
    scale: float,
    window: int = 0,
) -> Limits:
    sizes = query.shape[2], value_up.shape[1], query_rope.shape[2]
    lengths = seq_lens.tolist()
    return {
        **attention_limits.shared(max(lengths), query, query_rope, rope_cache, latent_cache),
        "a qk_nope_head_dim and v_head_dim of 128, and a qk_rope_head_dim of 64": (
            sizes == (128, 128, 64)
        ),
        "at most 256 heads": query.shape[1] <= 256,
        f"at most {MOST_SEQUENCES} prompts at once": len(lengths) <= MOST_SEQUENCES,
        f"at most {MOST_PACKED_TOKENS} tokens at once": sum(lengths) <= MOST_PACKED_TOKENS,
        "latents with no sliding window": not window,
    }


latent_prefill_attention = define(
    "latent_prefill_attention(Tensor query, Tensor query_rope, Tensor key_up, Tensor value_up, "
    "Tensor rope_cache, Tensor latent_cache, Tensor block_tables, Tensor seq_lens, "
    "Tensor query_ends, float scale, int window=0) -> Tensor",
    reference,
    NpuKernel(
        attention_limits.OPERATOR,
        run=lambda *arguments: reference(*arguments, attention=_attend_on_npu),
        takes=_limits,
        sample=lambda random, size: (
            *(random(7, 2, size), random(7, 2, 64)),
            *(random(2, 16, size) / 4, random(2, size, 16) / 4),
            *(random(2, 32, 1, 64), random(2, 32, 1, 16)),
            *(torch.tensor([[1], [0]], dtype=torch.int32), torch.tensor([3, 20])),
            *(torch.tensor([3, 7]), 0.1),
        ),
        sizes=(128,),
        in_graphs=False,  # as for `prefill_attention`
    ),
    shape=_shape,
)
