import compileall
import gc
import os
from pathlib import Path

import hypothesis
import pytest

import graph_backend
from graph_backend import _log

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
# The server that forks starts has to find `support`.
_PATHS = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))
# Tests run side by side, where threads that spin would starve each other.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


def pytest_configure(config):
    """Writes byte code as an install does. Starts write none, so each would compile our source."""
    if not hasattr(config, "workerinput"):  # once, and not in each of xdist's workers
        tests = Path(__file__).parent
        for folder in (*graph_backend.__path__, tests / "support", tests / "ascend/rig"):
            compileall.compile_dir(folder, quiet=2)


def pytest_collection_finish():
    """Keeps each garbage collection from visiting all of torch and transformers."""
    gc.freeze()


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Each test has a cache of its own, and none of the user's settings."""
    for name in list(os.environ):
        if name.startswith(("GRAPH_CACHE_", "VLLM_ASCEND_", "TORCHAIR_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GRAPH_CACHE_DIR", str(tmp_path / "cache"))
    _log._unsaid.cache_clear()
    return tmp_path / "cache"


@pytest.fixture
def counts():
    """What `stats()` has counted since the test began."""
    before = graph_backend.stats()
    return lambda name: graph_backend.stats()[name] - before[name]


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from support.models import save_tiny

    return save_tiny(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def tiny(llama):
    """The command line's options for a quick start."""
    return ["--model", llama, "--compiler", "fx", "--batch-sizes", "1,2", "--json"]
