"""What the ranks of one model must agree on. Each then finds or builds its own graphs alone."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed

from graph_backend._errors import SettingError


@dataclass(frozen=True)
class Proposal:
    batch_sizes: Sequence[int]
    budget: int
    tolerance: int
    recorded_blocks: Collection[int]


def agree(own: Proposal, group: Any) -> Proposal:
    """The same on every rank: a budget that all have, and any KV size that one has graphs for."""
    proposals = [own] * torch.distributed.get_world_size(group)
    if len(proposals) > 1:
        torch.distributed.all_gather_object(proposals, own, group)
    first = list(proposals[0].batch_sizes)
    for rank, other in enumerate(proposals):
        if list(other.batch_sizes) != first:
            raise SettingError(
                f"rank 0 has the batch sizes {first} and rank {rank} has "
                f"{list(other.batch_sizes)}; start every rank with the same settings"
            )
    return Proposal(
        first,
        min(proposal.budget for proposal in proposals),
        max(proposal.tolerance for proposal in proposals),
        {blocks for proposal in proposals for blocks in proposal.recorded_blocks},
    )
