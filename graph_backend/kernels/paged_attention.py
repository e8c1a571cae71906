"""Attention of one new token a sequence over a paged cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_backend.kernels.library import HALVES, NpuKernel, define, first_broken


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
    kv_heads = key_cache.shape[2] // key_size
    rows, hidden = live_rows([key_cache, value_cache], block_tables, seq_lens, window)
    keys, values = (each.unflatten(2, (kv_heads, -1)).transpose(1, 2) for each in rows)
    grouped = query.reshape(batch, kv_heads, heads // kv_heads, key_size)
    output = torch.nn.functional.scaled_dot_product_attention(
        grouped, keys, values, ~hidden[:, None, None], scale=scale
    )
    return output.reshape(batch, heads, -1).contiguous()


def live_rows(
    caches: Sequence[Tensor], block_tables: Tensor, seq_lens: Tensor, window: int
) -> tuple[list[Tensor], Tensor]:
    """Each cache as [batch, positions, width], and which of those positions are hidden.

    Only the blocks in use are read, so the cost follows the context and not the table's width.
    """
    block_size, lengths = caches[0].shape[1], seq_lens.tolist()
    first = max(min(lengths) - window, 0) // block_size if window else 0
    last = -(-max(lengths) // block_size)
    blocks = block_tables[:, first:last].flatten()
    positions = torch.arange(first * block_size, last * block_size, device=blocks.device)
    hidden = _hidden(positions, seq_lens, window)
    unused = hidden.flatten().nonzero().flatten()
    rows = [cache.index_select(0, blocks).flatten(0, 1) for cache in caches]
    # A mask alone would let a stale NaN through.
    return [each.index_fill_(0, unused, 0).view(*hidden.shape, -1) for each in rows], hidden


def all_rows(
    caches: Sequence[Tensor], block_tables: Tensor, seq_lens: Tensor, window: int
) -> tuple[list[Tensor], Tensor]:
    """For a device's graph. It reads every block of the table, so all of `max_model_len`."""
    positions = torch.arange(block_tables.shape[1] * caches[0].shape[1], device=caches[0].device)
    hidden = _hidden(positions, seq_lens, window)
    rows = [each.index_select(0, block_tables.flatten()).view(*hidden.shape, -1) for each in caches]
    return [each.masked_fill(hidden[:, :, None], 0) for each in rows], hidden


def empty_output(query: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: object) -> Tensor:
    batch, heads, key_size = query.shape
    return query.new_empty(batch, heads, value_cache.shape[2] * key_size // key_cache.shape[2])


def _hidden(positions: Tensor, seq_lens: Tensor, window: int) -> Tensor:  # [batch, positions]
    ends = seq_lens.to(positions.device)[:, None]
    ahead = positions >= ends
    return ahead.logical_or(positions < ends - window) if window else ahead


def _static(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int = 0,
) -> Tensor:
    batch, heads, key_size = query.shape
    kv_heads = key_cache.shape[2] // key_size
    rows, hidden = all_rows([key_cache, value_cache], block_tables, seq_lens, window)
    keys, values = (each.unflatten(2, (kv_heads, -1)).transpose(1, 2).float() for each in rows)
    grouped = query.reshape(batch, kv_heads, heads // kv_heads, key_size).float()
    scores = grouped @ keys.transpose(2, 3) * scale
    weights = scores.masked_fill(hidden[:, None, None], -3e38).softmax(-1)
    output: Tensor = weights @ values
    return output.to(query.dtype).reshape(batch, heads, -1)


def on_npu(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int = 0,
    *,
    attend: Callable[..., Any] | None = None,
    lengths: Any = None,
) -> Tensor:
    """Graph compilers each have a form of the vendor's operator, and of the lengths."""
    batch, heads, size = query.shape
    block_size, mask = key_cache.shape[1], None
    if 0 < window < (width := block_tables.shape[1] * block_size):
        mask = _hidden(torch.arange(width, device=query.device), seq_lens, window)[:, None, None]
    output: Tensor = (attend or torch.ops.npu.npu_fused_infer_attention_score)(
        query.reshape(batch, 1, heads * size),
        key_cache,
        value_cache,
        atten_mask=mask,
        actual_seq_lengths_kv=seq_lens.tolist() if lengths is None else lengths,
        block_table=block_tables.int(),
        num_heads=heads,
        num_key_value_heads=key_cache.shape[2] // size,
        scale=scale,
        input_layout="BSH",
        block_size=block_size,
    )[0]
    return output.view(batch, heads, size)


def npu_limits(query: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: object) -> str | None:
    _, heads, size = query.shape
    _, block_size, width = key_cache.shape
    limits = {
        "float16 or bfloat16": query.dtype in HALVES,
        "keys and values of one size": key_cache.shape == value_cache.shape,
        "a head size of at most 512": size <= 512,
        "at most 256 heads, and 64 for each KV head": heads <= min(256, 64 * width // size),
        "at most 65535 values in a token's keys": width <= 65535,
        "a block size that is a multiple of 16, up to 512": block_size in range(16, 513, 16),
        "fewer than 2^31 values in a layer's cache": key_cache.numel() < 2**31,
    }
    return first_broken("npu_fused_infer_attention_score", limits)


paged_attention = define(
    "paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_tables, "
    "Tensor seq_lens, float scale, int window=0) -> Tensor",
    reference,
    NpuKernel(
        "npu_fused_infer_attention_score",
        run=on_npu,
        limits=npu_limits,
        sample=lambda random, size: (
            *(random(2, 4, size), random(2, 128, 2 * size), random(2, 128, 2 * size)),
            *(torch.tensor([[1], [0]], dtype=torch.int32), torch.tensor([3, 20]), 0.1),
        ),
    ),
    shape=empty_output,
    static_reference=_static,
)
