"""What goes wrong around the engine's folders, with one cache that was warmed once."""

import json
import re
import shutil

import pytest
from support import caches
from support.engine import NEW_TOKENS, ON, PROMPTS, command, generate
from support.engine_models import edit_config
from support.models import stock_tokens
from support.processes import CLI, cli, fresh, write

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def warmed(qwen3, tmp_path_factory):
    root = tmp_path_factory.mktemp("warmed")
    command("warm", qwen3, "--cache-dir", root).done.ok()
    return root


@pytest.fixture(autouse=True)
def warm_cache(warmed, cache):
    shutil.copytree(warmed, cache)


def spoil(root, kind, ending, content):
    """With checksums to match, as if the engine had written this."""
    if kind == "triton_kernels":
        writes = f'for each in "$TRITON_CACHE_DIR"/*/*{ending}; do echo "$0" >"$each"; done'
        copies = f'{writes}; cp -r "$TRITON_CACHE_DIR" "{root}.kernels"'
        fresh(*CLI, "run", "--", "sh", "-c", copies, content.decode()).ok()
        cli("prune", "--model", "kernels").ok()
        fresh(*CLI, "run", "--", "sh", "-c", f'cp -r "{root}.kernels/." "$TRITON_CACHE_DIR"').ok()
        return
    caches.rewrite(root, lambda name, old: content if name.endswith(ending) else old, kind)


def test_check_builds_nothing_and_explains_another_cann(qwen3, cache):
    before = caches.files(cache, "entries", "objects", "plans")
    hit = command("warm", qwen3, "--check")
    assert (hit.done.ok().statuses, hit.compiles) == (["hit"] * 3, [])
    missed = command("warm", qwen3, "--check", env={"MOCK_NPU_CANN": "9.2.0"}, is_fresh=True)
    assert (missed.done.code, missed.done.statuses) == (1, ["miss"] * 3)
    assert not any(line.startswith(("trace", "graph")) for line in missed.compiles)
    assert json.loads(missed.done.out)["misses"][0]["reason"] == "cann 9.1.0 -> 9.2.0"
    assert caches.files(cache, "entries", "objects", "plans") == before


def test_no_compile_fails_on_another_chip_and_on_pruned_kernels(qwen3, cache):
    ours = ON | {"graph_no_compile": True}
    other = generate(qwen3, ours, {"MOCK_NPU_CHIP": "Ascend910B4"})
    assert "chip Ascend910B3 -> Ascend910B4" in other.log
    assert "has no cached compile_cache, and compiling is ruled out" in other.done.err
    cli("prune", "--model", "kernels").ok()
    assert "has no cached triton_kernels" in generate(qwen3, ours).done.err


def test_another_model_in_the_same_place_misses(qwen3, tmp_path):
    edit_config(model := shutil.copytree(qwen3, tmp_path / "model"), rms_norm_eps=0.5)
    start = generate(model, ON)
    assert start.tokens == stock_tokens(model, PROMPTS, NEW_TOKENS)
    assert "rms_norm_eps 1e-06 -> 0.5" in start.log


def test_an_edited_model_of_another_package_misses(qwen3, tmp_path):
    source = """
        from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

        class Mine(Qwen3ForCausalLM):
            VERSION = {}
        """
    prelude = """
        import vllm, my_model
        vllm.ModelRegistry.register_model("Qwen3ForCausalLM", my_model.Mine)
        """
    for version in (1, 2):
        write(tmp_path / "my_model.py", source.format(version))
        start = generate(
            qwen3, ON, prelude=f"\n        import sys; sys.path.append({str(tmp_path)!r})" + prelude
        )
        assert start.statuses == [["compiled"] * 3]
    assert "source of my_model changed" in start.log


@pytest.mark.parametrize(
    ("kind", "ending", "content"),
    [
        ("triton_kernels", ".npubin", b"another binary"),
        ("compile_cache", "subgraph_1", b"def kernel(*args): raise RuntimeError('timed out')"),
        ("compile_cache", "subgraph_1", b"import os\ndef kernel(*args): os.abort()"),
    ],
    ids=["kernel", "graph", "crash"],
)
def test_after_a_failure_on_restored_files_the_next_start_works(
    kind, ending, content, qwen3, cache
):
    spoil(cache, kind, ending, content)
    failed, after = generate(qwen3, ON), generate(qwen3, ON)
    assert failed.done.code != 0
    assert "they are set aside" in failed.log + after.log
    assert after.tokens == stock_tokens(qwen3, PROMPTS, NEW_TOKENS)
    assert cli("verify", "--json").json["ok"]


def test_a_failure_from_elsewhere_loses_nothing(qwen3, cache):
    refuse = """
        import torch
        def refuse(*given, **more):
            raise RuntimeError("the device has no free stream")
        torch.npu.NPUGraph.capture_begin = refuse
        """
    before = caches.files(cache, "entries")
    assert "no free stream" in generate(qwen3, ON, prelude=refuse).done.err
    assert caches.files(cache, "entries") == before
    assert generate(qwen3, ON).kinds == set()


def test_a_bad_entry_that_leaves_no_trace_fails_only_two_starts(qwen3, cache):
    spoil(cache, "compile_cache", "subgraph_1", b"def kernel(*args): return None")
    first, second, third = (generate(qwen3, ON) for _ in range(3))
    assert 0 not in (first.done.code, second.done.code)
    assert third.tokens == stock_tokens(qwen3, PROMPTS, NEW_TOKENS)
    assert generate(qwen3, ON).kinds == set()


def test_a_start_that_is_killed_loses_nothing_and_the_next_clears_up(
    qwen3, cache, tmp_path_factory
):
    env = {"TMPDIR": (temporary := tmp_path_factory.mktemp("t"))}
    kill = """
        import os, torch
        torch.npu.NPUGraph.capture_begin = lambda *given, **more: os.kill(os.getpid(), 9)
        """
    assert generate(qwen3, ON, env, prelude=kill).done.code == -9
    assert list(temporary.glob("ascend-graph-*"))
    assert generate(qwen3, ON, env).kinds == set()
    assert not [*temporary.glob("ascend-graph-*"), *cache.glob("starts/*")]


def test_kernels_that_requests_built_outlive_a_kill(qwen3):
    kill = """
        import os, vllm
        vllm.LLM.collective_rpc = lambda *given: os.kill(os.getpid(), 9)
        """
    killed = generate(qwen3, ON, prelude=kill, enforce_eager=True)
    assert killed.done.code == -9
    assert generate(qwen3, ON, enforce_eager=True).kinds == set()


def test_a_read_only_layer_serves_a_start(qwen3, cache, warmed):
    shutil.rmtree(cache)
    assert generate(qwen3, ON, {"GRAPH_CACHE_READONLY_DIRS": warmed}).kinds == set()
    assert cli("list", "--json").json == []


def test_warm_includes_the_kernels_that_only_a_request_builds(qwen3):
    cli("prune", "--model", "kernels").ok()
    built = command("warm", qwen3, "--", "--enforce-eager")
    assert built.done.json["graphs"] == []
    [kernels] = (each for each in built.done.json["folders"] if each["kind"] == "triton_kernels")
    [by_the_start] = re.findall(r"added .*?(\d+) of triton_kernels", built.log)
    assert int(by_the_start) < kernels["files"]
    assert generate(qwen3, ON | {"graph_no_compile": True}, enforce_eager=True).kinds == set()
