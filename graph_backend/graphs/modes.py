"""torch's process-wide switches that change what an operator computes.

They are in the cache key, a trace must leave them as they are, and a call must find them so.
"""

import functools
from typing import NamedTuple

import torch

from graph_backend import _torch_private as private

_has_autocast = functools.cache(torch.amp.is_autocast_available)


class Modes(NamedTuple):
    default_dtype: torch.dtype
    default_device: str
    autocast: torch.dtype | str  # or "off"
    autocast_dtype: torch.dtype | None  # also while it is off, for a model that turns it on itself
    deterministic: bool

    @classmethod
    def current(cls, device: str) -> "Modes":
        """Reads the modes for one type of device. This runs at each call, so it makes no text."""
        dtype = torch.get_autocast_dtype(device) if _has_autocast(device) else None
        return cls(
            torch.get_default_dtype(),
            private.default_device(),
            dtype if dtype and torch.is_autocast_enabled(device) else "off",
            dtype,
            torch.are_deterministic_algorithms_enabled(),
        )

    def for_key(self) -> dict[str, str]:
        """Leaves out the default device's index, which differs from rank to rank."""
        portable = self._replace(default_device=self.default_device.partition(":")[0])
        return {name: str(value) for name, value in portable._asdict().items()}
