import json
import shutil
from pathlib import Path

from support.models import save_tiny, stock_tokens, token_prompts
from support.processes import NO_BUILDING, cli, script

PROMPTS = token_prompts(40, 3, 21, 35, 1)
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0}


def generate(model, rounds, env=IN_PROCESS, prelude="", **options):
    given = json.dumps({"model": str(model), "max_num_seqs": 4, **options}), json.dumps(rounds)
    done = script(Path(__file__).with_name("generate.py"), *given, env=env, prelude=prelude).ok()
    result = json.loads(done.out.partition("RESULT")[2].splitlines()[0])
    assert result["tokens"] == stock_tokens(model, [p for each in rounds for p in each], 24)
    assert "traced at each start" not in done.out + done.err
    return result | {"log": done.out + done.err}


def statuses(rank):
    return [graph["status"] for graph in rank["graphs"]]


def test_cold_and_warm_under_preemption_chunks_and_a_shared_prefix(llama, tmp_path):
    options = {
        "additional_config": {"enable_graph_mode": True, "graph_batch_sizes": [2]},
        "block_size": 16,
        "max_model_len": 80,
        "max_num_batched_tokens": 16,
        "num_gpu_blocks_override": 9,
    }
    rounds = [PROMPTS, PROMPTS[:1], [PROMPTS[0] + PROMPTS[1]]]
    # vLLM starts helpers of its own, and reads a transformers model's structure with an FX tracer.
    own = ("subprocess.Popen", "torch.fx.Tracer")
    no_building = "\n".join(line for line in NO_BUILDING.splitlines() if not line.startswith(own))
    moved = shutil.copytree(llama, tmp_path / "moved")
    for model, status, prelude in ((llama, "compiled", ""), (moved, "hit", no_building)):
        result = generate(model, rounds, prelude=prelude, **options)
        [rank] = result["ranks"]
        assert statuses(rank) == [status] * 2
        assert result["preemptions"] > 0
        assert result["cached_tokens"] >= 32
        assert rank["counters"]["eager_decode_steps"] == 0
        assert min(rank["counters"][name] for name in ("2", "4", "padded_rows")) > 0
    assert result["log"].count("graph mode: 2 hit and 0 compiled") == 1
    assert "left unused" in result["log"]


def test_two_ranks_of_which_one_hits(tmp_path, cache):
    model = save_tiny(tmp_path / "model", "qwen2")
    options = ["--engine", "vllm", "--model", model, "--dtype", "float32", "--batch-sizes", "4"]
    built = cli("warm", *options, "--compiler", "fx", "--json", "--", "-tp", "2").json["graphs"]
    assert [(graph["rank"], graph["status"]) for graph in built] == [
        (0, "compiled"),
        (1, "compiled"),
    ]
    next(cache.glob(f"entries/*/{built[1]['id']}.json")).unlink()
    ours = {"enable_graph_mode": "True", "graph_compiler": "fx", "graph_batch_sizes": "4"}
    ranks = generate(model, [PROMPTS], tensor_parallel_size=2, additional_config=ours)["ranks"]
    assert list(map(statuses, ranks)) == [["hit"], ["compiled"]]
    assert ranks[0]["kv_cache"] == ranks[1]["kv_cache"]


def test_without_the_switch_the_platform_serves_a_sliding_window_eagerly(tmp_path, cache):
    model = save_tiny(tmp_path / "model", "mistral", sliding_window=9)
    generate(model, [PROMPTS], enforce_eager=True, max_num_batched_tokens=16)
    assert not cache.exists()
