"""Decode steps that an NPU's graphs cannot take as they are.

The vendor's attention takes no step that names more blocks than the cache has. Real rows never do,
but padding repeats the last row and so names its blocks again. Nor does it take a very long
context. A graph cannot see either, so they are dealt with here, on the host.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from graph_backend._log import warn_once
from graph_backend.graphs.dispatch import Dispatcher
from graph_backend.kernels.attention_limits import LONGEST_CONTEXT
from graph_backend.runner.model.steps import Steps


class NpuDecode:
    """Takes the inputs of `Steps.decode_inputs`. A prefill takes up to `max_prefill_tokens`."""

    def __init__(self, steps: Steps, graphs: Dispatcher, max_prefill_tokens: int) -> None:
        self._steps, self._graphs = steps, graphs
        self._max_prefill_tokens = max_prefill_tokens

    def __call__(self, *inputs: Tensor) -> Tensor:
        *_, tables, seq_lens = inputs
        if tables.shape[1] > self._steps.decode_width:
            return self._as_prefill(inputs, f"a context is over {LONGEST_CONTEXT} tokens")
        lengths, block_size = seq_lens.tolist(), self._steps.block_size
        rows, blocks = len(lengths), [-(-length // block_size) for length in lengths]
        spare = len(self._steps.caches[0].keys) - sum(blocks)
        if (self._graphs.bucket_for(rows) - rows) * blocks[-1] > spare:
            with_room = next((row for row in range(rows) if lengths[row] % block_size), None)
            if with_room is None or self._graphs.bucket_for(rows + 1) - rows > spare:
                cause = "the KV cache has no room for padding; enlarge it, or add batch sizes"
                return self._as_prefill(inputs, cause)
            inputs = _with_short_row(inputs, with_room)
        logits: Tensor = self._graphs(*inputs)
        return logits[:rows] if len(logits) > rows else logits

    def _as_prefill(self, inputs: Sequence[Tensor], cause: str) -> Tensor:
        """A decode step is a prefill of one token a sequence, and that graph needs no padding."""
        warn_once(f"some decode steps use the slower prefill graph, since {cause}")
        *by_token, tables, seq_lens = inputs
        tables = torch.nn.functional.pad(tables, (0, self._steps.table_width - tables.shape[1]))
        parts = (each.split(self._max_prefill_tokens) for each in (*by_token, tables, seq_lens))
        logits = [
            self._graphs(*part, torch.arange(1, len(part[0]) + 1, device="cpu"))
            for part in zip(*parts, strict=True)
        ]
        return torch.cat(logits)


def _with_short_row(inputs: Sequence[Tensor], like: int) -> tuple[Tensor, ...]:
    """Adds a last row, for padding to repeat, that names only one block.

    It writes to the slot after that of the row `like`. No step reads that slot before the row's own
    next token has replaced what is there.
    """
    tokens, positions, slots, tables, seq_lens = (
        torch.cat([each, each[like : like + 1]]) for each in inputs
    )
    slots[-1] += 1
    seq_lens[-1] = 1
    return tokens, positions, slots, tables, seq_lens
