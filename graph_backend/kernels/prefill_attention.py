"""Causal attention of several sequences' new tokens, packed together, over a paged cache."""

import functools

import torch
from torch import Tensor

from graph_backend._log import warn_once
from graph_backend.kernels.library import NpuKernel, define, first_broken
from graph_backend.kernels.paged_attention import empty_output
from graph_backend.kernels.paged_attention import npu_limits as decode_limits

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
    _, heads, size = query.shape
    lengths = seq_lens.tolist()
    if 0 < window < max(lengths):
        warn_once("using the slower reference kernel for prompts longer than the sliding window")
        given = query, key_cache, value_cache, block_tables, seq_lens, query_ends
        return reference(*given, scale, window)
    output: Tensor = torch.ops.npu.npu_fused_infer_attention_score(
        query.contiguous(),
        key_cache,
        value_cache,
        atten_mask=causal_mask(query.device),
        actual_seq_lengths=query_ends.tolist(),
        actual_seq_lengths_kv=lengths,
        block_table=block_tables.int(),
        num_heads=heads,
        num_key_value_heads=key_cache.shape[2] // size,
        scale=scale,
        input_layout="TND",
        block_size=key_cache.shape[1],
        sparse_mode=CAUSAL_MODE,
    )[0]
    return output


def _limits(query: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: object) -> str | None:
    limits = {"blocks of a multiple of 128 tokens in a prefill": key_cache.shape[1] % 128 == 0}
    name = "npu_fused_infer_attention_score"
    return decode_limits(query, key_cache, value_cache) or first_broken(name, limits)


prefill_attention = define(
    "prefill_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_tables, "
    "Tensor seq_lens, Tensor query_ends, float scale, int window=0) -> Tensor",
    reference,
    NpuKernel(
        "npu_fused_infer_attention_score",
        run=_on_npu,
        limits=_limits,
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
