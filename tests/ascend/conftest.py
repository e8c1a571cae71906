"""This suite runs on the real torch-npu, over a mock of CANN: `make test-ascend`."""

import importlib.util

import pytest
import torch
from support import processes

if importlib.util.find_spec("mock_cann") is None:
    raise pytest.UsageError("these tests need the mock NPU: tests/ascend/run pytest tests/ascend")

from mock_cann import graph_engine

processes.PRELOADED[1:1] = ["torch_npu", "torchair._ge_concrete_graph.ge_converter.custom"]


@pytest.fixture(autouse=True)
def unused_device():
    from graph_backend.kernels.library import absence

    graph_engine.events.clear()
    graph_engine.loaded.clear()
    absence.cache_clear()
    torch.compiler.reset()
