"""Our worker: graph mode over whichever worker the platform has chosen.

vLLM asks this module for a name such as `vllm_ascend:worker:worker:NPUWorker`.
"""

import functools
import pkgutil
from typing import TYPE_CHECKING, Any

from vllm.v1.worker.worker_base import CompilationTimes

from graph_backend.vllm_plugin.graph_layer import GraphLayer

Worker = Any if TYPE_CHECKING else object


class GraphWorker(Worker):  # type: ignore[misc,valid-type]
    """vLLM calls these in the order in which they stand."""

    def load_model(self, *arguments: Any, **keywords: Any) -> None:
        super().load_model(*arguments, **keywords)
        self.graph_layer = GraphLayer(self.vllm_config, self.get_model(), self.device, self.rank)

    def get_kv_cache_layer_configs(self) -> Any:
        self._graph_kv_layers = super().get_kv_cache_layer_configs()
        return self._graph_kv_layers

    def determine_available_memory(self) -> int:
        return self.graph_layer.plan_kv(super().determine_available_memory(), self._graph_kv_layers)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        super().initialize_from_config(kv_cache_config)
        self._graph_kv_blocks = kv_cache_config.num_blocks

    def compile_or_warm_up_model(self) -> Any:
        if not self.graph_layer.prepare(self._graph_kv_blocks):
            return CompilationTimes(0.0, 0.0)
        # On Ascend, this captures the platform's ACL graphs, with ours running inside them.
        return super().compile_or_warm_up_model()

    def execute_model(self, scheduler_output: Any) -> Any:
        with self.graph_layer.counting(scheduler_output.num_scheduled_tokens.values()):
            return super().execute_model(scheduler_output)

    def graph_report(self) -> dict[str, Any]:
        return self.graph_layer.report()


@functools.cache
def __getattr__(name: str) -> type:
    if ":" not in name:
        raise AttributeError(name)
    base = pkgutil.resolve_name(name.replace(":", "."))
    return type(f"Graph{base.__name__}", (GraphWorker, base), {})
