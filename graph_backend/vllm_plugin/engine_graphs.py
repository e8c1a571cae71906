"""Reports on one rank's graphs where vllm-ascend builds them, and we only keep its folders."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from graph_backend._errors import CacheMissError
from graph_backend._log import logger, tell
from graph_backend.cache.layered import COMPARED_AT_A_MISS, Cache
from graph_backend.folders.table import COMPILE_CACHE
from graph_backend.graphs.lookup import GraphReport, Status
from graph_backend.settings import Settings
from graph_backend.vllm_plugin import compat
from graph_backend.vllm_plugin.engine_cache.rank import COMPILER, EngineCache


class EngineGraphs:
    """One entry holds the graph of every batch size, since the engine compiles a range at once."""

    def __init__(
        self, cache: EngineCache, settings: Settings, sizes: Sequence[int], patches: ExitStack
    ) -> None:
        self._cache, self._settings, self._sizes, self._patches = cache, settings, sizes, patches
        patches.enter_context(compat.noting_compiles(self._note_compile))
        self._status: Status = "compiled" if cache.missing else "hit"
        self.misses: list[dict[str, Any]] = []
        self.compiled_pieces = 0
        self.replayed_tokens: int | None = None  # in this step

    def check(self, kv_plan: str | None) -> None:
        """Finds what a start would miss, and why. No key of the engine's holds the KV plan."""
        self._status = "miss" if self._cache.missing else "hit"
        for kind in self._cache.missing:
            why = {"kind": kind, **self._cache.explain(kind).report()}
            sizes = self._sizes if kind == COMPILE_CACHE.kind else ()
            self.misses += [{"batch_size": size, **why} for size in sizes or [0]]

    def report_misses(self) -> None:
        """Logs why each folder is missing, and raises if compiling is ruled out."""
        if self._settings.use_cache:
            for kind in self._cache.missing:
                why = self._cache.explain(kind, COMPARED_AT_A_MISS)
                say = tell if self._settings.no_compile else logger.info
                say(f"miss for the {kind} of {self._settings.model}: {why}")
        if self._cache.missing and self._settings.no_compile:
            kinds = " and ".join(self._cache.missing)
            raise CacheMissError(
                f"{self._settings.model} has no cached {kinds}, and compiling is ruled out; "
                "run `graph-cache warm --engine vllm` with the same settings"
            )

    def started(self, model_runner: Any, cache: Cache, compile_seconds: float) -> None:
        """Counts the start in the cache's statistics, and begins to watch for replays."""
        self._patches.enter_context(compat.noting_replays(model_runner, self._note_replay))
        restored, count = self._cache.restored.get(COMPILE_CACHE.kind), max(len(self._sizes), 1)
        if restored and self._status == "hit":
            saved = max(restored.compile_seconds - compile_seconds, 0)
            cache.count_use(self._settings.model, hits=count, seconds=saved)
        else:
            cache.count_use(self._settings.model, misses=count)

    @property
    def reports(self) -> list[GraphReport]:
        entry = self._cache.entries.get(COMPILE_CACHE.kind)
        entry_id = entry.id if entry else None
        return [GraphReport(size, entry_id, self._status, COMPILER) for size in self._sizes]

    def _note_compile(self) -> None:
        self.compiled_pieces += 1

    def _note_replay(self, tokens: int | None) -> None:
        self.replayed_tokens = tokens
