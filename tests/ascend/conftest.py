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
    from graph_backend.compilers.ascend import probing
    from graph_backend.kernels.library import absence, eager_fault
    from graph_backend.runner.model.device_weights import nz_fault

    graph_engine.events.clear()
    graph_engine.loaded.clear()
    absence.cache_clear()
    eager_fault.cache_clear()
    nz_fault.cache_clear()
    probing.FAULTS.clear()
    torch.compiler.reset()


@pytest.fixture
def captures(monkeypatch):
    """The pool and the stream of each ACL capture from now on."""
    found, begin = [], torch.npu.NPUGraph.capture_begin

    def noted(graph, pool=None, **options):
        found.append((pool, torch.npu.current_stream()))
        begin(graph, pool, **options)

    monkeypatch.setattr(torch.npu.NPUGraph, "capture_begin", noted)
    return found
