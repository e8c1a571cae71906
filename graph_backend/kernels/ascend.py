"""The Ascend software stack and chip, as this process finds them."""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

from graph_backend import _versions, config
from graph_backend._errors import SettingError, summary
from graph_backend._log import warn_once

UNKNOWN = "unknown"


@functools.cache
def torch_npu() -> Any:
    if importlib.util.find_spec("torch_npu") is None:
        raise SettingError("an NPU needs torch-npu; install ascend-graph[npu], or use the CPU")
    try:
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
    return _asked(lambda: torch_npu().npu.get_device_name()) or config.chip() or UNKNOWN


def has_bfloat16() -> bool:
    """A2, A3 and later chips do. The first 910 and the 310s do not."""
    return chip().lower().startswith(("ascend910b", "ascend910_9", "ascend95"))


def versions() -> dict[str, str]:
    def of(part: str) -> str | None:
        return _asked(lambda: torch_npu().npu.utils.get_cann_version(part))

    found = {
        "torch_npu": str(torch_npu().__version__),
        "cann": of("CANN") or _versions.cann_on_disk() or UNKNOWN,
        "driver": of("DRIVER") or _versions.driver_on_disk() or UNKNOWN,
        "chip": chip(),
    }
    if found["cann"] == UNKNOWN:
        warn_once("CANN's version is unknown, so an upgrade would go unseen; set ASCEND_HOME_PATH")
    return found


def _asked(question: Callable[[], object]) -> str | None:
    with contextlib.suppress(Exception):  # what the vendor raises differs between releases
        return str(question() or "") or None
    return None
