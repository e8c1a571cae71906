"""The limits that all uses of the vendor's fused attention share."""

from collections.abc import Sequence

from torch import Tensor

from graph_backend.kernels.library import Limits, one_half_dtype

OPERATOR = "npu_fused_infer_attention_score"
LONGEST_CONTEXT = 2**18
MOST_SEQUENCES = 4096
MOST_PACKED_TOKENS = 2**20


def shared(context: int, query: Tensor, *others: Tensor) -> Limits:
    """Returns those limits. `context` is the most tokens that one sequence of the call may have."""
    return {
        **one_half_dtype(query, *others),
        f"a context of at most {LONGEST_CONTEXT} tokens": context <= LONGEST_CONTEXT,
    }


def calls(lengths: Sequence[int], cache: Tensor) -> list[slice]:
    """Divides sequences of these lengths into as few calls as the limits allow.

    A call may not name more blocks than the cache has, and a block counts each time it is named.
    """
    num_blocks, block_size = cache.shape[:2]
    found, first, named = [], 0, 0
    for index, length in enumerate(lengths):
        blocks = -(-length // block_size)
        if index > first and (named + blocks > num_blocks or index - first == MOST_SEQUENCES):
            found.append(slice(first, index))
            first, named = index, 0
        named += blocks
    return [*found, slice(first, len(lengths))]
