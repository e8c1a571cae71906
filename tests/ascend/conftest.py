"""This suite runs on the real torch-npu, over a mock of CANN: `make test-ascend`."""

import importlib.util
import os

import pytest
import torch
from support import processes

if importlib.util.find_spec("mock_cann") is None:
    raise pytest.UsageError("these tests need the mock NPU: tests/ascend/run pytest tests/ascend")

from mock_cann import graph_engine
from support.models import save_tiny

processes.PRELOADED[1:1] = ["torch_npu", "torchair._ge_concrete_graph.ge_converter.custom"]
# These tensors are too small to share among threads.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def forget_probes():
    from graph_backend.compilers.ascend import probing
    from graph_backend.kernels.library import absence, eager_fault
    from graph_backend.runner.model.device_weights import nz_fault

    absence.cache_clear()
    eager_fault.cache_clear()
    nz_fault.cache_clear()
    probing.FAULTS.clear()


@pytest.fixture(autouse=True)
def unused_device(monkeypatch, request):
    """A process probes each operator once. Only a test that changes the mock has to probe again."""
    setenv = monkeypatch.setenv

    def setenv_and_probe_again(name, value):
        if name.startswith("MOCK_NPU_") and value:
            forget_probes()
            request.addfinalizer(forget_probes)
        setenv(name, value)

    monkeypatch.setenv = setenv_and_probe_again
    graph_engine.events.clear()
    graph_engine.loaded.clear()
    torch.compiler.reset()


@pytest.fixture(scope="session")
def one_layer(tmp_path_factory):
    """A llama that takes half the time to trace and convert. GE's rotary operator takes its heads,
    and it has no near tie between tokens."""
    folder = tmp_path_factory.mktemp("one_layer")
    return save_tiny(folder, num_hidden_layers=1, head_dim=64, initializer_range=0.1)


@pytest.fixture
def captures(monkeypatch):
    """The pool and the stream of each ACL capture from now on."""
    found, begin = [], torch.npu.NPUGraph.capture_begin

    def noted(graph, pool=None, **options):
        found.append((pool, torch.npu.current_stream()))
        begin(graph, pool, **options)

    monkeypatch.setattr(torch.npu.NPUGraph, "capture_begin", noted)
    return found
