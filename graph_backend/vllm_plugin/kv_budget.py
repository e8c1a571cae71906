"""The bytes that one rank offers vLLM for its KV cache, kept the same while free memory floats.

It is counted in bytes, since only vLLM knows what a block takes in a hybrid model, or how many a
draft model and a KV transfer need. vLLM gives its ranks the blocks that the smallest offer holds.
"""

from collections.abc import Sequence
from typing import Any

from graph_backend import kv_sizing
from graph_backend.cache.key import digest_json
from graph_backend.cache.kinds.kv_plan import KVPlan
from graph_backend.cache.layered import Cache
from graph_backend.kv_sizing import KVDemand, KVSizing
from graph_backend.settings import Settings
from graph_backend.vllm_plugin import compat


class KVBudget:
    def __init__(self, settings: Settings, cache: Cache) -> None:
        self._settings, self._cache = settings, cache
        self._sizing: KVSizing | None = None  # stays so for a model without a KV cache
        self._bytes = self._num_blocks = 0

    def describe(self, model: Any, layers: Sequence[tuple[int, int]], rank: int | str) -> None:
        """Names the model and its KV layout. Starts that agree on those share recorded sizes."""
        weights = sum(parameter.numel() for parameter in model.parameters())
        pages = sorted(page for page, _ in layers)
        self._scope = digest_json(["vllm", weights, pages, rank])
        self._one_sequence = sum(sequence for _, sequence in layers)

    def guess(self, at_most: float) -> int:
        """Stands in for a profiling run, and prefers the largest recorded size that may fit."""
        found = self._cache.find(KVPlan, self._scope, self._cache.local)
        fitting = [each.record for each in found if each.record.bytes <= at_most]
        if not fitting or self._settings.kv_cache_memory_bytes or self._settings.kv_budget:
            return self.choose(self._settings.kv_cache_memory_bytes or int(at_most))
        plan = max(fitting, key=lambda plan: plan.bytes)
        self._sizing = KVSizing(plan, plan.bytes, reused=True)
        return plan.bytes

    def choose(self, measured: int, ranks: Any = None) -> int:
        """Returns the bytes to offer. `measured` is the worker's answer, or the user's size."""
        if measured <= 0:
            return measured  # vLLM says what to do
        settings, least = self._settings, max(self._one_sequence, 1)
        budget = settings.kv_budget or measured
        # The tolerance must not be what stops a start.
        if settings.kv_cache_memory_bytes or budget - kv_sizing.tolerance_bytes() < least:
            settings, least = settings.model_copy(update={"kv_cache_memory_bytes": budget}), 1
        demand = KVDemand(block_bytes=1, min_blocks=least, max_blocks=None)
        self._sizing = kv_sizing.choose(
            settings, self._cache, self._scope, demand, lambda: budget, ranks
        )
        return self._sizing.plan.bytes

    def note_allocation(self, kv_cache_config: Any) -> None:
        self._num_blocks = kv_cache_config.num_blocks
        self._bytes = compat.kv_cache_bytes(kv_cache_config)

    @property
    def plan_id(self) -> str | None:
        return self._sizing.plan.id if self._sizing else None

    def record(self) -> None:
        if self._sizing:
            kv_sizing.record(self._cache, self._sizing.plan)

    def report(self) -> dict[str, int | bool]:
        reused = bool(self._sizing and self._sizing.reused)
        return {"bytes": self._bytes, "num_blocks": self._num_blocks, "reused": reused}

    def __str__(self) -> str:
        if not (sizing := self._sizing):
            return "no KV cache"
        age, unused = "reused" if sizing.reused else "new", sizing.budget - sizing.plan.bytes
        return (
            f"KV cache of {self._bytes / 2**20:.0f} MiB ({age} size), "
            f"{unused / 2**20:.0f} MiB of its budget left unused"
        )
