"""What goes wrong around the engine's folders, with one cache that was warmed once."""

import re
import shutil

import pytest
from support import caches
from support.engine import NEW_TOKENS, ON, PROMPTS, command, generate
from support.models import stock_tokens
from support.processes import CLI, cli, fresh

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("warm_cache")]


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


@pytest.mark.parametrize(
    ("kind", "ending", "content"),
    [
        ("triton_kernels", ".npubin", b"another binary"),
        ("compile_cache", "subgraph_0", b"def kernel(*args): raise RuntimeError('timed out')"),
        ("compile_cache", "subgraph_0", b"import os\ndef kernel(*args): os.abort()"),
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
    spoil(cache, "compile_cache", "subgraph_0", b"def kernel(*args): return None")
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
