"""From a projection's output into a latent cache: the latent's norm, the key's rotary embedding
and both writes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graph_backend.kernels import kv_write
from graph_backend.kernels.interleaved_rotary import for_each_half
from graph_backend.kernels.interleaved_rotary import reference as rotated
from graph_backend.kernels.library import Limits, NpuKernel, define, one_half_dtype
from graph_backend.kernels.rms_norm import reference as normalised

_NO_SLOT = -1


def reference(
    kv: Tensor,  # [tokens, 1, 1, rank + rope_size]
    weight: Tensor,  # [rank]
    epsilon: float,
    cos: Tensor,  # [tokens, 1, 1, rope_size / 2]
    sin: Tensor,
    rope_cache: Tensor,  # [blocks, block_size, 1, rope_size]
    latent_cache: Tensor,  # [blocks, block_size, 1, rank]
    slot_mapping: Tensor,  # [tokens]
    *,
    write: Callable[..., None] = kv_write.reference,
) -> None:
    latent, rope = kv.split([latent_cache.shape[3], rope_cache.shape[3]], -1)
    rows = rotated(rope, cos, sin), normalised(latent, weight, epsilon)
    write(*rows, rope_cache, latent_cache, slot_mapping)


def on_npu(
    kv: Tensor,
    weight: Tensor,
    epsilon: float,
    cos: Tensor,
    sin: Tensor,
    rope_cache: Tensor,
    latent_cache: Tensor,
    slots: Tensor,
    write: Callable[..., Any] | None = None,
) -> None:
    # Padding repeats a row, and the vendor leaves undefined what a repeated slot does.
    rows = torch.arange(len(slots), device=slots.device)
    is_repeated = (slots[:, None] == slots).logical_and(rows[:, None] > rows).any(1)
    (write or torch.ops.npu.npu_kv_rmsnorm_rope_cache_v2)(
        kv.contiguous(),
        weight,
        for_each_half(cos, kv.dtype),
        for_each_half(sin, kv.dtype),
        slots.long().masked_fill(is_repeated, _NO_SLOT),
        rope_cache,
        latent_cache,
        epsilon=epsilon,
        cache_mode="PA",
    )


def _limits(
    kv: Tensor,
    weight: Tensor,
    epsilon: float,
    cos: Tensor,
    sin: Tensor,
    rope_cache: Tensor,
    latent_cache: Tensor,
    slots: Tensor,
) -> Limits:
    return {
        **one_half_dtype(kv, weight, rope_cache, latent_cache),
        "a latent of 512 and a rotary key of 64": (
            (latent_cache.shape[2:], rope_cache.shape[2:]) == ((1, 512), (1, 64))
        ),
        "no more rows than blocks": len(kv) <= len(latent_cache),
    }


def _sample(random: Callable[..., Tensor], size: int) -> tuple[Any, ...]:
    padded = [0, 1, 1, 1]
    cos, sin = (random(2, 1, 1, 32).sin()[padded] for _ in range(2))
    caches = random(4, 16, 1, 64), random(4, 16, 1, size - 64)
    slots = torch.tensor([3, 20])[padded]
    return random(2, 1, 1, size)[padded], random(size - 64), 1e-6, cos, sin, *caches, slots


NPU = NpuKernel("npu_kv_rmsnorm_rope_cache_v2", on_npu, _limits, _sample, sizes=(576,))
latent_kv_write = define(
    "latent_kv_write(Tensor kv, Tensor weight, float epsilon, Tensor cos, Tensor sin, "
    "Tensor(a!) rope_cache, Tensor(b!) latent_cache, Tensor slot_mapping) -> ()",
    reference,
    NPU,
    shape=lambda *arguments: None,
    static_reference=functools.partial(reference, write=kv_write.static_reference),
)
