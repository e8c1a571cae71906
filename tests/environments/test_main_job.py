"""The installed wheel, as a user runs it: outside the checkout, and with no variable of ours."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.jobs import KERNELS
from support.models import save_tiny, stock_tokens

import graph_backend

BIN = Path(sys.executable).parent
STORED = Path(__file__).parents[1] / "stored"
PROGRAM = """
import json, torch, graph_backend

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU()).eval()
graphs = graph_backend.capture(model, lambda n: torch.rand(n, 8), [2])
with torch.no_grad():
    for compiled in (graphs, torch.compile(model, backend="ascend_graph")):
        torch.testing.assert_close(compiled(x := torch.rand(2, 8)), model(x))
print(json.dumps(graph_backend.stats()))
"""


@pytest.fixture
def run(tmp_path):
    assert Path(graph_backend.__file__).is_relative_to(sys.prefix)

    def run(*command, has_compiler=True):
        env = {"HOME": str(tmp_path), "PATH": os.environ["PATH"] if has_compiler else str(tmp_path)}
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        assert "traced at each start" not in done.stderr
        return json.loads(done.stdout)

    return run


def graphs(report):
    return {(g["status"], g["compiler"]) for g in (*report["graphs"], *report["prefill_graphs"])}


def test_a_cold_start_then_a_direct_one_with_no_compiler(run, tmp_path):
    model = save_tiny(tmp_path / "model")
    command, options = BIN / "graph-cache", ("--model", model, "--batch-sizes", "1,2", "--json")
    assert graphs(run(command, "warm", *options)) == {("compiled", "inductor")}
    served = run(command, "generate", *options, "--prompt", "Hello", has_compiler=False)
    assert graphs(served) == {("hit", "inductor")}
    assert served["start"] == {"direct": True, "reason": None}
    assert [each["token_ids"] for each in served["outputs"]] == stock_tokens(model, ["Hello"], 16)
    assert run(command, "prune", "--max-size", "1kB", "--json")["removed"]
    statuses = {each["name"]: each["status"] for each in run(command, "doctor", "--json")["checks"]}
    assert statuses["runner"] == statuses["torch.compile and capture"] == "ok"


def test_run_keeps_a_jobs_kernels(run):
    job = BIN / "graph-cache", "run", "--", sys.executable, "-c", KERNELS, "a"
    assert (run(*job), run(*job)) == (["a"], [])


def test_capture_and_torch_compile(run):
    assert run(sys.executable, "-c", PROGRAM)["compiles"] == 2
    warm = run(sys.executable, "-c", PROGRAM, has_compiler=False)
    assert (warm["hits"], warm["traces"], warm["compiles"]) == (2, 0, 0)


@pytest.mark.skipif(sys.version_info >= (3, 11), reason="the oldest releases have no wheels for it")
def test_the_caches_commands_at_the_lower_bounds_and_with_no_torch(run, tmp_path):
    required = map(Requirement, metadata.requires("ascend-graph"))
    pins = [
        str(each).replace(">=", "==")
        for each in required
        if not each.marker and each.name not in ("torch", "transformers")
    ]
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    install = tmp_path / "venv/bin/pip", "install", "--quiet"
    subprocess.run([*install, *pins], check=True)
    subprocess.run([*install, "--no-deps", *Path(sys.prefix).glob("dist/*.whl")], check=True)

    def command(*arguments):
        return run(tmp_path / "venv/bin/graph-cache", *arguments, "--json")

    for bundle in sorted(STORED.glob("v*/*.zip")):
        command("import", bundle)
    listed = command("list")
    assert listed
    command("show", listed[0]["id"])
    command("stats")
    command("export", "bundle.zip")
    command("push", tmp_path / "remote")
    assert command("prune", "--max-size", "1kB")["removed"]
    command("pull", tmp_path / "remote")
    command("verify")
    assert len(command("list")) == len(listed)

    job = tmp_path / "venv/bin/graph-cache", "run", "--", sys.executable, "-c", KERNELS, "a"
    assert (run(*job), run(*job)) == (["a"], [])
