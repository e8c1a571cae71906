"""The manual's examples that need vLLM, on the CPU platform."""

import pytest
from support import manual, server
from support.models import save_tiny


@pytest.fixture
def folder(tmp_path):
    """A folder comes before a name on the hub, so this stands in for the documented model."""
    sizes = {"head_dim": 16, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    save_tiny(tmp_path / "Qwen/Qwen3-8B", "qwen3", **sizes)
    return tmp_path


@pytest.mark.parametrize("page", manual.pages_that_run("sh", needs="vllm"))
def test_the_commands_run(page, folder):
    served = []

    def vllm(arguments, env):
        """Serves on a free port, as a new pod if there is a remote, and stops once it is ready."""
        assert arguments[0] == "serve"
        if has_remote := "GRAPH_CACHE_REMOTE" in env:
            env["GRAPH_CACHE_DIR"] = folder / "pod"
        with server.serving(*arguments[1:], env=env, cwd=folder) as address:
            counted = server.counters(address)
        hits, misses = (counted[f"{name}_total", None] for name in ("hits", "misses"))
        assert (hits > 0, misses > 0) == (has_remote, not has_remote)
        served.append(arguments)

    # vLLM's environment has no S3 client, so a folder stands in for the bucket.
    manual.run_shell(page, folder, needs="vllm", vllm=vllm, bucket=str(folder / "bucket"))
    assert served


@pytest.mark.parametrize("page", manual.pages_that_run("python", needs="vllm"))
def test_the_programs_run(page, folder, cache):
    manual.run_python(page, folder, needs="vllm")
    assert any(cache.iterdir())
