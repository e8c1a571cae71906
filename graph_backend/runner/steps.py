"""A model with its KV cache: the prefill step, and the decode step that graphs are made of."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graph_backend._errors import ModelError
from graph_backend.graphs.rounding import mismatch_with
from graph_backend.runner import architecture, attention

SCRATCH_BLOCKS = 4  # the blocks that examples and checks touch
Row = tuple[int, int, Sequence[int]]  # a token, its position, and its sequence's blocks


class Steps(torch.nn.Module):
    def __init__(
        self, model: Any, caches: Sequence[attention.LayerCache], max_model_len: int
    ) -> None:
        super().__init__()
        self.model = model
        self.caches = list(caches)
        self.block_size = caches[0].keys.shape[1]
        self.table_width = -(-max_model_len // self.block_size)
        self.device = caches[0].keys.device

    def forward(
        self,
        token_ids: Tensor,  # [batch]
        positions: Tensor,  # [batch]
        slot_mapping: Tensor,  # [batch]
        block_tables: Tensor,  # [batch, table_width]
        seq_lens: Tensor,  # [batch]
    ) -> Tensor:  # [batch, vocabulary]
        paged = attention.Decode(self.caches, slot_mapping, block_tables, seq_lens)
        return architecture.last_logits(self.model, token_ids[:, None], positions[:, None], paged)

    def prefill(self, token_ids: Sequence[int], blocks: Sequence[int]) -> Tensor:
        positions = range(len(token_ids))
        slots = self._tensor([self._slot(blocks, position) for position in positions])
        tokens = self._tensor([token_ids])
        paged = attention.Prefill(self.caches, slots)
        return architecture.last_logits(self.model, tokens, self._tensor([positions]), paged)[0]

    def decode_inputs(self, rows: Sequence[Row]) -> tuple[Tensor, ...]:
        tokens, positions, _ = zip(*rows, strict=True)
        tables = torch.zeros(len(rows), self.table_width, dtype=torch.int32)
        filled = tables.numpy()
        for index, (_, position, blocks) in enumerate(rows):
            used = position // self.block_size + 1
            filled[index, :used] = blocks[:used]
        return (
            self._tensor(tokens),
            self._tensor(positions),
            self._tensor([self._slot(blocks, position) for _, position, blocks in rows]),
            tables.to(self.device),
            self._tensor([position + 1 for position in positions]),
        )

    def _slot(self, blocks: Sequence[int], position: int) -> int:
        return blocks[position // self.block_size] * self.block_size + position % self.block_size

    def _tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)


class DummyRuns:
    """Made-up inputs for a `Steps`, which touch only the first blocks of its cache."""

    def __init__(self, steps: Steps, name: str, max_model_len: int) -> None:
        self._steps, self._name = steps, name
        self._blocks = min(SCRATCH_BLOCKS, len(steps.caches[0].keys))
        self._max_model_len = max_model_len
        self._vocabulary = steps.model.config.get_text_config(decoder=True).vocab_size

    def decode_inputs(self, batch_size: int) -> tuple[Tensor, ...]:
        longest = min(self._steps.block_size, self._max_model_len)
        # Rows that share a block are equal, or the order of their writes would matter.
        blocks = (row % self._blocks for row in range(batch_size))
        rows = [(self._token(block), (2 + block) % longest, [block]) for block in blocks]
        return self._steps.decode_inputs(rows)

    def scratch(self, tensor: Tensor) -> Tensor:
        is_cache = tensor.shape[:2] == self._steps.caches[0].keys.shape[:2]
        return tensor[: self._blocks] if is_cache else tensor

    def fill_scratch(self, samples: Sequence[Tensor]) -> None:
        """With real keys and values, different in each block.

        Zeros would hide a graph that reads the wrong slots. On noise, a trained model amplifies
        rounding until nothing can be compared; it also needs its first token, to rest attention on.
        """
        slots = torch.arange(self._steps.block_size)
        others = (slots + torch.arange(self._blocks)[:, None]) % (attention.PROBE_TOKENS - 1) + 1
        chosen = others.masked_fill(slots == 0, 0).to(self._steps.device)
        tensors = (tensor for cache in self._steps.caches for tensor in cache)
        for tensor, sample in zip(tensors, samples, strict=True):
            self.scratch(tensor).copy_(sample[chosen])

    @torch.no_grad()
    def require_stock_result(self) -> None:
        """Prefill and decode must give what the model gives with its own attention."""
        steps, model = self._steps, self._steps.model
        length = min(6, self._blocks * steps.block_size, self._max_model_len)
        tokens, blocks = [self._token(index) for index in range(length)], range(self._blocks)
        with architecture.refusing(self._name):
            prefilled = steps.prefill(tokens[:-1], blocks)
            decoded = steps(*steps.decode_inputs([(tokens[-1], length - 1, blocks)]))[0]
            ours = torch.stack([prefilled, decoded]).to(model.dtype)
            whole = torch.tensor([tokens], device=steps.device)
            with architecture.as_stock(model):
                mismatch = mismatch_with(ours, lambda: model(whole).logits[0, -2:].to(model.dtype))
            if mismatch:
                raise ModelError(f"with a paged KV cache its result {mismatch}")

    def _token(self, index: int) -> int:
        return int(architecture.any_token(self._vocabulary, attention.PROBE_TOKENS + index))
