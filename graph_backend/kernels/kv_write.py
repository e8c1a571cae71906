"""Writing tokens' keys and values into a paged cache."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graph_backend.kernels.library import NpuKernel, define, one_float_dtype


def reference(
    key: Tensor,  # [tokens, kv_heads, key_size]
    value: Tensor,  # [tokens, kv_heads, value_size]
    key_cache: Tensor,  # [blocks, block_size, ...], with a token's keys in any shape
    value_cache: Tensor,
    slot_mapping: Tensor,  # [tokens]: block * block_size + offset
) -> None:
    slots = slot_mapping.long()
    for cache, rows in ((key_cache, key), (value_cache, value)):
        # Unlike indexing, index_copy_ refuses -1 rather than taking it for the last slot.
        _by_slot(cache).index_copy_(0, slots, rows.flatten(1))


def _by_slot(cache: Tensor) -> Tensor:
    return cache.view(cache.shape[0] * cache.shape[1], -1)


def static_reference(
    key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> None:
    for cache, rows in ((keys, key.flatten(1)), (values, value.flatten(1))):
        _by_slot(cache).scatter_(0, slots.long()[:, None].expand_as(rows), rows)


def on_npu(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    scatter: Callable[..., Any] | None = None,
) -> None:
    # Indexed as [block, offset]: through a flat view, GE would copy the whole cache.
    block_size = key_cache.shape[1]
    blocks = slots // block_size
    indices = torch.stack([blocks, slots - blocks * block_size], dim=1)
    for cache, rows in ((key_cache, key), (value_cache, value)):
        updates = rows.reshape(-1, *cache.shape[2:])
        (scatter or torch.ops.npu.npu_scatter_nd_update_)(cache, indices, updates)


paged_kv_write = define(
    "paged_kv_write(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_mapping) -> ()",
    reference,
    NpuKernel(
        "npu_scatter_nd_update_",
        run=on_npu,
        takes=lambda *arguments: one_float_dtype(*arguments[:4]),
        sample=lambda random, size: (
            *(random(2, 2, size), random(2, 2, size)),
            *(random(2, 16, 2 * size), random(2, 16, 2 * size)),
            torch.tensor([3, 20]),
        ),
        older_chips=("310P", "910"),
    ),
    shape=lambda *arguments: None,
    static_reference=static_reference,
)
