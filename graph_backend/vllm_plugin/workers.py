"""The worker of graph mode, which extends whichever worker the platform has chosen."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from vllm.distributed import get_tp_group
from vllm.platforms import current_platform

from graph_backend._errors import CacheError
from graph_backend._log import logger, tell
from graph_backend.cache.layered import Cache
from graph_backend.settings import from_variable
from graph_backend.vllm_plugin import compat, configuring
from graph_backend.vllm_plugin.engine_cache.rank import EngineCache
from graph_backend.vllm_plugin.engine_graphs import EngineGraphs
from graph_backend.vllm_plugin.kernel_workers import Worker, subclasses_of
from graph_backend.vllm_plugin.kv_budget import KVBudget
from graph_backend.vllm_plugin.metrics import Counters

if TYPE_CHECKING:
    from graph_backend.vllm_plugin.graph_layer import GraphLayer

_STAGES = ("imports", "weights", "compile", "profiling", "capture", "cache")


class GraphWorker(Worker):  # type: ignore[misc,valid-type]
    """Adds the cache to each stage of a worker's life. vLLM calls the stages in this order.

    Our own names have two underscores, so that they hide none of the platform's worker.
    """

    __graphs: "GraphLayer | EngineGraphs"

    def __init__(self, vllm_config: Any, local_rank: int, rank: int, *rest: Any, **more: Any):
        self.__config = config = configuring.config_of(vllm_config)
        configuring.log_as_vllm_does()
        device, parallel = current_platform.device_type, vllm_config.parallel_config
        self.__vllm_config, self.__rank = vllm_config, rank
        self.__global_rank = parallel.data_parallel_index * parallel.world_size + rank
        self.__settings = settings = configuring.settings_of(vllm_config, device)
        self.__cache = cache = Cache.of(settings, writable=not config.warm.check_only)
        self.__counters = Counters(config.metrics_folder, config.batch_sizes, self.__global_rank)
        self.__logs_steps = from_variable("log_step_times")
        self.__tokens_per_request = compat.tokens_per_request(vllm_config)
        self.__seconds = dict.fromkeys(_STAGES, 0.0)
        self.__kv = KVBudget(settings, cache)
        self.__folders = EngineCache(vllm_config, cache, settings)
        self.__during_init, self.__until_shutdown = contextlib.ExitStack(), contextlib.ExitStack()
        self.__until_shutdown.callback(self.__folders.close)
        if settings.must_store:
            cache.require_writable()
        if device == "npu" and settings.use_cache:
            with self.__timing("cache"):
                self.__folders.redirect()
        super().__init__(vllm_config, local_rank, rank, *rest, **more)
        self.__folders.redirect_static_kernels()

    def init_device(self) -> None:
        with self.__during_init, self.__folders.running_kernels():
            super().init_device()
            self.__restore_plan()  # for a worker that has no `_init_device`

    def _init_device(self) -> Any:
        """vllm-ascend sets the device here, and then makes a model runner that launches kernels."""
        device = super()._init_device()
        self.__restore_plan()
        self.__during_init.enter_context(self.__folders.starting())
        return device

    def load_model(self, *arguments: Any, **keywords: Any) -> None:
        config, settings = self.__config, self.__settings
        self.__seconds["imports"] = time.time() - config.start_time - self.__seconds["cache"]
        with self.__timing("weights"), self.__folders.starting():
            super().load_model(*arguments, **keywords)
        with self.__timing("cache"):
            self.__folders.restore_graphs(compat.models_of(self), self.device)
        if config.own_capture:
            from graph_backend.vllm_plugin.graph_layer import GraphLayer  # it needs vLLM 0.35

            self.__graphs = GraphLayer(self, settings, self.__cache, config.batch_sizes)
            return
        self.__graphs = EngineGraphs(
            self.__folders, settings, config.batch_sizes, self.__until_shutdown
        )
        if not config.warm.check_only:
            self.__graphs.report_misses()

    def determine_available_memory(self) -> int:
        own_capture = self.__config.own_capture
        # Ranks that run our graphs agree on one size. Others may be unlike stages of a pipeline.
        owner = "all" if own_capture else self.__global_rank
        self.__kv.describe(self.get_model(), compat.kv_cache_layers(self), owner)
        if self.__config.warm.check_only and not own_capture:  # a profiling run would compile
            return self.__kv.guess(self.requested_memory - self.model_runner.model_memory_usage)
        with self.__timing("profiling"), self.__folders.starting():
            measured = super().determine_available_memory()
        return self.__kv.choose(int(measured), get_tp_group().cpu_group if own_capture else None)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.__kv.note_allocation(kv_cache_config)
        if self.__config.own_capture or not self.__config.warm.check_only:
            with self.__timing("profiling"), self.__folders.starting():
                super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        graphs = self.__graphs
        if self.__config.warm.check_only:
            with self.__timing("compile"):
                graphs.check(self.__kv.plan_id)
            return compat.compilation_times(0.0)
        if not isinstance(graphs, EngineGraphs):
            with self.__timing("compile"):
                graphs.prepare(self.__kv.plan_id)
            self.tuned_kernels = graphs.kernels  # the CPU's worker also calls them outside graphs
        # On Ascend, this captures the platform's ACL graphs. Any of ours run inside them.
        with self.__timing("capture"), self.__folders.starting():
            times = super().compile_or_warm_up_model()
        with self.__timing("cache"):
            self.__kv.record()
            self.__folders.started(self.__seconds["compile"], self.__kv.plan_id)
            if isinstance(graphs, EngineGraphs):
                graphs.started(self.model_runner, self.__cache, self.__seconds["compile"])
        self.__log_start()
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        tokens = scheduler_output.num_scheduled_tokens.values()
        per_request = self.__tokens_per_request
        is_decode = 0 < max(tokens, default=0) <= per_request
        is_decode &= per_request == 1 or not scheduler_output.scheduled_new_reqs
        graphs, started = self.__graphs, time.perf_counter()
        if isinstance(graphs, EngineGraphs):
            graphs.replayed_tokens = None
        else:
            graphs.is_prefill, graphs.has_run_eagerly = not is_decode, False
        with self.__folders.running_kernels():
            output = super().execute_model(scheduler_output)
        if isinstance(graphs, EngineGraphs):
            padded = graphs.replayed_tokens
        else:
            graphs.is_prefill = False  # a capture follows the warm-up's last step
            padded = None if graphs.has_run_eagerly else self.__counters.bucket_for(sum(tokens))
        if is_decode and self.__folders.is_serving:
            self.__counters.add_step(sum(tokens), padded, per_request)
            if self.__logs_steps:
                took = (time.perf_counter() - started) * 1000
                tell(f"decode step of {len(tokens)}: {took:.2f} ms")
        return output

    def sample_tokens(self, grammar_output: Any) -> Any:
        with self.__folders.running_kernels():
            return super().sample_tokens(grammar_output)

    def graph_report(self) -> dict[str, Any]:
        """Returns this rank's part of what `warm --json` prints."""
        self.__folders.publish()  # requests may have built kernels
        rank = {"rank": self.__global_rank}
        return {
            "model": str(self.vllm_config.model_config.model),
            "graphs": [dataclasses.asdict(each) | rank for each in self.__graphs.reports],
            "folders": [each | rank for each in self.__folders.report()],
            "misses": [each | rank for each in self.__graphs.misses],
            "kv_cache": self.__kv.report(),
            "seconds": {"graphs": round(self.__seconds["compile"], 3)},
            "counters": {str(name): count for name, count in self.__counters.counts.items()},
        }

    def shutdown(self) -> None:
        with self.__until_shutdown:
            with contextlib.suppress(CacheError):
                self.__folders.publish()  # first, since vLLM kills a worker that is slow to stop
            self.__folders.is_serving = False
            super().shutdown()

    def __restore_plan(self) -> None:
        with self.__timing("cache"):
            self.__folders.restore_plan(self.__rank)

    @contextlib.contextmanager
    def __timing(self, stage: str) -> Iterator[None]:
        """The engine may compile in any stage, and that time counts as "compile"."""
        started, before = time.perf_counter(), compat.compile_seconds(self.__vllm_config)
        yield
        compiling = compat.compile_seconds(self.__vllm_config) - before
        self.__seconds[stage] += time.perf_counter() - started - compiling
        self.__seconds["compile"] += compiling

    def __log_start(self) -> None:
        graphs, seconds = self.__graphs, self.__seconds
        hits = sum(report.status == "hit" for report in graphs.reports)
        self.__counters.add("hits", hits)
        self.__counters.add("misses", compiled := len(graphs.reports) - hits)
        logger.info(
            f"graph mode: {hits} hit and {compiled} compiled in {seconds['compile']:.2f} s, "
            f"for batch sizes {list(self.__config.batch_sizes)}; {self.__kv}"
        )
        stages = ", ".join(f"{name} {took:.1f} s" for name, took in seconds.items())
        logger.info(f"graph mode: the start took {sum(seconds.values()):.1f} s: {stages}")
        if current_platform.device_type == "npu":
            restored, added = self.__folders.counts()
            pieces = graphs.compiled_pieces if isinstance(graphs, EngineGraphs) else 0
            logger.info(
                f"graph mode: restored {restored}; the engine compiled {pieces} graph pieces, "
                f"and added {added}"
            )


__getattr__ = subclasses_of(GraphWorker)
