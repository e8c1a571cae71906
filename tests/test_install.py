"""The package as users get it, away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.models import stock_tokens
from support.processes import fresh

PROJECT = Path(__file__).parent.parent


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_main_job(source, llama, tmp_path, monkeypatch):
    # With the checkout on the path, pip takes its egg-info for an install and does nothing.
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.chdir(tmp_path)
    copy, home = tmp_path / "copy", tmp_path / "venv"
    shutil.copytree(PROJECT / "graph_backend", copy / "graph_backend")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(PROJECT / name, copy)
    if source == "wheel":
        fresh("-m", "build", "--outdir", tmp_path / "dist", copy).ok()
        [wanted] = tmp_path.glob("dist/*.whl")
    else:
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
            subprocess.run([*git, *command], check=True)
        wanted = f"git+{copy.as_uri()}"
    fresh("-m", "venv", "--without-pip", home).ok()
    python = home / "bin/python"
    fresh("-m", "pip", "--python", python, "install", "--no-deps", wanted).ok()
    shutil.rmtree(copy)
    # Borrows the dependencies. The editable install among them is not followed.
    packages = home / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert (packages / "graph_backend/py.typed").exists()

    def run(*arguments):
        return fresh(*arguments, "--json", python=home / "bin/graph-cache")

    options = ["--model", llama, "--batch-sizes", "2"]
    assert run("warm", *options).statuses == ["compiled"]
    served = run("generate", *options, "--prompt", "Hello")
    assert (served.statuses, served.tokens) == (["hit"], stock_tokens(llama, ["Hello"], 16))
    assert len(run("prune", "--max-size", "1kB").json["removed"]) == 2
