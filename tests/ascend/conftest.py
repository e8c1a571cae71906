"""In this suite `import torch_npu` gives the stand-in, here and in every process started."""

import os
import sys

import pytest
import torch
from support import processes, vendor

from graph_backend.kernels.library import absence

sys.path.insert(0, str(vendor.STANDIN))
os.environ["PYTHONPATH"] += os.pathsep + str(vendor.STANDIN)
os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # the stand-in counts its memory without a lock
processes.PRELOADED[1:1] = ["torch_npu", "torchair._ge_concrete_graph.ge_converter.custom"]

import torch_npu  # noqa: E402


@pytest.fixture(autouse=True)
def cann(tmp_path_factory, monkeypatch):
    """The file that gives CANN's version."""
    (folder := tmp_path_factory.mktemp("cann") / "compiler").mkdir()
    (folder / "version.info").write_text("Version=9.1.0\n")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(folder.parent))
    for record in (
        torch_npu.graph_engine.events,
        torch_npu.graph_engine.loaded,
        torch.npu.captures,
    ):
        record.clear()
    absence.cache_clear()
    torch.compiler.reset()
    return folder / "version.info"
