"""A model with its KV cache: the prefill pass and the decode step that graphs are made of."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graph_backend._errors import ModelError
from graph_backend.graphs.build.rounding import mismatch_with
from graph_backend.runner.model import architecture, attention
from graph_backend.runner.model.kv_cache import LayerCache
from graph_backend.runner.model.steps import Chunk, Steps


class ModelSteps(Steps):
    def __init__(self, model: Any, caches: Sequence[LayerCache], max_model_len: int) -> None:
        super().__init__(caches, max_model_len)
        self.model = model
        self._takes_logits_to_keep = architecture.takes_logits_to_keep(model)

    def forward(
        self,
        token_ids: Tensor,  # [tokens]
        positions: Tensor,  # [tokens]
        slot_mapping: Tensor,  # [tokens]
        block_tables: Tensor,  # [sequences, table_width]
        seq_lens: Tensor,  # [sequences]
        query_ends: Tensor | None = None,  # [sequences]; without it, each has one token
    ) -> Tensor:  # [sequences, vocabulary], for the last token of each
        token_ids, positions, slot_mapping, block_tables = (
            each.to(self.device) for each in (token_ids, positions, slot_mapping, block_tables)
        )
        paging = self.caches, slot_mapping, block_tables, seq_lens
        if query_ends is None:
            given = self.model, token_ids[:, None], positions[:, None], attention.Decode(*paging)
            return architecture.last_logits(*given)
        paged = attention.Prefill(*paging, query_ends)
        packed = self.model, token_ids[None], positions[None], paged
        last_tokens = query_ends.to(self.device) - 1
        if self._takes_logits_to_keep:
            return architecture.logits(*packed, logits_to_keep=last_tokens)[0]
        return architecture.logits(*packed)[0, last_tokens]

    @torch.no_grad()
    def require_stock_result(
        self, tokens: Sequence[int], blocks: Sequence[int], stock_logits: Tensor
    ) -> None:
        """Prefill and decode must give what the model gave with its own attention and weights."""
        last = len(tokens) - 1
        # Packed as two sequences, of which the second goes on from the first.
        half = last // 2
        chunks = [Chunk(tokens[:half], 0, blocks), Chunk(tokens[half:-1], half, blocks)]

        def ours() -> Tensor:
            prefilled = self(*self.prefill_inputs([each for each in chunks if each.tokens]))[-1]
            decoded = self(*self.decode_inputs([(tokens[-1], last, blocks)]))[0]
            return torch.stack([prefilled, decoded]).to(self.model.dtype)

        if mismatch := mismatch_with(stock_logits[last - 1 : last + 1], ours):
            raise ModelError(f"with a paged KV cache its result {mismatch}")
