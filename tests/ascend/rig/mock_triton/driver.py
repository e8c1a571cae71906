"""The one active driver. Few cores, since the interpreter runs one program for each."""

import types

from triton.backends import driver
from triton.backends.compiler import GPUTarget

_PROPERTIES = {"num_aicore": 1, "num_vectorcore": 2}


def _torch():
    """This module loads in the middle of `import triton`, and torch-npu needs all of Triton."""
    import torch

    return torch


class Driver(driver.DriverBase):
    utils = types.SimpleNamespace(get_device_properties=lambda device: _PROPERTIES)

    @classmethod
    def is_active(cls):
        return True

    def get_current_target(self):
        return GPUTarget("npu", _torch().npu.get_device_name(), 0)

    def get_current_device(self):
        return _torch().npu.current_device()

    def get_active_torch_device(self):
        return _torch().device("npu", self.get_current_device())

    def get_benchmarker(self):
        return lambda kernel, quantiles: [1.0] * len(quantiles)


Driver.__abstractmethods__ = frozenset()
