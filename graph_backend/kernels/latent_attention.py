"""A decode step of multi-head latent attention (MLA), with the up-projections absorbed.

All heads share a token's latent, which is both its value and the larger part of its key.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graph_backend.kernels import attention_limits
from graph_backend.kernels.library import Limits, NpuKernel, define
from graph_backend.kernels.paged_attention import all_rows, in_parts, live_rows


def reference(
    query: Tensor,  # [batch, heads, rank]
    query_rope: Tensor,  # [batch, heads, rope_size]
    rope_cache: Tensor,  # [blocks, block_size, 1, rope_size]
    latent_cache: Tensor,  # [blocks, block_size, 1, rank]
    block_tables: Tensor,  # [batch, blocks of the longest possible sequence]
    seq_lens: Tensor,  # [batch], the new token included
    scale: float,
    window: int = 0,  # attend to this many last tokens; 0 means all
    *,
    gather: Callable[..., tuple[list[Tensor], Tensor]] = live_rows,
) -> Tensor:  # [batch, heads, rank]
    rows, hidden = gather([rope_cache, latent_cache], block_tables, seq_lens, window)
    ropes, latents = (each.float() for each in rows)
    scores = (query.float() @ latents.mT + query_rope.float() @ ropes.mT) * scale
    weights = scores.masked_fill(hidden[:, None], -3e38).softmax(-1)
    return (weights @ latents).to(query.dtype)


def on_npu(
    query: Tensor,
    query_rope: Tensor,
    rope_cache: Tensor,
    latent_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int = 0,
    *,
    attend: Callable[..., Any] | None = None,
    lengths: Any = None,
) -> Tensor:
    """Graph compilers each have a form of the vendor's operator, and of the lengths."""
    batch, heads, rank = query.shape
    blocks, block_size = latent_cache.shape[:2]
    latents = latent_cache.view(blocks, 1, block_size, rank)

    def call(query: Tensor, query_rope: Tensor, tables: Tensor, lengths: Any) -> Any:
        return (attend or torch.ops.npu.npu_fused_infer_attention_score)(
            query,
            latents,
            latents,
            query_rope=query_rope,
            key_rope=rope_cache.view(blocks, 1, block_size, -1),
            actual_seq_lengths_kv=lengths,
            block_table=tables,
            num_heads=heads,
            num_key_value_heads=1,
            scale=scale,
            input_layout="BNSD",
            block_size=block_size,
        )[0]

    queries = (each.contiguous().view(batch, heads, 1, -1) for each in (query, query_rope))
    by_row = *queries, block_tables.int()
    return in_parts(call, by_row, seq_lens, lengths, latent_cache).view(batch, heads, rank)


def _limits(
    query: Tensor,
    query_rope: Tensor,
    rope_cache: Tensor,
    latent_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    scale: float,
    window: int = 0,
) -> Limits:
    (_, heads, rank), block_size = query.shape, latent_cache.shape[1]
    context = block_tables.shape[1] * block_size
    return {
        **attention_limits.shared(context, query, query_rope, rope_cache, latent_cache),
        "a contiguous cache": rope_cache.is_contiguous() and latent_cache.is_contiguous(),
        "a kv_lora_rank of 512 and a qk_rope_head_dim of 64": (
            (rank, query_rope.shape[2]) == (512, 64)
        ),
        "a number of heads that is a power of 2, up to 128": heads in [2**n for n in range(8)],
        "a block size that is a multiple of 16, up to 1024": block_size in range(16, 1025, 16),
        "fewer than 2^31 values in a layer's cache": latent_cache.numel() < 2**31,
        "latents with no sliding window": not window,
    }


latent_attention = define(
    "latent_attention(Tensor query, Tensor query_rope, Tensor rope_cache, Tensor latent_cache, "
    "Tensor block_tables, Tensor seq_lens, float scale, int window=0) -> Tensor",
    reference,
    NpuKernel(
        attention_limits.OPERATOR,
        run=on_npu,
        takes=_limits,
        sample=lambda random, size: (
            *(random(2, 16, size), random(2, 16, 64)),
            *(random(2, 128, 1, 64), random(2, 128, 1, size)),
            *(torch.tensor([[1], [0]], dtype=torch.int32), torch.tensor([3, 20]), 0.1),
        ),
        sizes=(512,),
    ),
    shape=lambda query, *rest: query.new_empty(query.shape),
    static_reference=lambda *arguments: reference(*arguments, gather=all_rows),
)
