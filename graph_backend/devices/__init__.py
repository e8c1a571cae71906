"""All that differs by device: identity, memory, defaults and limits."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from graph_backend._errors import InputError
from graph_backend.devices import npu
from graph_backend.devices.base import Device
from graph_backend.devices.cpu import Cpu

CPU = torch.device("cpu")


def choose(wanted: str) -> Device:
    """Returns the device that the setting `device` names."""
    if wanted.startswith("npu") or (wanted == "auto" and npu.is_available()):
        return npu.Npu(wanted)
    return Cpu()


def accelerators(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    """Returns the distinct devices of these tensors, apart from the CPU and meta."""
    return list(dict.fromkeys(t.device for t in tensors if not (t.is_cpu or t.is_meta)))


def require_one(used: Sequence[torch.device], label: str) -> None:
    """An entry holds no device's index, so it could not tell two devices apart."""
    if len(set(used)) > 1:
        names = " and ".join(sorted(map(str, set(used))))
        raise InputError(f"{label} uses {names}, but a graph runs on one device; move it to one")


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """Makes `device` this thread's current one, which is the one that stored code uses."""
    if device == CPU:
        return nullcontext()
    return torch.get_device_module(device).device(device)  # type: ignore[no-any-return]


def running_on(device: torch.device, function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function so that it runs with `device` selected."""
    if device == CPU:
        return function
    module = torch.get_device_module(device)

    def run(*arguments: Any) -> Any:
        if module.current_device() == device.index:
            return function(*arguments)
        with selected(device):
            return function(*arguments)

    return run


def format_note(tensor: torch.Tensor) -> str:
    """Says for a key how a device has tiled the tensor, which its strides do not show."""
    tiling = npu.internal_format(tensor) if tensor.device.type == "npu" else None
    return f" in format {tiling}" if tiling else ""


def fork_rng(tensors: Sequence[torch.Tensor]) -> AbstractContextManager[Any]:
    """Puts back the random state of the host, and of these tensors' devices."""
    devices = accelerators(tensors)
    if not devices:
        return torch.random.fork_rng(devices=[])  # type: ignore[no-any-return]
    return torch.random.fork_rng(devices, device_type=devices[0].type)  # type: ignore[no-any-return]
