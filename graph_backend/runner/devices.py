"""What the runner does differently on each kind of device."""

from typing import Any

import torch

from graph_backend._errors import SettingError, summary
from graph_backend._memory import host_budget
from graph_backend.kernels import ascend
from graph_backend.runner import architecture, attention
from graph_backend.runner.options import RunnerOptions

# An estimate of what the vendor's graph engine takes for itself, beside the graphs' tensors.
_GRAPH_ENGINE_BYTES = 512 * 2**20


class Host:
    block_size = 16
    torch_device = torch.device("cpu")

    def dtype(self, wanted: str, config: Any) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, "float32" if wanted == "auto" else wanted)
        return dtype

    def kv_budget(self, model: Any, options: RunnerOptions, max_model_len: int) -> int:
        return host_budget(options.gpu_memory_utilization)

    def synchronize(self) -> None:
        """Wait for the device's queued work. A CPU has none."""


class Npu(Host):
    block_size = 128

    def __init__(self, name: str) -> None:
        self._npu = ascend.torch_npu().npu
        if not self._npu.is_available():
            raise SettingError("no NPU was found; run `graph-cache doctor`, or use the device cpu")
        index = int(name.partition(":")[2] or self._npu.current_device())
        if index >= (count := self._npu.device_count()):
            raise SettingError(f"the device is {name}, but the last NPU is npu:{count - 1}")
        self.torch_device = torch.device("npu", index)
        self._npu.set_device(self.torch_device)

    def dtype(self, wanted: str, config: Any) -> torch.dtype:
        if wanted == "auto":  # the vendor's attention takes no float32
            is_half = getattr(config, "dtype", None) == torch.float16
            return torch.bfloat16 if ascend.has_bfloat16() and not is_half else torch.float16
        if wanted == "bfloat16" and not ascend.has_bfloat16():
            raise SettingError(f"the chip {ascend.chip()} has no bfloat16; use the dtype float16")
        return super().dtype(wanted, config)

    def kv_budget(self, model: Any, options: RunnerOptions, max_model_len: int) -> int:
        """The allowed share of the device, less what is taken and what steps will take."""
        prefill = self._peak(model, 1, max_model_len)
        # Graphs share their working memory, and keep it while a prefill runs.
        graphs = _GRAPH_ENGINE_BYTES + 2 * self._peak(model, options.max_num_seqs, 1)
        self._npu.empty_cache()
        free, total = self._npu.mem_get_info()
        share = int(total * options.gpu_memory_utilization)
        return max(share - int(total - free) - prefill - (graphs if options.graphs else 0), 0)

    def synchronize(self) -> None:
        self._npu.synchronize()

    def _peak(self, model: Any, rows: int, length: int) -> int:
        before = self._npu.memory_allocated()
        self._npu.reset_peak_memory_stats()
        positions = torch.arange(length, device=self.torch_device).repeat(rows, 1)
        try:
            with torch.no_grad():
                architecture.last_logits(model, positions * 0, positions, attention.Probe())
            self.synchronize()
        except RuntimeError as error:
            raise SettingError(
                f"a profiling run of {rows} x {length} tokens failed ({summary(error)}); "
                "lower max_model_len or max_num_seqs"
            ) from error
        return int(self._npu.max_memory_allocated() - before)


def choose(wanted: str) -> Host:
    if wanted.startswith("npu") or (wanted == "auto" and ascend.is_available()):
        return Npu(wanted)
    return Host()
