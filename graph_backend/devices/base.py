"""What the runner asks of a device."""

from collections.abc import Callable
from typing import Protocol

import torch

from graph_backend.settings import Settings

DummyRun = Callable[[int, int], object]  # runs the model on so many rows of so many tokens


class Device(Protocol):
    torch_device: torch.device
    block_size: int  # the default
    max_num_batched_tokens: int  # the default

    def dtype(self, wanted: str, of_checkpoint: torch.dtype | None) -> torch.dtype:
        """Resolves the setting `dtype`, which may be `auto`."""

    def step_bytes(self, settings: Settings, prefill_tokens: int, dummy_run: DummyRun) -> int:
        """Returns the memory to keep free for steps."""

    def kv_budget(self, settings: Settings, step_bytes: int) -> int:
        """Returns the bytes that the KV cache may take."""

    def synchronize(self) -> None:
        """Waits for the device's queued work."""
