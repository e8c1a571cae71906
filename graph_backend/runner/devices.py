"""What the runner does differently on each kind of device."""

from typing import Any

import torch

from graph_backend._errors import SettingError
from graph_backend.config import GraphConfig
from graph_backend.runner import memory
from graph_backend.runner.kv_cache import KVLayout
from graph_backend.runner.options import RunnerOptions


class Host:
    type = "cpu"
    block_size = 16

    def __init__(self) -> None:
        self.torch_device = torch.device("cpu")

    def dtype(self, wanted: str, config: Any) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, "float32" if wanted == "auto" else wanted)
        return dtype

    def require_support(self, layout: KVLayout, graphs: GraphConfig | None) -> None:
        """Raises if the device's operators cannot take these shapes. The CPU's take any."""

    def kv_budget(self, model: Any, layout: KVLayout, options: RunnerOptions, length: int) -> int:
        return memory.host_budget(options.gpu_memory_utilization)


def choose(wanted: str) -> Host:
    if wanted.startswith("npu"):
        raise SettingError("no NPU was found; use the device cpu")
    return Host()
