"""Writing tokens' keys and values into a paged cache."""

from torch import Tensor

from graph_backend.kernels.library import define


def reference(
    key: Tensor,  # [tokens, kv_heads, key_size]
    value: Tensor,  # [tokens, kv_heads, value_size]
    key_cache: Tensor,  # [blocks, block_size, kv_heads * key_size]
    value_cache: Tensor,  # [blocks, block_size, kv_heads * value_size]
    slot_mapping: Tensor,  # [tokens]: block * block_size + offset
) -> None:
    slots = slot_mapping.long()
    for cache, rows in ((key_cache, key), (value_cache, value)):
        # Unlike indexing, index_copy_ refuses -1 rather than taking it for the last slot.
        cache.view(-1, cache.shape[2]).index_copy_(0, slots, rows.flatten(1))


paged_kv_write = define(
    "paged_kv_write(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_mapping) -> ()",
    reference,
    lambda *arguments: None,
)
