"""Attention of one new token a sequence over a paged cache."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_backend.kernels import attention_limits
from graph_backend.kernels.library import Limits, NpuKernel, define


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
    """Gathers each cache as [batch, positions, width], and says which positions are hidden.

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
    """Does what `live_rows` does inside a device's graph, by reading all of `max_model_len`."""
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

    def call(query: Tensor, tables: Tensor, mask: Tensor | None, lengths: Any) -> Any:
        return (attend or torch.ops.npu.npu_fused_infer_attention_score)(
            query,
            key_cache,
            value_cache,
            atten_mask=mask,
            actual_seq_lengths_kv=lengths,
            block_table=tables,
            num_heads=heads,
            num_key_value_heads=key_cache.shape[2] // size,
            scale=scale,
            input_layout="BSH",
            block_size=block_size,
        )[0]

    by_row = query.reshape(batch, 1, heads * size).contiguous(), block_tables.int(), mask
    return in_parts(call, by_row, seq_lens, lengths, key_cache).view(batch, heads, size)


def in_parts(
    call: Callable[..., Tensor],
    by_row: Sequence[Tensor | None],
    seq_lens: Tensor,
    lengths: Any,
    cache: Tensor,
) -> Tensor:
    """Passes `by_row` and the lengths to `call`, in parts if one call cannot take all rows."""
    if lengths is None:
        lengths = known = seq_lens.tolist()
    else:
        # A graph cannot know the lengths. Its caller must not name more blocks than the cache has.
        known = [1] * len(seq_lens)
    if len(parts := attention_limits.calls(known, cache)) == 1:
        return call(*by_row, lengths)
    given = *by_row, lengths
    return torch.cat([call(*(None if g is None else g[rows] for g in given)) for rows in parts])


def paged_limits(context: int, query: Tensor, key_cache: Tensor, value_cache: Tensor) -> Limits:
    _, heads, size = query.shape
    _, block_size, width = key_cache.shape
    return {
        **attention_limits.shared(context, query, key_cache, value_cache),
        "keys and values of one size": key_cache.shape == value_cache.shape,
        "a contiguous cache": key_cache.is_contiguous() and value_cache.is_contiguous(),
        "a head size of at most 512": size <= 512,
        "at most 256 heads, and 64 for each KV head": heads <= min(256, 64 * width // size),
        "at most 65535 values in a token's keys": width <= 65535,
        "a block size that is a multiple of 16, up to 512": block_size in range(16, 513, 16),
        "fewer than 2^31 values in a layer's cache": key_cache.numel() < 2**31,
    }


def _limits(
    query: Tensor, key_cache: Tensor, value_cache: Tensor, block_tables: Tensor, *rest: object
) -> Limits:
    context = block_tables.shape[1] * key_cache.shape[1]
    return paged_limits(context, query, key_cache, value_cache)


paged_attention = define(
    "paged_attention(Tensor query, Tensor key_cache, Tensor value_cache, Tensor block_tables, "
    "Tensor seq_lens, float scale, int window=0) -> Tensor",
    reference,
    NpuKernel(
        attention_limits.OPERATOR,
        run=on_npu,
        takes=_limits,
        sample=lambda random, size: (
            *(random(2, 4, size), random(2, 128, 2 * size), random(2, 128, 2 * size)),
            *(torch.tensor([[1], [0]], dtype=torch.int32), torch.tensor([3, 20]), 0.1),
        ),
    ),
    shape=empty_output,
    static_reference=_static,
)
