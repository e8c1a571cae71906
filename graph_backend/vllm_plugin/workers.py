"""Our worker: graph mode over whichever worker the platform has chosen.

vLLM asks this module for a name such as `vllm_ascend:worker:worker:NPUWorker`.
"""

import functools
import pkgutil
from typing import TYPE_CHECKING, Any

from vllm.v1.worker.worker_base import CompilationTimes

from graph_backend.vllm_plugin.rank import Rank

Worker = Any if TYPE_CHECKING else object


class GraphWorker(Worker):  # type: ignore[misc,valid-type]
    """vLLM calls these in the order in which they stand."""

    def __init__(self, vllm_config: Any, local_rank: int, rank: int, *rest: Any, **more: Any):
        self.graph_mode = Rank(vllm_config, rank)
        super().__init__(vllm_config, local_rank, rank, *rest, **more)

    def _init_device(self) -> Any:
        """vllm-ascend's own. Its model runner, which comes next, already launches kernels."""
        device = super()._init_device()
        self.graph_mode.device_is_set()
        return device

    def init_device(self) -> None:
        with self.graph_mode.setting_up():
            super().init_device()

    def load_model(self, *arguments: Any, **keywords: Any) -> None:
        with self.graph_mode.loading_weights():
            super().load_model(*arguments, **keywords)
        self.graph_mode.model_is_loaded(self)

    def determine_available_memory(self) -> int:
        mode = self.graph_mode
        mode.describe_kv(self.get_model(), self.get_kv_cache_layer_configs())
        if mode.only_looks and not mode.captures:  # the engine would compile in its profiling run
            return mode.kv.guess(self.requested_memory - self.model_runner.model_memory_usage)
        with mode.stage("profiling"):
            measured = super().determine_available_memory()
        return mode.choose_kv(int(measured))

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.graph_mode.kv.allocated(kv_cache_config)
        if self.graph_mode.captures or not self.graph_mode.only_looks:
            with self.graph_mode.stage("profiling"):
                super().initialize_from_config(kv_cache_config)

    def compile_or_warm_up_model(self) -> Any:
        self.graph_mode.prepare()
        if self.graph_mode.only_looks:
            return CompilationTimes(0.0, 0.0)
        # On Ascend, this captures the platform's ACL graphs. Any of ours run inside them.
        with self.graph_mode.stage("capture"):
            times = super().compile_or_warm_up_model()
        self.graph_mode.started(self.model_runner)
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        with self.graph_mode.step(scheduler_output):
            return super().execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        with self.graph_mode.guarded():
            return super().sample_tokens(grammar_output)

    def graph_report(self) -> dict[str, Any]:
        return self.graph_mode.report()

    def shutdown(self) -> None:
        with self.graph_mode.stopping():
            super().shutdown()


@functools.cache
def __getattr__(name: str) -> type:
    if ":" not in name:
        raise AttributeError(name)
    base = pkgutil.resolve_name(name.replace(":", "."))
    return type(f"Graph{base.__name__}", (GraphWorker, base), {})
