"""Choosing a KV-cache size that stays the same while free memory floats.

The runner and vLLM's worker both call `choose`.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed

from graph_backend._errors import SettingError
from graph_backend.cache.kinds.kv_plan import KVPlan
from graph_backend.cache.layered import Cache
from graph_backend.settings import Settings, from_variable


@dataclass(frozen=True)
class KVSupply:
    """The bytes on offer, and the sizes that have graphs. An exact budget is the user's own."""

    budget: int
    tolerance: int
    is_exact: bool
    recorded_blocks: Collection[int] = ()


@dataclass(frozen=True)
class KVDemand:
    """`min_blocks` holds one sequence. `max_blocks` holds all; None if prefixes are shared."""

    block_bytes: int
    min_blocks: int
    max_blocks: int | None

    def blocks_within(self, budget: int, tolerance: int, recorded: Collection[int]) -> int:
        """The largest recorded block count that is close under the budget, else a new one."""
        # The upper bound keeps an old plan from stranding memory.
        slack = max(2 * tolerance, budget // 50) + self.block_bytes
        most = self.max_blocks or budget
        reusable = [
            blocks
            for blocks in recorded
            if self.min_blocks <= blocks <= most
            and 0 <= budget - blocks * self.block_bytes <= slack
        ]
        if reusable:
            return max(reusable)
        what = f"the KV-cache budget of {budget} bytes, less the tolerance of {tolerance} bytes,"
        return min(self._at_least_one_sequence(budget - tolerance, what), most)

    def is_settled_by(self, supply: KVSupply) -> bool:
        """Whether there is no need to look for more recorded sizes."""
        recorded = supply.recorded_blocks
        if supply.is_exact or not recorded:
            return supply.is_exact
        return self.blocks_within(supply.budget, supply.tolerance, recorded) in recorded

    def blocks_exactly(self, size: int) -> int:
        return self._at_least_one_sequence(size, f"kv_cache_memory_bytes of {size}")

    def _at_least_one_sequence(self, size: int, what: str) -> int:
        if size < (needed := self.min_blocks * self.block_bytes):
            raise SettingError(
                f"{what} is under the {needed} bytes that one sequence of max_model_len needs; "
                "give it more memory or lower max_model_len"
            )
        return size // self.block_bytes


@dataclass(frozen=True)
class KVSizing:
    """The plan that a start chose, and what it chose from."""

    plan: KVPlan
    budget: int
    reused: bool

    def report(self) -> dict[str, int | bool]:
        return {"bytes": self.plan.bytes, "num_blocks": self.plan.num_blocks, "reused": self.reused}


def choose(
    settings: Settings,
    cache: Cache,
    scope: str,
    demand: KVDemand,
    measure: Callable[[], int],
    ranks: Any = None,
) -> KVSizing:
    """`scope` is a digest of the model's kind and block layout, and `ranks` its process group."""
    given = settings.kv_cache_memory_bytes
    if given is None:
        given = settings.kv_budget
    supply = KVSupply(
        budget=measure() if given is None else given,
        tolerance=tolerance_bytes(),
        is_exact=settings.kv_cache_memory_bytes is not None,
        recorded_blocks={each.record.num_blocks for each in cache.find(KVPlan, scope, cache.local)},
    )
    if cache.has_remote and not demand.is_settled_by(supply):
        fetched = {each.record.num_blocks for each in cache.find(KVPlan, scope, cache.remote())}
        supply = replace(supply, recorded_blocks={*supply.recorded_blocks, *fetched})
    if ranks is not None:
        batch_sizes = settings.buckets(torch.distributed.get_world_size(ranks))
        supply = agree(batch_sizes, supply, ranks)

    if supply.is_exact:
        blocks = demand.blocks_exactly(supply.budget)
    else:
        reusable = supply.recorded_blocks if settings.reuse_kv_size else ()
        blocks = demand.blocks_within(supply.budget, supply.tolerance, reusable)
    plan = KVPlan.of(scope, settings.model, demand.block_bytes, blocks)
    return KVSizing(plan, supply.budget, reused=blocks in supply.recorded_blocks)


def record(cache: Cache, plan: KVPlan) -> None:
    """Stores a plan that the root and the layers lack, for later starts to choose again."""
    if all(each.record.id != plan.id for each in cache.find(KVPlan, plan.key, cache.local)):
        cache.publish(plan, {})


def tolerance_bytes() -> int:
    return int(from_variable("kv_tolerance_mib") * 2**20)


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
