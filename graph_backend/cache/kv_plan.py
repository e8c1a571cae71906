"""Choosing a KV-cache size that stays the same while free memory floats."""

from collections.abc import Collection
from dataclasses import dataclass

from pydantic import PositiveInt

from graph_backend._errors import SettingError
from graph_backend.cache.document import Digest, Document
from graph_backend.cache.key import digest_json


class KVPlan(Document):
    """A KV-cache size that graphs were built for. `scope` is the model and its block layout."""

    scope: Digest
    model: str
    block_bytes: PositiveInt
    num_blocks: PositiveInt

    @property
    def bytes(self) -> int:
        return self.num_blocks * self.block_bytes

    @property
    def id(self) -> str:
        return digest_json([self.scope, self.bytes])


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

    @classmethod
    def choose(
        cls, scope: str, model: str, demand: KVDemand, supply: KVSupply, *, reuse: bool
    ) -> "KVSizing":
        if supply.is_exact:
            blocks = demand.blocks_exactly(supply.budget)
        else:
            usable = supply.recorded_blocks if reuse else ()
            blocks = demand.blocks_within(supply.budget, supply.tolerance, usable)
        plan = KVPlan(scope=scope, model=model, block_bytes=demand.block_bytes, num_blocks=blocks)
        return cls(plan, supply.budget, blocks in supply.recorded_blocks)

    def report(self) -> dict[str, int | bool]:
        return {"bytes": self.plan.bytes, "num_blocks": self.plan.num_blocks, "reused": self.reused}
