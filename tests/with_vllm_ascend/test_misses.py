"""What misses and what does not, and how a miss is explained, with a cache that was warmed once."""

import json
import shutil

import pytest
from support import caches
from support.engine import NEW_TOKENS, ON, PROMPTS, command, generate
from support.engine_models import edit_config
from support.models import save_tiny, stock_tokens
from support.processes import cli, write

pytestmark = [pytest.mark.long, pytest.mark.usefixtures("warm_cache")]
# Kubernetes makes the first four for a Service named vllm-ascend.
OF_A_POD = {
    "VLLM_ASCEND_SERVICE_HOST": "10.96.0.7",
    "VLLM_ASCEND_SERVICE_PORT_HTTP": 8000,
    "VLLM_ASCEND_PORT_8000_TCP": "tcp://10.96.0.7:8000",
    "VLLM_ASCEND_PORT_8000_TCP_ADDR": "10.96.0.7",
    "VLLM_DISABLE_LOG_LOGO": 1,
    "VLLM_ENGINE_READY_TIMEOUT_S": 900,
    "VLLM_API_KEY": "another",
}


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
    ("env", "reason", "compiled"),
    [
        ({"MOCK_NPU_CHIP": "Ascend910B4"}, "chip Ascend910B3 -> Ascend910B4", {"triton"}),
        ({"VLLM_ASCEND_ENABLE_NZ": 0}, "VLLM_ASCEND_ENABLE_NZ absent -> ", set()),
    ],
)
def test_no_graph_is_replayed_after_a_change_that_vllm_does_not_see(env, reason, compiled, qwen3):
    start = generate(qwen3, ON, env)
    assert start.tokens == stock_tokens(qwen3, PROMPTS, NEW_TOKENS)
    assert start.kinds == {"trace", "graph", *compiled}
    assert reason in start.log


def test_a_fine_tune_in_another_pod_hits_and_is_shipped_under_its_name(cache, tmp_path):
    tuned = save_tiny(tmp_path / "tuned", "qwen3", seed=5, head_dim=32)
    edit_config(tuned, use_cache=False, pad_token_id=127)
    start = generate(tuned, ON, OF_A_POD, kv_cache_memory_bytes=2**26)
    assert (start.tokens, start.compiles) == (stock_tokens(tuned, PROMPTS, NEW_TOKENS), [])
    listed = cli("list", "--model", tuned, "--json").json
    assert {each["kind"] for each in listed} == {"compile_cache", "model_inspection"}
    cli("push", remote := tmp_path / "remote", "--model", tuned).ok()
    shutil.rmtree(cache)
    assert generate(tuned, ON, {"GRAPH_CACHE_REMOTE": remote}).kinds == set()


def test_a_token_id_counts_for_a_model_that_reads_it(qwen3, tmp_path):
    source = """
        from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM

        class Mine(Qwen3ForCausalLM):
            def embed_input_ids(self, ids):
                return super().embed_input_ids(ids.masked_fill(ids == self.config.pad_token_id, 0))
        """
    write(tmp_path / "my_model.py", source)
    prelude = f"""
        import sys; sys.path.append({str(tmp_path)!r})
        import vllm, my_model
        vllm.ModelRegistry.register_model("Qwen3ForCausalLM", my_model.Mine)
        """
    model = shutil.copytree(qwen3, tmp_path / "model")
    for token in (126, 127):
        edit_config(model, pad_token_id=token)
        assert (start := generate(model, ON, prelude=prelude)).statuses == [["compiled"] * 3]
    assert "config.pad_token_id [126, 126] -> [127, 127]" in start.log


def test_a_changed_flag_is_named_first_from_a_remote_and_builds_no_kernel(qwen3, cache, tmp_path):
    [entry] = (each for each in cli("list", "--json").json if each["kind"] == "compile_cache")
    flags = "--dtype float16 --max-model-len 128 --max-num-batched-tokens 32 --max-num-seqs 4"
    assert flags in entry["flags"]
    assert flags in cli("list").out
    assert len(cli("show", entry["id"]).ok().out.splitlines()) <= 20
    cli("push", remote := tmp_path / "remote").ok()
    shutil.rmtree(cache)

    env, changed = {"GRAPH_CACHE_REMOTE": remote}, ("--max-num-seqs", "3")
    explained = command("explain", qwen3, "--", *changed, env=env, as_json=False)
    head, first, rest, _ = explained.done.ok().out.splitlines()
    assert (head.split()[-1], first) == (entry["id"][:12], "  --max-num-seqs 4 -> 3")
    assert "more as a result" in rest
    start = generate(qwen3, ON, env, max_num_seqs=3)
    assert (start.kinds, "): --max-num-seqs 4 -> 3\n" in start.log) == ({"trace", "graph"}, True)
