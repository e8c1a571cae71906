"""Multi-head latent attention (MLA) inside transformers' models, with a cache of latents.

Such a layer expands its latents to keys and values in its method `expand_kv`, and hands those to
the attention interface. We have it hand over the latents themselves.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graph_backend._log import warn_once
from graph_backend.runner.start.dummy_runs import PROBE_TOKENS


class UpProjections(nn.Module):
    """Replaces `kv_b_proj` with its rows for keys and for values, each as a stack of heads."""

    def __init__(self, weight: Tensor, heads: int, key_size: int, *, parts_pairs: bool) -> None:
        super().__init__()
        by_head = weight.unflatten(0, (heads, -1))
        stacks = by_head[:, :key_size].mT, by_head[:, key_size:]
        # An NPU's matmul wants [depth, columns], and ours on a CPU the other way round.
        self.is_transposed, self.parts_pairs = weight.device.type == "npu", parts_pairs
        self.key, self.value = (
            nn.Parameter((each.mT if self.is_transposed else each).contiguous(), False)
            for each in stacks
        )

    def for_keys(self) -> Tensor:  # [heads, rank, key_size]
        return self.key.mT if self.is_transposed else self.key

    def for_values(self) -> Tensor:  # [heads, value_size, rank]
        return self.value.mT if self.is_transposed else self.value

    def ordered(self, rope: Tensor) -> Tensor:
        """Puts a rotary query or key in the cache's order. Scores do not depend on that order.

        The vendor's operators put each pair's values into a head's two halves.
        """
        if not self.parts_pairs:
            return rope
        pairs: Tensor = rope.unflatten(-1, (-1, 2))
        return pairs.transpose(-1, -2).flatten(-2)


def unexpanded(latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    return latent, rope


@dataclass
class Layer:
    """An attention layer with a `kv_b_proj`, and what a first pass has seen of it."""

    module: Any
    has_complex_rope: bool = False
    latent: Tensor | None = None  # [1, 1, tokens, rank]
    rope: Tensor | None = None  # [1, 1, tokens, rope_size]


@contextlib.contextmanager
def watching(model: nn.Module) -> Iterator[list[Layer]]:
    layers = [Layer(module) for module in model.modules() if hasattr(module, "kv_b_proj")]
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if hasattr(layer.module, "expand_kv"):
                _watch(layer, stack)
        yield layers


def _watch(layer: Layer, stack: contextlib.ExitStack) -> None:
    expand = layer.module.expand_kv

    def noted(latent: Tensor, rope: Tensor) -> Any:
        layer.latent, layer.rope = latent.clone(), rope.clone()
        return expand(latent, rope)

    def note_rope(module: nn.Module, args: Any, keywords: dict[str, Any]) -> None:
        given = keywords.get("position_embeddings")
        layer.has_complex_rope = isinstance(given, Tensor) and given.is_complex()

    stack.enter_context(layer.module.register_forward_pre_hook(note_rope, with_kwargs=True))
    layer.module.expand_kv = noted
    stack.callback(delattr, layer.module, "expand_kv")


def absorb(layer: Layer, heads: int, keys: Tensor, values: Tensor) -> None:
    """Has the layer hand over its latents, if the first pass has shown that to be exact.

    `keys` and `values`, each [tokens, heads * size], are what attention got in that pass.
    """
    module = layer.module
    if reason := _why_not_absorbable(layer, heads, keys, values):
        warn_once(f"{type(module).__name__} caches whole keys and values, not latents: {reason}")
        return
    assert layer.rope is not None
    key_size = keys.shape[1] // heads - layer.rope.shape[3]
    weight = module.kv_b_proj.weight.detach()
    module.kv_b_proj = UpProjections(weight, heads, key_size, parts_pairs=layer.has_complex_rope)
    module.expand_kv = unexpanded


def _why_not_absorbable(layer: Layer, heads: int, keys: Tensor, values: Tensor) -> str | None:
    up, latent, rope = layer.module.kv_b_proj, layer.latent, layer.rope
    if latent is None or rope is None:
        return "it has no expand_kv, which newer releases of transformers have"
    if type(up) is not nn.Linear or up.bias is not None:
        return "its kv_b_proj is no plain linear layer without a bias"
    shared = (1, 1, PROBE_TOKENS)
    if latent.shape == (*shared, up.in_features) and rope.shape[:-1] == shared:
        by_head = nn.functional.linear(latent, up.weight).view(PROBE_TOKENS, heads, -1)
        key_size = by_head.shape[2] - values.shape[1] // heads
        ropes = rope.view(PROBE_TOKENS, 1, -1).expand(-1, heads, -1)
        expanded = torch.cat([by_head[..., :key_size], ropes], 2), by_head[..., key_size:]
        if keys.equal(expanded[0].flatten(1)) and values.equal(expanded[1].flatten(1)):
            return None
    return "its keys and values are more than a projection of them"
