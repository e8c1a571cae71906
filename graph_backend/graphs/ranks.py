"""What the ranks of one model must agree on. Each then finds or builds its own graphs alone."""

from collections.abc import Sequence
from typing import Any

import torch.distributed

from graph_backend._errors import SettingError
from graph_backend.cache.kv_plan import KVSupply


def agree(batch_sizes: Sequence[int], own: KVSupply, group: Any) -> KVSupply:
    """The same on every rank: a budget that all have, and any KV size that one has graphs for."""
    proposals = [(list(batch_sizes), own)] * torch.distributed.get_world_size(group)
    if len(proposals) > 1:
        torch.distributed.all_gather_object(proposals, proposals[0], group)
    sizes, supplies = zip(*proposals, strict=True)
    for rank, other in enumerate(sizes):
        if other != sizes[0]:
            raise SettingError(
                f"rank 0 has the batch sizes {sizes[0]} and rank {rank} has {other}; "
                "start every rank with the same settings"
            )
    return KVSupply(
        min(supply.budget for supply in supplies),
        max(supply.tolerance for supply in supplies),
        all(supply.is_exact for supply in supplies),
        {blocks for supply in supplies for blocks in supply.recorded_blocks},
    )
