"""A worker around vLLM's pure-torch model runner, which brings its sampler and request state."""

import copy
import mmap
from collections.abc import Callable, Mapping
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401 - makes torch's accelerator calls harmless
from vllm.config import CompilationMode, set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner
from vllm.v1.worker.worker_base import WorkerBase

from graph_backend import kernels, kv_sizing
from graph_backend.devices.cpu import host_budget
from graph_backend.kernels.cpu import CPU_KERNELS, is_faster_than_torch
from graph_backend.vllm_plugin import compat
from graph_backend.vllm_plugin.cpu_platform import bookkeeping

# With shared prefixes a cache can use any size, and a host's free memory floats by gigabytes.
_SHARED_PREFIX_BYTES = 4 * 2**30


class CpuWorker(WorkerBase):  # type: ignore[misc]
    model_runner: Any
    tuned_kernels: Mapping[Any, Any] | None = None  # graph mode loads them with its graphs

    def init_device(self) -> None:
        self.device, parallel = torch.device("cpu"), self.parallel_config
        init_distributed_environment(
            parallel.world_size, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        ensure_model_parallel_initialized(parallel.tensor_parallel_size, 1)
        if self.compilation_config.mode == CompilationMode.NONE:
            torch.compiler.set_stance("force_eager")  # or vLLM's helpers compile in mid-request
        bookkeeping.install()
        torch.accelerator.empty_host_cache = lambda: None  # vLLM's teardown calls it
        set_random_seed(self.model_config.seed)
        self.model_runner = StandaloneCPUModelRunner(self.vllm_config, self.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.load_model(load_dummy_weights)

    def get_model(self) -> Any:
        return self.model_runner.get_model()

    def get_supported_tasks(self) -> Any:
        return self.model_runner.get_supported_tasks()

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len
        self.model_runner.update_max_model_len(max_model_len)

    def get_kv_cache_layer_configs(self) -> Any:
        return self.model_runner.get_kv_cache_layer_configs()

    def determine_available_memory(self) -> int:
        if exact := self.cache_config.kv_cache_memory_bytes:
            return int(exact)
        layers = self.model_runner.get_kv_cache_layer_configs().values()
        one = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        free = host_budget(self.cache_config.resolved_gpu_memory_utilization)
        wanted = max(_SHARED_PREFIX_BYTES, 2 * one) + kv_sizing.tolerance_bytes()
        return int(min(free // self.parallel_config.local_world_size, wanted))

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self.cache_config.hash_block_size = kv_cache_config.hash_block_size

        def untouched_pages(size: int, device: torch.device) -> torch.Tensor:
            return torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.int8)

        with compat.kv_cache_allocator(untouched_pages):
            self.model_runner.initialize_kv_cache(kv_cache_config)
        for layer in self._attention_layers():
            layer.impl.bind(layer.kv_cache)

    def compile_or_warm_up_model(self) -> Any:
        if (tuned := self.tuned_kernels) is not None:
            for layer in self._attention_layers():
                layer.impl.use(tuned)
            if kernels.linear in tuned:
                _use_for_logits(self.get_model(), tuned[kernels.linear])
        elif self.compilation_config.mode != CompilationMode.NONE:
            self.model_runner.profile_run()  # vLLM's own compiler runs at the first call
        set_random_seed(self.model_config.seed)
        return compat.compilation_times(self.compilation_config.compilation_time)

    def execute_model(self, scheduler_output: Any) -> Any:
        return self.model_runner.execute_model(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self.model_runner.sample_tokens(grammar_output)

    def reset_encoder_cache(self) -> None:
        self.model_runner.reset_encoder_cache()

    def _attention_layers(self) -> list[Any]:
        layers = self.compilation_config.static_forward_context.values()
        return [layer for layer in layers if hasattr(getattr(layer, "impl", None), "bind")]


def _use_for_logits(model: Any, linear: Callable[..., Any]) -> None:
    """vLLM computes logits outside the model's forward pass, and so outside our graphs."""
    head = getattr(model, "lm_head", None)
    if head is None or type(head.quant_method) is not UnquantizedEmbeddingMethod:
        return
    stock, takes = head.quant_method.apply, CPU_KERNELS[kernels.linear].takes

    def apply(layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        given = x, [layer.weight], [bias]
        fits = x.ndim == 2 and x.size(1) == layer.weight.size(1)
        fits = fits and is_faster_than_torch(len(x), x.size(1), x.dtype, x.dtype)
        return linear(*given)[0] if fits and takes(*given) else stock(layer, x, bias)

    head.quant_method = copy.copy(head.quant_method)
    head.quant_method.apply = apply
