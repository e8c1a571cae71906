import re
import shutil

import pytest
import torch
from support import caches
from support.models import SMOL, save_tiny, stock_tokens
from support.processes import CLI, NO_BUILDING, cli, fresh


def test_the_main_job_on_a_real_model(tmp_path):
    options = ["--model", SMOL, "--batch-sizes", "1,4", "--json"]
    assert cli("warm", *options).statuses == ["compiled"] * 2
    prompts = ["Hello", "The capital of France is", "def fibonacci(n):"]
    env = {"CXX_COMPILER": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"}
    served = cli(
        "generate", *options, *(f"--prompt={p}" for p in prompts), env=env, prelude=NO_BUILDING
    )
    assert served.statuses == ["hit"] * 2
    assert {graph["compiler"] for graph in served.json["graphs"]} == {"inductor"}
    assert served.tokens == stock_tokens(SMOL, prompts, 16)
    assert served.json["steps"] == {"graph": 15, "eager": 0}
    assert served.json["kv_cache"]["reused"]
    assert not list(tmp_path.glob("inductor/*"))
    assert cli("prune", "--max-size", "1GB", "--json").json["removed"] == []


def test_generate_replies_before_it_builds_the_graphs_that_it_does_not_need(llama):
    options = "--model", llama, "--compiler", "fx", "--batch-sizes", "1,2,4"
    together = "import os; os.dup2(1, 2)"
    done = cli("generate", *options, "--prompt=a", "--prompt=b", prelude=together).ok()
    events = re.findall(r"(?m)^(?:compiled the graph for (.*)|\[2\] )", done.out)
    assert events == ["prefill", "batch size 2", "batch size 1", "", "batch size 4"]
    assert cli("warm", *options, "--check", "--json").ok().statuses == ["hit"] * 3


def test_check_builds_nothing(tiny, cache):
    cold = cli("warm", *tiny, "--check")
    assert (cold.code, cold.statuses, cache.exists()) == (1, ["miss"] * 2, False)
    assert "a warm start traced or compiled" in cli("warm", *tiny, prelude=NO_BUILDING).err


@pytest.fixture(scope="module")
def warmed_once(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("warmed")
    options = "--model", llama, "--compiler", "fx", "--batch-sizes", "1,2", "--json"
    return root, cli("warm", *options, "--cache-dir", root)


@pytest.fixture
def warmed(warmed_once, cache):
    """The test's cache starts with the graphs of `tiny`, and this is what `warm` printed."""
    shutil.copytree(warmed_once[0], cache)
    return warmed_once[1]


def test_after_warm_a_check_passes_and_no_call_is_eager(tiny, warmed):
    assert cli("warm", *tiny, "--check").ok().statuses == ["hit"] * 2
    assert [graph["batch_size"] for graph in warmed.json["graphs"]] == [1, 2]
    [built] = warmed.json["prefill_graphs"]
    prompts = "--prompt", "x" * 100, "--prompt", "y", "--max-num-batched-tokens", "64"
    served = cli("generate", *tiny, *prompts, "--no-compile").json
    assert served["prefill_graphs"] == [built | {"status": "hit"}]
    assert (served["prefills"], served["steps"]["eager"]) == ({"graph": 2, "eager": 0}, 0)
    eager = cli("generate", *tiny, *prompts, "--enforce-eager").json
    assert (eager["prefills"], eager["outputs"]) == ({"graph": 0, "eager": 2}, served["outputs"])


def test_a_fine_tune_in_another_folder_hits(tiny, warmed, tmp_path):
    tuned = save_tiny(tmp_path / "tuned", seed=5)
    served = cli("generate", *tiny, "--model", tuned, "--prompt", "Hi", "--no-compile")
    assert served.statuses == ["hit"] * 2
    assert served.tokens == stock_tokens(tuned, ["Hi"], 16)


def test_a_fine_tune_that_hits_is_listed_and_shipped_under_its_name(tiny, warmed, llama, tmp_path):
    tuned, remote = save_tiny(tmp_path / "tuned", seed=5), tmp_path / "remote"
    cli("warm", *tiny, "--model", tuned).ok()
    ids = {graph["id"] for graph in warmed.graphs}
    assert {entry["id"] for entry in cli("list", "--model", tuned, "--json").json} == ids
    assert str(tuned) in cli("show", min(ids)).out
    hits = {each["model"]: each["hits"] for each in cli("stats", "--json").json["models"]}
    assert hits[str(tuned)] == 3
    cli("push", remote, "--model", tuned).ok()
    cli("pull", remote, "--model", tuned, "--cache-dir", pod := tmp_path / "pod").ok()
    assert cli("warm", *tiny, "--model", tuned, "--check", "--cache-dir", pod).ok()

    assert cli("prune", "--model", tuned, "--json").json["removed"] == []
    assert cli("list", "--model", tuned, "--json").json == []
    cli("prune", "--model", llama, "--cache-dir", pod).ok()
    assert caches.files(pod, "aliases", "entries") == {}


def test_prompts_from_flags_a_file_and_the_chat_template(tiny, llama, tmp_path):
    (tmp_path / "prompts").write_text("two\n\nthree\n")
    prompts = ["--prompt", "one", "--prompts-file", tmp_path / "prompts", "--max-tokens", 5]
    eager = cli("generate", *tiny, *prompts, "--chat", "--enforce-eager")
    assert eager.tokens == stock_tokens(llama, ["<one>", "<two>", "<three>"], 5)
    assert eager.json["steps"] == {"graph": 0, "eager": 8}


def test_list_and_show(warmed, llama):
    built = warmed.graphs
    listed = cli("list", "--json").json
    assert {e["batch_size"]: e["kind"] for e in listed} == {
        0: "prefill_graph",
        1: "graph",
        2: "graph",
    }
    assert {e["id"]: e["batch_size"] for e in listed} == {g["id"]: g["batch_size"] for g in built}
    assert all(entry["model"] == str(llama) and entry["bytes"] > 0 for entry in listed)
    assert built[0]["id"][:12] in cli("list").out
    assert all("--max-model-len 128 --dtype float32" in entry["flags"] for entry in listed)
    brief = cli("show", built[0]["id"][:8]).ok().out
    assert (len(brief.splitlines()) <= 20, f"torch {torch.__version__}" in brief) == (True, True)
    shown = cli("show", built[0]["id"][:8], "--verbose").ok().out
    assert "kv_cache_bytes" in shown
    assert "torch.ops.ascend_graph.paged_attention" in shown
    assert "no entry 'zz'" in cli("show", "zz").refusal()


def test_stored_text_stays_text(cache):
    manifest = caches.publish(cache, "a", model="/[bold]x\x1b[2J[/nothing]")
    for command in (["list"], ["show", manifest.id], ["prune", "--all"]):
        assert "[bold]x\\x1b[2J[/nothing]" in cli(*command).ok().out


@pytest.mark.parametrize("command", ["--help", "warm --help", "list", "show {id}", "prune"])
def test_looking_imports_no_torch(command, cache):
    arguments = command.format(id=caches.publish(cache, "a").id).split()
    imported = fresh("-X", "importtime", *CLI, *arguments).ok().err
    assert " graph_backend.cli.app" in imported
    assert " torch" not in imported


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["--model", "/no/such/folder"], 1, "/no/such/folder"),
        (["--batch-sizes", "1,x"], 2, "'x'"),
        (["--dtype", "int4"], 2, "bfloat16"),
        (["--max-tokens", "0"], 2, "at least 1"),
        (["--prompt", "x" * 200], 1, "has 200 tokens, and max_model_len is 128"),
        (["--kv-budget", "1kB"], 2, "one sequence"),
        (["--prompts-file", "/no/file"], 2, "/no/file"),
        (["--no-compile"], 1, "graph-cache warm"),
        (["--device", "npu"], 2, "NPU"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(tiny, cache, arguments, code, message):
    assert message in cli("generate", *tiny, "--prompt", "Hi", *arguments).refusal(code)
    assert not cache.exists()


@pytest.mark.parametrize("value", ["-1", "many", "nan"])
def test_a_bad_tolerance(tiny, value):
    line = cli(
        "warm", *tiny, env={"VLLM_ASCEND_KV_CACHE_MEGABYTES_FLOATING_TOLERANCE": value}
    ).refusal(2)
    assert f"{'VLLM_ASCEND_KV_CACHE_MEGABYTES_FLOATING_TOLERANCE'} is {value!r}" in line


def test_models_that_cannot_be_served(tmp_path, llama, cache):
    assert "recurrent" in cli("warm", "--model", save_tiny(tmp_path / "m", "mamba")).refusal()
    (tmp_path / "m/config.json").write_text('{"model_type": "t5"}')
    assert "decoder-only" in cli("warm", "--model", tmp_path / "m").refusal()
    cut = shutil.copytree(llama, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes(b"short")
    assert "cannot load the weights" in cli("warm", "--model", cut).refusal()
    assert not cache.exists()


def test_where_the_cache_root_comes_from(tmp_path):
    env = {"GRAPH_CACHE_DIR": "/a", "TORCHAIR_CACHE_HOME": "/b", "XDG_CACHE_HOME": str(tmp_path)}
    assert "/flag." in cli("list", "--cache-dir", "/flag", env=env).err
    assert "/a." in cli("list", env=env).err
    assert "/b/ascend_graph." in cli("list", env=(env := env | {"GRAPH_CACHE_DIR": None})).err
    assert f"{tmp_path}/ascend-graph." in cli("list", env=env | {"TORCHAIR_CACHE_HOME": None}).err
