"""All that differs by device: identity, memory, defaults and limits."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from graph_backend.devices import npu
from graph_backend.devices.base import Device
from graph_backend.devices.cpu import Cpu


def choose(wanted: str) -> Device:
    """From the setting `device`."""
    if wanted.startswith("npu") or (wanted == "auto" and npu.is_available()):
        return npu.Npu(wanted)
    return Cpu()


def fork_rng(tensors: Sequence[torch.Tensor]) -> AbstractContextManager[Any]:
    """Puts back the random state of the host, and of these tensors' devices."""
    devices = list({tensor.device for tensor in tensors if not tensor.is_cpu})
    if not devices:
        return torch.random.fork_rng(devices=[])  # type: ignore[no-any-return]
    return torch.random.fork_rng(devices, device_type=devices[0].type)  # type: ignore[no-any-return]
