"""Graph mode in one worker, from its start to its shutdown."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform

from graph_backend._errors import CacheError, SettingError
from graph_backend._log import logger, tell
from graph_backend.cache.folder_store import FolderStore
from graph_backend.settings import from_variable
from graph_backend.vllm_plugin import configuring, metrics
from graph_backend.vllm_plugin.engine_cache.rank import EngineCache
from graph_backend.vllm_plugin.engine_graphs import EngineGraphs
from graph_backend.vllm_plugin.graph_layer import GraphLayer
from graph_backend.vllm_plugin.kv_budget import KVBudget

_STAGES = ("imports", "weights", "compile", "profiling", "capture", "cache")


class Rank:
    graphs: GraphLayer | EngineGraphs

    def __init__(self, vllm_config: Any, rank: int) -> None:
        self._carried = configuring.carried(vllm_config)
        if "keys" not in self._carried:
            raise SettingError("the graph worker needs enable_graph_mode; unset worker_cls")
        configuring.log_as_vllm_does()
        device, parallel = current_platform.device_type, vllm_config.parallel_config
        self._vllm_config, self._rank = vllm_config, rank
        self._overall_rank = parallel.data_parallel_index * parallel.world_size + rank
        self.only_looks = bool(self._carried.get("look_only"))
        self.captures = configuring.captures(vllm_config, device)
        self._settings = configuring.settings_of(vllm_config, device)
        self._store = FolderStore.of(self._settings, writable=not self.only_looks)
        self._sizes = configuring.batch_sizes(vllm_config)
        path = self._carried["metrics"]
        self._counters = metrics.WorkerCounters(path, self._sizes, self._overall_rank)
        self._observing, self._is_serving = from_variable("log_step_times"), False
        self._seconds = dict.fromkeys(_STAGES, 0.0)
        self._setting_up = contextlib.ExitStack()
        self.kv = KVBudget(vllm_config, self._settings, self._store)
        self._cache = EngineCache(
            vllm_config,
            self._store,
            self._settings.model,
            may_compile=not self._settings.no_compile,
        )
        if self._settings.must_store:
            self._store.require_writable()
        if device == "npu" and self._settings.use_cache:
            self._cache.redirect()

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Around the work in which the device is set, and the first kernels run."""
        with self._setting_up, self.guarded():
            yield
            self.device_is_set()

    def device_is_set(self) -> None:
        with self._timing("cache"):
            self._cache.restore_kernels(self._rank)
        self._setting_up.close()
        self._setting_up.enter_context(self._cache.starting())

    @contextlib.contextmanager
    def loading_weights(self) -> Iterator[None]:
        so_far = time.time() - self._carried["started"]
        self._seconds["imports"] = so_far - self._seconds["cache"]
        with self._timing("weights"), self._cache.starting(), self.guarded():
            yield

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Around the worker's own work, in which the engine may compile at any point."""
        before = self._engine_compile_seconds()
        with self._timing(name), self._cache.starting():
            yield
        compiling = self._engine_compile_seconds() - before
        self._seconds[name] -= compiling
        self._seconds["compile"] += compiling

    def model_is_loaded(self, worker: Any) -> None:
        if self.captures:
            self.graphs = GraphLayer(worker, self._settings, self._store, self._sizes)
            return
        with self._timing("cache"):
            draft = getattr(getattr(worker.model_runner, "speculator", None), "model", None)
            models = [m for m in (worker.get_model(), draft) if isinstance(m, torch.nn.Module)]
            self._cache.restore_graphs(models, worker.device)
        self.graphs = EngineGraphs(self._cache, self._settings, self._sizes)
        if not self.only_looks:
            self.graphs.report_misses()

    def describe_kv(self, model: Any, layers: Any) -> None:
        # Ranks that capture agree on one size. Others may be stages of a pipeline, which differ.
        self.kv.describe(model, layers, "all" if self.captures else self._overall_rank)

    def choose_kv(self, measured: int) -> int:
        return self.kv.choose(measured, get_tp_group().cpu_group if self.captures else None)

    def prepare(self) -> None:
        if isinstance(self.graphs, GraphLayer):
            with self._timing("compile"):
                (self.graphs.check if self.only_looks else self.graphs.prepare)(self.kv.plan_id)
        elif self.only_looks:
            self.graphs.check()

    def started(self, model_runner: Any) -> None:
        self._is_serving = True
        with self._timing("cache"):
            self._store.note_success()
            self.kv.record()
            self._publish()
            if isinstance(self.graphs, EngineGraphs):
                self.graphs.started(model_runner, self._store, self._seconds["compile"])
        self._announce()

    @contextlib.contextmanager
    def step(self, scheduler_output: Any) -> Iterator[None]:
        tokens = scheduler_output.num_scheduled_tokens.values()
        each = self._vllm_config.uniform_decode_query_len
        is_decode = 0 < max(tokens, default=0) <= each
        is_decode &= each == 1 or not scheduler_output.scheduled_new_reqs
        graphs, started = self.graphs, time.perf_counter()
        if isinstance(graphs, GraphLayer):
            graphs.is_prefill, graphs.has_run_eagerly = not is_decode, False
        else:
            graphs.replayed_tokens = None
        with self.guarded():
            yield
        if isinstance(graphs, GraphLayer):
            graphs.is_prefill = False  # a capture follows the warm-up's last step
        if is_decode and self._is_serving:
            self._count(sum(tokens), each)
            if self._observing:
                took = (time.perf_counter() - started) * 1000
                tell(f"decode step of {len(tokens)}: {took:.2f} ms")

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Around work that may load or build a kernel, but mostly fails for other reasons."""
        try:
            yield
        except Exception as error:
            self._cache.failed(error, is_serving=self._is_serving)
            raise
        if self._cache.has_new_kernels():  # now, since a server is often killed
            self._publish()

    def report(self) -> dict[str, Any]:
        """Publishes first, since requests may have built kernels."""
        self._publish()
        rank = {"rank": self._overall_rank}
        return {
            "model": str(self._vllm_config.model_config.model),
            "graphs": [dataclasses.asdict(each) | rank for each in self.graphs.reports],
            "folders": [each | rank for each in self._cache.report()],
            "misses": [each | rank for each in self.graphs.misses],
            "kv_cache": self.kv.report(),
            "seconds": {"graphs": round(self._seconds["compile"], 3)},
            "counters": {str(name): count for name, count in self._counters.read().items()},
        }

    @contextlib.contextmanager
    def stopping(self) -> Iterator[None]:
        """Publishes before the worker's own shutdown, in which it may be killed."""
        try:
            with contextlib.suppress(CacheError):
                self._publish()
            yield
        finally:
            self._is_serving = False
            if isinstance(getattr(self, "graphs", None), EngineGraphs):
                self.graphs.close()  # type: ignore[union-attr]
            self._cache.close()

    def _publish(self) -> None:
        if self._is_serving:
            self._cache.publish(self._seconds["compile"], self.kv.plan_id)

    def _count(self, tokens: int, each: int) -> None:
        if isinstance(self.graphs, EngineGraphs):
            padded = self.graphs.replayed_tokens
        else:
            fitting = (size for size in self._sizes if size >= tokens)
            padded = None if self.graphs.has_run_eagerly else next(fitting, None)
        if padded is None or not self._sizes:
            self._counters.add("eager_decode_steps")
            return
        self._counters.add(next((n for n in self._sizes if n * each >= padded), self._sizes[-1]))
        self._counters.add("padded_rows", padded - tokens)

    def _engine_compile_seconds(self) -> float:
        compilation = self._vllm_config.compilation_config
        return float(compilation.compilation_time + compilation.encoder_compilation_time)

    @contextlib.contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[stage] += time.perf_counter() - started

    def _announce(self) -> None:
        hits = sum(report.status == "hit" for report in self.graphs.reports)
        self._counters.add("hits", hits)
        self._counters.add("misses", compiled := len(self.graphs.reports) - hits)
        logger.info(
            f"graph mode: {hits} hit and {compiled} compiled in {self._seconds['compile']:.2f} s, "
            f"for batch sizes {list(self._sizes)}; {self.kv}"
        )
        stages = ", ".join(f"{name} {seconds:.1f} s" for name, seconds in self._seconds.items())
        logger.info(f"graph mode: the start took {sum(self._seconds.values()):.1f} s: {stages}")
        if current_platform.device_type == "npu":
            restored = {spec: len(entry.files) for spec, entry in self._cache.restored.items()}
            pieces = self.graphs.compiled_pieces if isinstance(self.graphs, EngineGraphs) else 0
            logger.info(
                f"graph mode: restored {_files(restored)}; the engine compiled {pieces} "
                f"graph pieces, and added {_files(self._cache.new_files())}"
            )


def _files(counts: dict[Any, int]) -> str:
    listed = [f"{count} files of {spec.kind}" for spec, count in counts.items() if count]
    return ", ".join(listed) or "no files"
