"""Paged attention inside transformers' models, through their attention interface.

Each forward pass carries a `Pass` among its keywords, so there is no global state.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from graph_backend._errors import ModelError
from graph_backend.kernels import (
    head_linear,
    latent_attention,
    latent_prefill_attention,
    paged_attention,
    paged_kv_write,
    prefill_attention,
)
from graph_backend.runner.model.kv_cache import LatentShape, LayerCache, LayerShape
from graph_backend.runner.model.latent import UpProjections
from graph_backend.runner.start.dummy_runs import PROBE_TOKENS

IMPLEMENTATION = "ascend_graph_paged"
# Keywords that reach every attention function, and do not change what it computes.
_HARMLESS = frozenset(
    {"position_ids", "cache_position", "position_embeddings", "inputs_embeds", "logits_to_keep"}
)


class _OwnMaskError(ModelError, AttributeError):
    def __init__(self) -> None:
        super().__init__("it builds an attention mask of its own")


@dataclass(frozen=True)
class _Mask:
    """Stands where a model expects its causal mask. A window of 0 means the whole context."""

    window: int

    def __getattr__(self, name: str) -> Any:
        raise _OwnMaskError


class Latents(NamedTuple):
    """Each is [batch, heads, tokens, size], and the last two have one head."""

    query: Tensor
    query_rope: Tensor
    key_rope: Tensor
    latent: Tensor


class Pass:
    """One forward pass. Layers are told apart by the order in which they attend."""

    def __init__(self) -> None:
        self.modules: list[torch.nn.Module] = []  # that have attended so far

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        """Takes [batch, heads, tokens, size], and returns [batch, tokens, heads, size]."""
        raise NotImplementedError

    def attend_latent(self, given: Latents, up: UpProjections, scale: float, window: int) -> Tensor:
        raise NotImplementedError


class Probe(Pass):
    """Finds out what the KV cache must hold, and keeps a sample of it."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: list[LayerShape | LatentShape] = []
        self.samples: list[Tensor] = []  # keys and values in turn, each [tokens, *row]

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        self._note(
            LayerShape(query.shape[1], key.shape[1], key.shape[3], value.shape[3]), key, value
        )
        return _causal_attention(query, key, value, scale, window)

    def attend_latent(self, given: Latents, up: UpProjections, scale: float, window: int) -> Tensor:
        query, query_rope, key_rope, latent = given
        self._note(
            LatentShape(query.shape[1], key_rope.shape[3], latent.shape[3]), key_rope, latent
        )
        key = torch.einsum("btr,hrd->bhtd", latent[:, 0], up.for_keys())
        value = torch.einsum("btr,hdr->bhtd", latent[:, 0], up.for_values())
        key = torch.cat([key, key_rope.expand_as(query_rope)], 3)
        return _causal_attention(torch.cat([query, query_rope], 3), key, value, scale, window)

    def _note(self, shape: LayerShape | LatentShape, *cached: Tensor) -> None:
        self.shapes.append(shape)
        for tensor, row in zip(cached, shape.rows, strict=True):
            first = tensor[0, :, :PROBE_TOKENS].transpose(0, 1)
            self.samples.append(first.reshape(-1, *row).clone())


class _Paged(Pass):
    """`sequences` are what its attention operator takes after the caches."""

    def __init__(
        self, caches: Sequence[LayerCache], slot_mapping: Tensor, *sequences: Tensor
    ) -> None:
        super().__init__()
        self._caches, self._slot_mapping, self._sequences = caches, slot_mapping, sequences


class Prefill(_Paged):
    """Attends over parts of several prompts, which are packed into one row of the batch."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        cache = self._caches[len(self.modules)]
        query, key, value = (each[0].transpose(0, 1) for each in (query, key, value))
        paged_kv_write(key, value, *cache, self._slot_mapping)
        output: Tensor = prefill_attention(query, *cache, *self._sequences, scale, window)
        return output[None]

    def attend_latent(self, given: Latents, up: UpProjections, scale: float, window: int) -> Tensor:
        cache = self._caches[len(self.modules)]
        query, query_rope, key_rope, latent = (each[0].transpose(0, 1) for each in given)
        paged_kv_write(key_rope, latent, *cache, self._slot_mapping)
        weights = up.for_keys(), up.for_values()
        output: Tensor = latent_prefill_attention(
            query, query_rope, *weights, *cache, *self._sequences, scale, window
        )
        return output[None]


class Decode(_Paged):
    """Attends for one new token of each sequence."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
    ) -> Tensor:
        cache = self._caches[len(self.modules)]
        query, key, value = query[:, :, 0], key[:, :, 0], value[:, :, 0]
        paged_kv_write(key, value, *cache, self._slot_mapping)
        output: Tensor = paged_attention(query, *cache, *self._sequences, scale, window)
        return output[:, None]

    def attend_latent(self, given: Latents, up: UpProjections, scale: float, window: int) -> Tensor:
        cache = self._caches[len(self.modules)]
        query, query_rope, key_rope, latent = (each[:, :, 0].contiguous() for each in given)
        paged_kv_write(key_rope, latent, *cache, self._slot_mapping)
        absorbed = head_linear(query, up.for_keys())
        mixed = latent_attention(absorbed, query_rope, *cache, *self._sequences, scale, window)
        output: Tensor = head_linear(mixed, up.for_values())
        return output[:, None]


def _causal_attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: int
) -> Tensor:
    tokens, mask = query.shape[2], None
    if 0 < window < tokens:
        mask = torch.ones(tokens, tokens, dtype=torch.bool, device=query.device)
        mask = mask.tril().triu(1 - window)
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale
    ).transpose(1, 2)


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    scaling: float | None = None,
    paged: Pass | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if paged is None:
        raise ModelError("it does not pass keywords on to its attention")
    if not isinstance(attention_mask, _Mask):
        raise _OwnMaskError
    for name, given in others.items():
        if (isinstance(given, Tensor) and name not in _HARMLESS) or (name == "softcap" and given):
            raise ModelError(f"its attention takes {name}, which paged attention lacks")
    if key.shape[2] != query.shape[2] or query.shape[1] % key.shape[1]:
        raise ModelError("its attention has keys other than its own tokens'")
    scale = query.shape[3] ** -0.5 if scaling is None else float(scaling)
    if isinstance(up := getattr(module, "kv_b_proj", None), UpProjections):
        latent, key_rope = key, value  # as `unexpanded` has passed them on
        query, query_rope = query.split([query.shape[3] - value.shape[3], value.shape[3]], 3)
        given = Latents(query, up.ordered(query_rope), up.ordered(key_rope), latent)
        output = paged.attend_latent(given, up, scale, attention_mask.window)
    else:
        output = paged.attend(query, key, value, scale, attention_mask.window)
    paged.modules.append(module)
    return output.contiguous(), None


def _mask(local_size: int | None = None, use_vmap: bool = False, **others: Any) -> _Mask:
    if use_vmap:
        raise ModelError("it adds rules of its own to the attention mask")
    return _Mask(local_size or 0)


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
