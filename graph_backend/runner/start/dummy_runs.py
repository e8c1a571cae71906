"""Made-up steps: the examples for graphs, and for their checks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graph_backend._errors import InputError
from graph_backend.graphs.shapes import Shapes, TensorShape
from graph_backend.graphs.spec import Call, Dynamic
from graph_backend.runner.model.steps import Chunk, Steps

PROBE_TOKENS = 4  # in the pass that finds out what the KV cache must hold
SCRATCH_BLOCKS = 4  # the blocks that examples and checks touch, unless a long one needs more


class DummyRuns:
    """Made-up inputs for a `Steps`, which touch only the first blocks of its cache."""

    def __init__(self, steps: Steps, vocab_size: int, max_model_len: int) -> None:
        self._steps, self._vocabulary = steps, vocab_size
        self._blocks = min(SCRATCH_BLOCKS, len(steps.caches[0].keys))
        self._touched, self._max_model_len = self._blocks, max_model_len

    def decode_inputs(self, batch_size: int) -> tuple[Tensor, ...]:
        longest = min(self._steps.block_size, self._max_model_len)
        # Rows that share a block are equal, or the order of their writes would matter.
        blocks = (row % self._blocks for row in range(batch_size))
        rows = [(self._token(block), (2 + block) % longest, [block]) for block in blocks]
        return self._steps.decode_inputs(rows)

    def prefill(self) -> Dynamic:
        per_token, per_sequence = TensorShape(("tokens",)), TensorShape(("sequences",))
        tables = TensorShape(("sequences", self._steps.table_width))
        leaves = [per_token, per_token, per_token, tables, per_sequence, per_sequence]
        return Dynamic(
            Shapes(("tokens", "sequences"), leaves),
            sizes=(min(7, 2 * self._max_model_len), 2),
            example=lambda sizes: Call(self._prefill_inputs(*sizes)),
            trials=[(min(40, 3 * self._max_model_len), 3)],
            kind="prefill_graph",
        )

    def _prefill_inputs(self, tokens: int, sequences: int) -> tuple[Tensor, ...]:
        if tokens < sequences:
            raise InputError("a sequence in a prefill has at least one token")
        lengths = [len(range(index, tokens, sequences)) for index in range(sequences)]
        start = min(2, self._max_model_len - lengths[0])  # as a later chunk does
        width = -(-(start + lengths[0]) // self._steps.block_size)
        self._touched = max(self._touched, width)
        chunks = []
        for index, length in enumerate(lengths):
            first = index % max(self._blocks // width, 1) * width  # as above, if they share blocks
            ids = [self._token(first + position) for position in range(length)]
            chunks.append(Chunk(ids, start, range(first, first + width)))
        return self._steps.prefill_inputs(chunks)

    def scratch(self, tensor: Tensor) -> Tensor:
        is_cache = tensor.shape[:2] == self._steps.caches[0].keys.shape[:2]
        return tensor[: self._touched] if is_cache else tensor

    def fill_scratch(self, samples: Sequence[Tensor]) -> None:
        """Fills the scratch blocks with real keys and values, different in each block.

        Zeros would hide a graph that reads the wrong slots. On noise, a trained model amplifies
        rounding until nothing can be compared; it also needs its first token, to rest attention on.
        """
        slots = torch.arange(self._steps.block_size)
        others = (slots + torch.arange(self._blocks)[:, None]) % (PROBE_TOKENS - 1) + 1
        chosen = others.masked_fill(slots == 0, 0).to(self._steps.device)
        tensors = (tensor for cache in self._steps.caches for tensor in cache)
        for tensor, sample in zip(tensors, samples, strict=True):
            tensor[: self._blocks].copy_(sample[chosen])

    def clear_scratch(self) -> None:
        for cache in self._steps.caches:
            for tensor in cache:
                self.scratch(tensor).zero_()

    def short_sequence(self) -> tuple[list[int], range]:
        """Returns the tokens and blocks of the sequence that the paged model is checked on."""
        tokens = short_sequence(self._vocabulary, self._max_model_len)
        return tokens[: self._blocks * self._steps.block_size], range(self._blocks)

    def _token(self, index: int) -> int:
        return int(any_token(self._vocabulary, PROBE_TOKENS + index))


def short_sequence(vocabulary: int, max_model_len: int) -> list[int]:
    return [any_token(vocabulary, PROBE_TOKENS + index) for index in range(min(6, max_model_len))]


def any_token(vocabulary: int, index: Any) -> Any:
    """Returns an ordinary token: special ones lie at a vocabulary's ends."""
    return (vocabulary // 7 + 11 * index) % vocabulary
