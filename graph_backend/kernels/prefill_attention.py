"""Causal attention of several sequences' new tokens, packed together, over a paged cache."""

import functools

import torch
from torch import Tensor

from graph_backend.kernels import attention_limits
from graph_backend.kernels.attention_limits import LONGEST_CONTEXT, MOST_PACKED_TOKENS
from graph_backend.kernels.library import Limits, NpuKernel, define
from graph_backend.kernels.paged_attention import empty_output, paged_limits

CAUSAL_MODE = 3  # the mask's corner is at the last query and the last key


def reference(
    query: Tensor,  # [tokens, heads, key_size]
    key_cache: Tensor,  # [blocks, block_size, kv_heads * key_size], the new tokens included
    value_cache: Tensor,  # [blocks, block_size, kv_heads * value_size]
    block_tables: Tensor,  # [sequences, blocks of the longest possible sequence]
    seq_lens: Tensor,  # [sequences], the new tokens included
    query_ends: Tensor,  # [sequences]: where each one's new tokens end in `query`
    scale: float,
    window: int = 0,  # attend to this many last tokens; 0 means all
) -> Tensor:  # [tokens, heads, value_size]
    block_size, kv_heads = key_cache.shape[1], key_cache.shape[2] // query.shape[2]
    output, start = empty_output(query, key_cache, value_cache), 0
    for table, length, end in zip(
        block_tables, seq_lens.tolist(), query_ends.tolist(), strict=True
    ):
        earlier = length - (end - start)
        first_block = max(earlier + 1 - window, 0) // block_size if window else 0
        skipped = first_block * block_size
        blocks = table[first_block : -(-length // block_size)]
        keys, values = (
            cache.index_select(0, blocks)
            .flatten(0, 1)[: length - skipped]
            .unflatten(1, (kv_heads, -1))
            for cache in (key_cache, value_cache)
        )
        output[start:end] = attend(query[start:end], keys, values, scale, window)
        start = end
    return output


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int) -> Tensor:
    """Each is [tokens, heads, size]. The queries are those of the last keys."""
    earlier, mask = len(key) - len(query), None
    if earlier or 0 < window < len(key):
        mask = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device).tril(earlier)
        mask = mask.triu(earlier + 1 - window) if window else mask
    query, key, value = (each.transpose(0, 1)[None] for each in (query, key, value))
    is_grouped = query.shape[1] > key.shape[1]
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=is_grouped
    )[0].transpose(0, 1)


@functools.cache
def causal_mask(device: torch.device) -> Tensor:
    """The vendor stretches this one to any length."""
    return torch.ones(2048, 2048, dtype=torch.int8, device="cpu").triu(1).to(device)


def _on_npu(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    query_ends: Tensor,
    scale: float,
    window: int = 0,
) -> Tensor:
    (_, heads, size), block_size = query.shape, key_cache.shape[1]
    lengths, ends = seq_lens.tolist(), [0, *query_ends.tolist()]
    tables = block_tables[:, : LONGEST_CONTEXT // block_size].int().contiguous()
    outputs: list[Tensor] = []
    for rows in attention_limits.calls(lengths, key_cache):
        start, *own_ends = ends[rows.start : rows.stop + 1]
        output, _ = torch.ops.npu.npu_fused_infer_attention_score(
            query[start : own_ends[-1]].contiguous(),
            key_cache,
            value_cache,
            atten_mask=causal_mask(query.device),
            actual_seq_lengths=[end - start for end in own_ends],
            actual_seq_lengths_kv=lengths[rows],
            block_table=tables[rows],
            num_heads=heads,
            num_key_value_heads=key_cache.shape[2] // size,
            scale=scale,
            input_layout="TND",
            block_size=block_size,
            sparse_mode=CAUSAL_MODE,
        )
        outputs.append(output)
    return torch.cat(outputs) if outputs[1:] else outputs[0]


def _limits(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    query_ends: Tensor,
    scale: float,
    window: int = 0,
) -> Limits:
    longest, block_size = max(seq_lens.tolist()), key_cache.shape[1]
    return {
        **paged_limits(longest + -longest % block_size, query, key_cache, value_cache),
        "blocks of a multiple of 128 tokens in a prefill": block_size % 128 == 0,
        "a head size of 64, 128 or 192 in a prefill": query.shape[2] in (64, 128, 192),
        f"at most {MOST_PACKED_TOKENS} tokens at once": len(query) <= MOST_PACKED_TOKENS,
        "prompts within the sliding window": not 0 < window < longest,
    }


prefill_attention = define(
    "prefill_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_tables, "
    "Tensor seq_lens, Tensor query_ends, float scale, int window=0) -> Tensor",
    reference,
    NpuKernel(
        attention_limits.OPERATOR,
        run=_on_npu,
        takes=_limits,
        sample=lambda random, size: (
            *(random(7, 4, size), random(2, 128, 2 * size), random(2, 128, 2 * size)),
            *(torch.tensor([[1], [0]], dtype=torch.int32), torch.tensor([3, 20])),
            *(torch.tensor([3, 7]), 0.1),
        ),
        # It takes its lengths as lists, and GE would compile again for each number of sequences.
        in_graphs=False,
    ),
    shape=empty_output,
)
