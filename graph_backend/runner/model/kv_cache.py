"""The paged KV cache's tensors."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from graph_backend._errors import SettingError, summary

Shape = tuple[int, ...]


class LayerShape(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int

    @property
    def rows(self) -> tuple[Shape, Shape]:
        """The shapes of one token's keys and of its values."""
        return (self.kv_heads * self.key_size,), (self.kv_heads * self.value_size,)


class LatentShape(NamedTuple):
    """A layer of latent attention caches the rotary part as keys, and the latents as values."""

    heads: int
    rope_size: int
    rank: int

    @property
    def rows(self) -> tuple[Shape, Shape]:
        # As the vendor's write takes them. Through a view, GE would copy the whole cache.
        return (1, self.rope_size), (1, self.rank)


class LayerCache(NamedTuple):
    keys: torch.Tensor  # each [blocks, block_size, *row]
    values: torch.Tensor


@dataclass(frozen=True)
class KVLayout:
    layers: Sequence[LayerShape | LatentShape]
    block_size: int
    dtype: torch.dtype

    @property
    def block_bytes(self) -> int:
        widths = sum(math.prod(row) for layer in self.layers for row in layer.rows)
        return widths * self.block_size * self.dtype.itemsize

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def allocate(self, num_blocks: int, device: torch.device) -> list[LayerCache]:
        def zeros(row: Shape) -> torch.Tensor:
            shape = (num_blocks, self.block_size, *row)
            if device.type != "cpu":
                return torch.zeros(shape, dtype=self.dtype, device=device)
            # Pages cost neither time nor memory until a sequence reaches them.
            pages = mmap.mmap(-1, math.prod(shape) * self.dtype.itemsize, flags=mmap.MAP_PRIVATE)
            return torch.frombuffer(pages, dtype=self.dtype).view(shape)

        try:
            return [LayerCache(*map(zeros, layer.rows)) for layer in self.layers]
        except (OSError, OverflowError, RuntimeError) as error:
            raise SettingError(
                f"cannot allocate a KV cache of {num_blocks * self.block_bytes} bytes "
                f"({summary(error)}); ask for a smaller one"
            ) from error
