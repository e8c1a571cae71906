"""The same tokens with and without the switch: cold, and then warm in a new pod."""

import json
import shutil
from collections import Counter

import openai
import pytest
from support import caches, jobs, server
from support.engine import FLAGS, NEW_TOKENS, ON, PROMPTS, RELEASE, command, generate, in_new_pod
from support.engine_models import edit_config, save_w8a8, save_with_mtp
from support.models import save_family, save_tiny, stock_tokens
from support.processes import cli

EVERYTHING = {"inspection", "trace", "graph", "triton"}


def moved(folder):
    return shutil.move(folder, folder.with_name(f"{folder.name} é moved"))


def save_experts(folder):
    return save_family(folder, "qwen3_moe")


def save_dense(folder):
    return save_tiny(folder, "qwen3", head_dim=32)


def assert_same_compiles(ours, stock):
    """Ranks share a Triton folder, so one may or may not find a kernel that another compiles."""
    compiled, needed = Counter(ours.compiles), Counter(stock.compiles)
    assert compiled.keys() == needed.keys()
    for line, times in needed.items():
        assert line.startswith("triton") or compiled[line] == times, line


def test_a_dense_model_that_is_built_once_and_shipped(tmp_path, cache):
    model = save_dense(tmp_path / "model")
    without = generate(model)
    assert without.tokens == stock_tokens(model, PROMPTS, NEW_TOKENS)
    assert without.kinds == EVERYTHING
    assert not cache.exists()

    built = command("warm", model)
    assert built.done.ok().statuses == ["compiled"] * 3
    assert [graph["batch_size"] for graph in built.done.json["graphs"]] == [1, 2, 4]
    assert set(built.compiles) >= set(without.compiles)
    assert built.left_behind == []
    listed = cli("list", "--json").json
    assert sorted({(entry["kind"], entry["batch_size"]) for entry in listed}) == [
        ("compile_cache", 0),
        ("model_inspection", 0),
        ("triton_kernels", 0),
    ]
    cli("push", remote := tmp_path / "remote", "--model", model).ok()
    shutil.rmtree(cache)

    (users := tmp_path / "users folder").mkdir()
    (users / "note").write_text("mine")
    env = {"GRAPH_CACHE_REMOTE": remote, "TRITON_CACHE_DIR": users, "VLLM_CACHE_ROOT": users}
    env["MOCK_NPU_MEMORY"] = 2**32 - 100 * 2**20  # so that the budget floats by 10 MiB
    warm = generate(moved(model), ON | {"graph_no_compile": True}, env)
    assert (warm.tokens, warm.compiles) == (without.tokens, [])
    assert warm.statuses == [["hit"] * 3]
    assert caches.files(users) == {"note": b"mine"}
    [rank] = warm.result["ranks"]
    assert rank["kv_cache"] == built.done.json["kv_cache"] | {"reused": True}
    steps = {"1": 0, "2": 0, "4": NEW_TOKENS - 1, "padded_rows": NEW_TOKENS - 1}
    assert rank["counters"] == {"hits": 3, "misses": 0, "eager_decode_steps": 0, **steps}
    for said in ("imports", "weights", "profiling", "capture", "compiled 0 graph pieces"):
        assert any("graph mode" in line and said in line for line in warm.log.splitlines())
    assert {entry["id"] for entry in cli("list", "--json").json} == {e["id"] for e in listed}


def test_run_and_the_switch_share_their_kernels_with_any_model(tmp_path, cache):
    pod = {"GRAPH_CACHE_REMOTE": tmp_path / "remote", "GRAPH_CACHE_PUSH": 1}
    model = save_dense(tmp_path / "model")
    stock = generate(model, env=pod, under_run=True, enforce_eager=True)
    assert ("triton" in stock.kinds, "graph-cache: warning" in stock.log) == (True, False)
    shutil.rmtree(cache)

    edit_config(model, pad_token_id=5)
    tuned = generate(model, ON, pod, enforce_eager=True, max_num_seqs=3)
    assert (tuned.tokens, tuned.kinds) == (stock.tokens, {"inspection"})
    shutil.rmtree(cache)

    both = generate(model, ON, pod, under_run=True, enforce_eager=True, max_num_seqs=3)
    assert (both.tokens, both.compiles, both.left_behind) == (stock.tokens, [], [])
    assert [each["kind"] for each in both.result["ranks"][0]["folders"]] == ["compile_cache"]


def test_experts_on_two_ranks_of_which_one_hits(tmp_path, cache):
    model = save_experts(tmp_path / "model")
    parallel = {"tensor_parallel_size": 2, "enable_expert_parallel": True}
    cold = generate(model, ON, **parallel)
    assert cold.tokens == stock_tokens(model, PROMPTS, NEW_TOKENS)
    assert cold.statuses == [["compiled"] * 3] * 2
    stored = [name for each in jobs.records(cache) for name in each.get("kernels", ())]
    assert len(stored) == len(set(stored)) > 0

    next(cache.glob(f"entries/*/{cold.result['ranks'][1]['graphs'][0]['id']}.json")).unlink()
    half = generate(moved(model), ON | {"graph_cache_dir": str(moved(cache))}, **parallel)
    assert (half.tokens, half.statuses) == (cold.tokens, [["hit"] * 3, ["compiled"] * 3])
    of_graphs = [line for line in cold.compiles if line.startswith(("trace", "graph"))]
    assert sorted(half.compiles * 2) == sorted(of_graphs)


@pytest.mark.long
def test_a_server_after_warm_with_data_parallel_ranks(tmp_path):
    model, parallel = save_dense(tmp_path / "model"), ["--data-parallel-size", "2"]
    built = command("warm", model, "--batch-sizes", "3,4", "--", *parallel).done.json["graphs"]
    assert [(g["rank"], g["batch_size"]) for g in built] == [(0, 3), (0, 4), (1, 3), (1, 4)]

    def serve(**pod):
        ours = json.dumps(ON | {"graph_batch_sizes": [3], "graph_no_compile": True})
        with server.serving(
            model, *FLAGS, *parallel, "--additional-config", ours, **pod
        ) as address:
            client = openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)
            asked = {"model": "tiny", "prompt": PROMPTS[0], "max_tokens": NEW_TOKENS}
            reply = client.completions.create(
                **asked,
                temperature=0,
                extra_body={"return_token_ids": True},
                extra_headers={"X-data-parallel-rank": "1"},
            )
            return reply.choices[0].token_ids, server.counters(address, rank=1)

    start = in_new_pod(serve)
    tokens, of_last_rank = start.done
    assert [tokens] == stock_tokens(model, PROMPTS[:1], NEW_TOKENS)
    assert start.compiles == []
    assert (of_last_rank["hits_total", None], of_last_rank["steps_total", "3"]) == (
        2,
        NEW_TOKENS - 1,
    )


MTP = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
if RELEASE == "0.23":  # its own sizes end at two requests
    MTP["compilation_config"] = {"cudagraph_capture_sizes": [3, 6, 12]}
EP = {"enable_expert_parallel": True}
DP = EP | {"data_parallel_size": 2}
if RELEASE == "0.30":  # on the mock, its other modes give wrong tokens without the plugin too
    DP["compilation_config"] = {"cudagraph_mode": "FULL_AND_PIECEWISE"}
BREAKABLE = {"env": {"VLLM_USE_BREAKABLE_CUDAGRAPH": 1}}
NO_GRAPHS = {"inspection", "triton"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("save", "options", "compiled"),
    [
        pytest.param(save_experts, EP | {"tensor_parallel_size": 2}, EVERYTHING, id="experts"),
        pytest.param(save_experts, DP, EVERYTHING, id="data parallel"),
        pytest.param(save_with_mtp, MTP, EVERYTHING, id="MTP"),
        pytest.param(save_w8a8, {"quantization": "ascend"}, EVERYTHING, id="W8A8"),
        pytest.param(save_dense, BREAKABLE, NO_GRAPHS, id="breakable ACL graphs"),
        pytest.param(save_dense, {"enforce_eager": True}, NO_GRAPHS, id="enforce_eager"),
    ],
)
def test_cold_and_then_warm_from_a_moved_cache(save, options, compiled, tmp_path, cache):
    if options is BREAKABLE and RELEASE == "0.23":
        pytest.skip("this release has no breakable graphs")
    model = save(tmp_path / "model")
    without, cold = generate(model, **options), generate(model, ON, **options)
    assert (cold.tokens, cold.kinds) == (without.tokens, compiled)
    if options is DP:
        assert cold.tokens == stock_tokens(model, PROMPTS, NEW_TOKENS) * 2
    assert_same_compiles(cold, without)
    ours = ON | {"graph_cache_dir": str(moved(cache)), "graph_no_compile": True}
    warm = generate(moved(model), ours, **options)
    unsaved = {"graph"} if options is DP and RELEASE == "0.30" else set()
    assert (warm.tokens, warm.kinds) == (without.tokens, unsaved)
    is_eager = "enforce_eager" in options
    assert warm.log.count("there are no graphs") == is_eager
    for before, rank in zip(cold.result["ranks"], warm.result["ranks"], strict=True):
        assert rank["kv_cache"] == before["kv_cache"] | {"reused": True}
        # A rank also decodes eagerly while another one prefills, which is a matter of timing.
        assert (rank["counters"]["eager_decode_steps"] > 0) == is_eager or options is DP
        assert (rank["counters"]["hits"] > 0) != is_eager
