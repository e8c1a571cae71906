"""The Ascend software stack and chip, as this process finds them."""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

import psutil
import torch

from graph_backend import _torch_private as private
from graph_backend import _versions
from graph_backend._errors import SettingError, summary
from graph_backend._identity import content_digest, this_start
from graph_backend._log import warn_once
from graph_backend.devices import vendor_output
from graph_backend.devices.base import Device, DummyRun
from graph_backend.settings import Settings, from_variable

UNKNOWN = "unknown"
NZ = 29
_PLAIN_FORMATS = (0, 1, 2, 30)  # NCHW, NHWC, ND and NCDHW
# An estimate of what the vendor's graph engine takes for itself, beside the graphs' tensors.
_GRAPH_ENGINE_BYTES = 512 * 2**20
# CANN is gigabytes of libraries and compilers, too much to identify by its content at each start.
_FIX_IF_UNKNOWN = {
    "cann": "CANN's version is unknown, so set ASCEND_HOME_PATH to its folder",
    "driver": "the driver's version is unknown, so mount /usr/local/Ascend/driver/version.info",
    "chip": "the chip is unknown, so set SOC_VERSION",
}


class Npu(Device):
    block_size = 128
    max_num_batched_tokens = 2048

    def __init__(self, name: str) -> None:
        self._npu = torch_npu().npu
        if not self._npu.is_available():
            raise SettingError("no NPU was found; run `graph-cache doctor`, or use the device cpu")
        index = int(name.partition(":")[2] or self._npu.current_device())
        count = self._npu.device_count()
        if index >= count:
            raise SettingError(f"the device is {name}, but the last NPU is npu:{count - 1}")
        self.torch_device = torch.device("npu", index)
        self._npu.set_device(self.torch_device)

    def dtype(self, wanted: str, of_checkpoint: torch.dtype | None) -> torch.dtype:
        if wanted == "auto":  # the vendor's attention takes no float32
            is_half = of_checkpoint == torch.float16
            return torch.bfloat16 if has_bfloat16() and not is_half else torch.float16
        if wanted == "bfloat16" and not has_bfloat16():
            raise SettingError(f"the chip {chip()} has no bfloat16; use the dtype float16")
        dtype: torch.dtype = getattr(torch, wanted)
        return dtype

    def step_bytes(self, settings: Settings, prefill_tokens: int, dummy_run: DummyRun) -> int:
        for_steps = self._peak(dummy_run, 1, prefill_tokens)
        decode = self._peak(dummy_run, settings.buckets()[-1], 1)
        if settings.graph_mode:
            # Graphs share their working memory, and keep it while a prefill runs.
            for_steps += _GRAPH_ENGINE_BYTES + 2 * decode
        return for_steps

    def kv_budget(self, settings: Settings, step_bytes: int) -> int:
        """Returns the allowed share of the device, less what is taken and what steps will take."""
        self._npu.empty_cache()
        free, total = self._npu.mem_get_info()
        share = int(total * settings.gpu_memory_utilization)
        return max(share - int(total - free) - step_bytes, 0)

    def synchronize(self) -> None:
        self._npu.synchronize()

    def _peak(self, dummy_run: DummyRun, rows: int, length: int) -> int:
        before = self._npu.memory_allocated()
        self._npu.reset_peak_memory_stats()
        try:
            dummy_run(rows, length)
            self.synchronize()
        except RuntimeError as error:
            raise SettingError(
                f"a profiling run of {rows} x {length} tokens failed ({summary(error)}); "
                "lower max_num_batched_tokens or max_num_seqs"
            ) from error
        return int(self._npu.max_memory_allocated() - before)


@functools.cache
def torch_npu() -> Any:
    if importlib.util.find_spec("torch_npu") is None:
        raise SettingError("an NPU needs torch-npu; install ascend-graph[npu], or use the CPU")
    try:
        is_new = "torch_npu" not in sys.modules
        with vendor_output.diverted() if is_new else contextlib.nullcontext():
            module = importlib.import_module("torch_npu")
    except Exception as error:
        cause = f"torch-npu cannot be imported to use an NPU ({summary(error)})"
        raise SettingError(f"{cause}; {_versions.NO_CANN_FIX}") from error
    _versions.warn_if_untested("torch-npu", module.__version__)
    return module


def is_available() -> bool:
    try:
        return bool(torch_npu().npu.is_available())
    except SettingError:
        return False


def chip() -> str:
    return (
        _ask_vendor(lambda: torch_npu().npu.get_device_name()) or from_variable("chip") or UNKNOWN
    )


def has_bfloat16() -> bool:
    """Whether the chip is an A2 or a later one. The first 910 and the 310s have no bfloat16."""
    # torch-npu says yes for any chip that its list has after the A2, which includes the 310B.
    return bool(torch_npu().npu.is_bf16_supported()) and "310" not in chip()


def internal_format(tensor: torch.Tensor) -> int | None:
    """Returns the number of a tiled format, such as 29 for NZ, or None for plain rows."""
    if private.has_operator_overrides(tensor):
        return None
    with private.outside_tracing():
        number = int(torch.ops.npu.get_npu_format(tensor))
    return None if number in _PLAIN_FORMATS else number


def as_nz(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor into the tiles that the device's matmuls read."""
    config = torch_npu().npu.config
    was_allowed = torch_npu()._C._npu_getOption("ALLOW_INTERNAL_FORMAT") == b"enable"
    # Left on, this would change the formats of the whole process's convolutions.
    config.allow_internal_format = True
    try:
        tiled: torch.Tensor = torch_npu().npu_format_cast(tensor, NZ)
    finally:
        config.allow_internal_format = was_allowed
    return tiled


def identity() -> dict[str, str]:
    """Returns what graphs that were built here depend on."""

    def of(part: str) -> str | None:
        return _ask_vendor(lambda: torch_npu().npu.utils.get_cann_version(part))

    found = {
        "torch_npu": str(torch_npu().__version__),
        "cann": of("CANN") or _versions.cann_on_disk(from_variable("cann_home")) or UNKNOWN,
        "driver": of("DRIVER") or _versions.driver_on_disk() or _driver_library() or UNKNOWN,
        "chip": chip(),
    }
    unknown = [part for part in _FIX_IF_UNKNOWN if found[part] == UNKNOWN]
    if not unknown:
        return found
    warn_once(
        "each start compiles again, since an upgrade would go unseen: "
        + "; ".join(_FIX_IF_UNKNOWN[part] for part in unknown)
    )
    return found | this_start()


@functools.cache
def _driver_library() -> str | None:
    """A container often has the driver's libraries, but not the file with its version."""
    with contextlib.suppress(OSError):
        for mapped in psutil.Process().memory_maps():
            if os.path.basename(mapped.path) == "libascend_hal.so":
                return f"build {content_digest(mapped.path)[:16]}"
    return None


def _ask_vendor(question: Callable[[], object]) -> str | None:
    with contextlib.suppress(Exception):  # what the vendor raises differs between releases
        return str(question() or "") or None
    return None
