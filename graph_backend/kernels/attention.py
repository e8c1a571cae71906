"""`scaled_dot_product_attention` with no dropout, kept whole in traces for an NPU.

torch-npu's own version takes the batch size as a plain number, so each size would need a trace.
It still chooses the kernel, once the sizes are fixed.
"""

from typing import Any

import torch
from torch import Tensor

from graph_backend.kernels.library import define


def reference(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    ).contiguous()


def _shape(query: Tensor, key: Tensor, value: Tensor, *rest: object) -> Tensor:
    # Heads may be fewer in the keys, and any other dimension may be broadcast.
    leading = torch.broadcast_shapes(*(each.shape[:-3] for each in (query, key, value)))
    heads = torch.sym_max(query.shape[-3], key.shape[-3])
    return query.new_empty(*leading, heads, query.shape[-2], value.shape[-1])


attention = define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool is_causal, "
    "float? scale, bool enable_gqa) -> Tensor",
    reference,
    shape=_shape,
)


def in_place_of_sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if dropout_p or min(query.ndim, key.ndim, value.ndim) < 3 or query.device.type != "npu":
        return NotImplemented
    return attention(query, key, value, attn_mask, is_causal, scale, enable_gqa)
