"""Describes a plain CPU to vLLM, and turns off what only an accelerator can do."""

import os
from typing import Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum

from graph_backend._errors import SettingError
from graph_backend.vllm_plugin import NAME, switch


class CpuPlatform(Platform):  # type: ignore[misc]
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    device_control_env_var = "ASCEND_GRAPH_HOST_DEVICES"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode, CUDAGraphMode  # it imports this module

        if switch.is_on(vllm_config.additional_config):
            raise SettingError(f"graph mode needs our general plugin; add {NAME} to VLLM_PLUGINS")
        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        if parallel.pipeline_parallel_size > 1 or vllm_config.speculative_config:
            raise SettingError("the CPU platform has no pipelines or speculation; turn that off")
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.CpuWorker"
        parallel.disable_custom_all_reduce = True
        vllm_config.scheduler_config.async_scheduling = False
        compilation.cudagraph_mode, compilation.cudagraph_capture_sizes = CUDAGraphMode.NONE, []
        if compilation.mode == CompilationMode.VLLM_COMPILE:  # as on vLLM's own CPU platform
            compilation.mode, compilation.backend = CompilationMode.DYNAMO_TRACE_ONCE, "inductor"
            compilation.ir_enable_torch_wrap = False
        # OpenMP's threads do not survive a fork.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

    @classmethod
    def get_attn_backend_cls(cls, selected: Any, attn_selector_config: Any, **more: Any) -> str:
        if attn_selector_config.use_mla:
            raise SettingError("the CPU platform has no MLA attention; set VLLM_MLA_DISABLE=1")
        return f"{__package__}.attention.CpuAttentionBackend"

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def get_device_total_memory(cls, device_id: int = 0) -> int:
        return psutil.virtual_memory().total

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def num_compute_units(cls, device_id: int = 0) -> int:
        return torch.get_num_threads()

    @classmethod
    def inference_mode(cls) -> Any:
        return torch.no_grad()

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return True

    @classmethod
    def use_custom_op_collectives(cls) -> bool:
        return True

    @classmethod
    def import_kernels(cls) -> None:
        """This build of vLLM has no kernels."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is no device to choose."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """vLLM seeds the CPU itself."""
