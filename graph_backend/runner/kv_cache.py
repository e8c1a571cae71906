"""The paged KV cache's tensors."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from graph_backend._errors import SettingError, summary


class LayerShape(NamedTuple):
    heads: int
    kv_heads: int
    key_size: int
    value_size: int


class LayerCache(NamedTuple):
    keys: torch.Tensor  # [blocks, block_size, kv_heads * key_size]
    values: torch.Tensor  # [blocks, block_size, kv_heads * value_size]


@dataclass(frozen=True)
class KVLayout:
    layers: Sequence[LayerShape]
    block_size: int
    dtype: torch.dtype

    @property
    def block_bytes(self) -> int:
        widths = sum(layer.kv_heads * (layer.key_size + layer.value_size) for layer in self.layers)
        return widths * self.block_size * self.dtype.itemsize

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def allocate(self, num_blocks: int, device: torch.device) -> list[LayerCache]:
        def zeros(width: int) -> torch.Tensor:
            shape = (num_blocks, self.block_size, width)
            if device.type != "cpu":
                return torch.zeros(shape, dtype=self.dtype, device=device)
            # Pages cost neither time nor memory until a sequence reaches them.
            pages = mmap.mmap(-1, math.prod(shape) * self.dtype.itemsize, flags=mmap.MAP_PRIVATE)
            return torch.frombuffer(pages, dtype=self.dtype).view(shape)

        try:
            return [
                LayerCache(zeros(kv_heads * key_size), zeros(kv_heads * value_size))
                for _, kv_heads, key_size, value_size in self.layers
            ]
        except (OSError, OverflowError, RuntimeError) as error:
            raise SettingError(
                f"cannot allocate a KV cache of {num_blocks * self.block_bytes} bytes "
                f"({summary(error)}); ask for a smaller one"
            ) from error
