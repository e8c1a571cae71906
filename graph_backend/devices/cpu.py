"""The host's processor and memory."""

import contextlib
import functools
import platform
import sys
from pathlib import Path

import psutil
import torch

from graph_backend import _processor
from graph_backend.devices.base import Device, DummyRun
from graph_backend.settings import Settings

_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
)


class Cpu(Device):
    torch_device = torch.device("cpu")
    block_size = 16
    max_num_batched_tokens = 512

    def dtype(self, wanted: str, of_checkpoint: torch.dtype | None) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, "float32" if wanted == "auto" else wanted)
        return dtype

    def step_bytes(self, settings: Settings, prefill_tokens: int, dummy_run: DummyRun) -> int:
        return 0  # the cache's pages cost nothing until they are used

    def kv_budget(self, settings: Settings, step_bytes: int) -> int:
        return host_budget(settings.gpu_memory_utilization)

    def synchronize(self) -> None:
        """A CPU queues no work."""


@functools.cache
def identity() -> dict[str, str]:
    """Returns what native code that was built here depends on."""
    return {
        "platform": f"{sys.platform} {platform.machine()}",
        "cpu.capability": torch.backends.cpu.get_cpu_capability(),
        "cpu.features": " ".join(_processor.features()),
    }


@functools.cache
def has_bfloat16_matrices() -> bool:
    """Whether one instruction multiplies bfloat16 matrices, as with AMX and on newer Arm cores."""
    return not {"amx_bf16", "bf16"}.isdisjoint(_processor.features())


@functools.cache
def is_intel() -> bool:
    return "GenuineIntel" in _processor.cpuinfo("vendor_id")


def host_budget(utilization: float, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Returns a share of the memory that is free now, within the container's limit."""
    free = psutil.virtual_memory().available
    for limit, used, details, reclaimable in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # no such limit
            counters = dict(line.split() for line in (cgroup / details).read_text().splitlines())
            taken = int((cgroup / used).read_text()) - int(counters[reclaimable])
            free = min(free, int((cgroup / limit).read_text()) - taken)
    return int(max(free, 0) * utilization)
