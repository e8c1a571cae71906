"""This suite runs the real vllm-ascend on the mock NPU: `make test-vllm-ascend`."""

import importlib.util
import os
import shutil

import pytest
from support import engine, processes
from support.models import save_tiny

if importlib.util.find_spec("vllm_ascend") is None:
    raise pytest.UsageError("these tests need the mock NPU and vLLM: make test-vllm-ascend")

os.environ.update(engine.OFFLINE)
os.environ.pop("VLLM_PLUGINS", None)
os.environ.pop("VLLM_WORKER_MULTIPROC_METHOD", None)
# vllm-ascend sets this as it is imported, which a forked start does not repeat.
os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
processes.PRELOADED += ["torch_npu", "vllm.entrypoints.llm"]


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("qwen3"), "qwen3", head_dim=32)


@pytest.fixture(scope="session")
def warmed(qwen3, tmp_path_factory):
    root = tmp_path_factory.mktemp("warmed")
    engine.command("warm", qwen3, "--cache-dir", root).done.ok()
    return root


@pytest.fixture
def warm_cache(warmed, cache):
    shutil.copytree(warmed, cache)
