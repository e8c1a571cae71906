"""The package as users get it, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from support.models import stock_tokens
from support.processes import fresh, write

PROJECT = Path(__file__).parent.parent
# The other dependencies, as they were when the oldest of the images was built.
OTHERS = """
    attrs==25.4.0 charset-normalizer==3.4.4 decorator==5.2.1 filelock==3.20.0 fsspec==2025.10.0
    huggingface-hub==0.36.0 numpy==1.26.4 platformdirs==4.5.0 protobuf==6.33.0 psutil==7.1.0
    pydantic==2.12.0 pyyaml==6.0.3 rich==14.2.0 safetensors==0.6.2 scipy==1.15.3 tokenizers==0.22.1
    typer==0.20.0 typing-extensions==4.15.0 xxhash==3.6.0 zstandard==0.25.0
"""
IMAGES = {
    "vllm-ascend 0.13": "torch==2.8.0+cpu torch-npu==2.8.0.post2 transformers==4.57.1",
    "vllm-ascend 0.18": "torch==2.9.0+cpu torch-npu==2.9.0 transformers==4.57.6",
    "vllm-ascend 0.23": "torch==2.10.0+cpu torch-npu==2.10.0.post4 transformers==5.5.4",
    "vllm-ascend 0.30": "torch==2.10.0+cpu torch-npu==2.10.0.post4 transformers==5.14.1",
    "vllm-ascend 0.35": "torch==2.13.0+cpu torch-npu==2.13.0.post1+dev20261216 transformers==5.19",
    "SGLang": "torch==2.10.0+cpu torch-npu==2.10.0 transformers==5.12.1",
    "a later one": "torch==9.0 torch-npu==9.0 transformers==9.0",
}


def copy_of_the_project(copy):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PROJECT / "graph_backend", copy / "graph_backend", ignore=ignore)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(PROJECT / name, copy)
    return copy


def empty_environment(home):
    """Returns its site-packages."""
    venv.create(home, symlinks=True)
    return home / f"lib/python{sys.version_info.major}.{sys.version_info.minor}/site-packages"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    copy = copy_of_the_project(folder / "copy")
    fresh("-m", "build", "--outdir", folder, copy, env={"PYTHONPATH": None}, cwd=folder).ok()
    shutil.rmtree(copy)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("image", IMAGES)
def test_pip_changes_nothing_in_an_image(image, wheel, tmp_path):
    packages = empty_environment(tmp_path)
    for name, version in (pin.split("==") for pin in f"{IMAGES[image]} {OTHERS}".split()):
        (record := packages / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        write(record / "METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    pip = "-m", "pip", "--python", tmp_path / "bin/python", "--isolated", "install", "--quiet"
    options = "--dry-run", "--no-index", "--report", "-", f"{wheel}[npu]"
    env = {"PYTHONPATH": None, "PIP_CONFIG_FILE": os.devnull}  # an image has no rules of this pip's
    [added] = fresh(*pip, *options, env=env, cwd=tmp_path).json["install"]
    assert added["metadata"]["name"] == "ascend-graph"
    assert added["metadata"]["requires_python"] == ">=3.10"


def install(wanted, home):
    """Installs it into a new environment, and returns the environment's site-packages."""
    packages = empty_environment(home)
    pip = "-m", "pip", "--python", home / "bin/python", "install", "--no-deps"
    # With the checkout on the path, pip takes its egg-info for an install and does nothing.
    fresh(*pip, wanted, env={"PYTHONPATH": None}, cwd=home).ok()
    return packages


def test_an_install_from_git_is_the_same_as_the_wheel(wheel, tmp_path):
    copy = copy_of_the_project(tmp_path / "copy")
    git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run([*git, *command], check=True)
    packages = install(f"git+{copy.as_uri()}", tmp_path / "venv")
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if "RECORD" not in name}
    assert "graph_backend/py.typed" in files
    assert {name: (packages / name).read_bytes() for name in files} == files
    assert (tmp_path / "venv/bin/graph-cache").exists()


def test_an_installed_wheel_runs_the_main_job(wheel, llama, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.chdir(tmp_path)
    packages = install(wheel, home := tmp_path / "venv")
    # Borrows the dependencies. The editable install among them is not followed.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    def run(*arguments):
        return fresh(*arguments, "--json", python=home / "bin/graph-cache")

    options = ["--model", llama, "--batch-sizes", "2"]
    assert run("warm", *options).statuses == ["compiled"]
    served = run("generate", *options, "--prompt", "Hello")
    assert (served.statuses, served.tokens) == (["hit"], stock_tokens(llama, ["Hello"], 16))
    assert len(run("prune", "--max-size", "1kB").json["removed"]) == 2
