"""Attention of one new token a sequence over a paged cache."""

import torch
from torch import Tensor

from graph_backend.kernels.library import define


def reference(
    query: Tensor,  # [batch, heads, key_size]
    key_cache: Tensor,  # [blocks, block_size, kv_heads * key_size]
    value_cache: Tensor,  # [blocks, block_size, kv_heads * value_size]
    block_tables: Tensor,  # [batch, blocks of the longest possible sequence]
    seq_lens: Tensor,  # [batch], the new token included
    scale: float,
    window: int = 0,  # attend to this many last tokens; 0 means all
) -> Tensor:  # [batch, heads, value_size]
    batch, heads, key_size = query.shape
    block_size, kv_heads = key_cache.shape[1], key_cache.shape[2] // key_size
    lengths = seq_lens.tolist()
    # Only the blocks in use are read, so the cost follows the context and not the table's width.
    first = max(min(lengths) - window, 0) // block_size if window else 0
    last = -(-max(lengths) // block_size)
    blocks = block_tables[:, first:last].flatten()
    positions = torch.arange(first * block_size, last * block_size, device=query.device)
    hidden = positions >= seq_lens[:, None]
    if window:
        hidden |= positions < seq_lens[:, None] - window
    unused = hidden.flatten().nonzero().flatten()

    def gather(cache: Tensor) -> Tensor:  # [batch, kv_heads, positions, size]
        rows = cache.index_select(0, blocks).flatten(0, 1)
        rows.index_fill_(0, unused, 0)  # a mask alone would let a stale NaN through
        return rows.view(batch, len(positions), kv_heads, -1).transpose(1, 2)

    grouped = query.reshape(batch, kv_heads, heads // kv_heads, key_size)
    output = torch.nn.functional.scaled_dot_product_attention(
        grouped, gather(key_cache), gather(value_cache), ~hidden[:, None, None], scale=scale
    )
    return output.reshape(batch, heads, -1).contiguous()


def _shape(query: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: object) -> Tensor:
    batch, heads, key_size = query.shape
    return query.new_empty(batch, heads, value_cache.shape[2] * key_size // key_cache.shape[2])


paged_attention = define(
    "paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_tables, "
    "Tensor seq_lens, float scale, int window=0) -> Tensor",
    reference,
    _shape,
)
