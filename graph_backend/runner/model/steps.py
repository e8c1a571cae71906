"""The KV cache, and the inputs of a prefill pass and of a decode step.

Inputs stay on the host until a graph takes them: an NPU's attention wants its lengths there.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graph_backend.kernels.attention_limits import LONGEST_CONTEXT
from graph_backend.runner.model.kv_cache import LayerCache

Row = tuple[int, int, Sequence[int]]  # a token, its position, and its sequence's blocks


class Chunk(NamedTuple):
    """A run of a prompt's tokens. Those before `start` are in `blocks` already."""

    tokens: Sequence[int]
    start: int
    blocks: Sequence[int]

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Steps(torch.nn.Module):
    """Makes the steps' inputs. `ModelSteps` can also run them; a direct start has only graphs."""

    def __init__(self, caches: Sequence[LayerCache], max_model_len: int) -> None:
        super().__init__()
        self.caches = list(caches)
        self.block_size = caches[0].keys.shape[1]
        self.table_width = -(-max_model_len // self.block_size)
        self.device = caches[0].keys.device

    @property
    def decode_width(self) -> int:
        """The width of a decode graph's block tables. An NPU's attention takes no wider ones."""
        if self.device.type != "npu":
            return self.table_width
        return min(self.table_width, LONGEST_CONTEXT // self.block_size)

    def prefill_inputs(self, chunks: Sequence[Chunk]) -> tuple[Tensor, ...]:
        places = [(chunk.blocks, at) for chunk in chunks for at in range(chunk.start, chunk.end)]
        return (
            self._tensor([token for chunk in chunks for token in chunk.tokens]),
            self._tensor([position for _, position in places]),
            self._tensor([self._slot(*place) for place in places]),
            self._tables([(chunk.blocks, chunk.end) for chunk in chunks], self.table_width),
            self._tensor([chunk.end for chunk in chunks]),
            self._tensor(list(itertools.accumulate(len(chunk.tokens) for chunk in chunks))),
        )

    def decode_inputs(self, rows: Sequence[Row]) -> tuple[Tensor, ...]:
        tokens, positions, _ = zip(*rows, strict=True)
        fits = max(positions) < self.decode_width * self.block_size
        width = self.decode_width if fits else self.table_width
        return (
            self._tensor(tokens),
            self._tensor(positions),
            self._tensor([self._slot(blocks, position) for _, position, blocks in rows]),
            self._tables([(blocks, position + 1) for _, position, blocks in rows], width),
            self._tensor([position + 1 for position in positions]),
        )

    def _tables(self, sequences: Sequence[tuple[Sequence[int], int]], width: int) -> Tensor:
        """Makes the block tables from each sequence's blocks and length."""
        tables = torch.zeros(len(sequences), width, dtype=torch.int32, device="cpu")
        filled = tables.numpy()
        for index, (blocks, length) in enumerate(sequences):
            used = -(-length // self.block_size)
            filled[index, :used] = blocks[:used]
        return tables

    def _slot(self, blocks: Sequence[int], position: int) -> int:
        return blocks[position // self.block_size] * self.block_size + position % self.block_size

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device="cpu")
