"""All that differs by device: identity, memory, defaults and limits."""

from graph_backend.devices import npu
from graph_backend.devices.base import Device
from graph_backend.devices.cpu import Cpu


def choose(wanted: str) -> Device:
    """From the setting `device`."""
    if wanted.startswith("npu") or (wanted == "auto" and npu.is_available()):
        return npu.Npu(wanted)
    return Cpu()
