"""What `graph-cache run` stores and restores. tests/with_triton has the vendor's real kernels."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
import zstandard
from support import caches, jobs, s3
from support.jobs import KERNELS, finished, lines, until, warnings
from support.processes import write

from graph_backend.cache import kinds
from graph_backend.cache.layered import Cache
from graph_backend.cache.record import blobs_of


@pytest.fixture
def remote(tmp_path):
    return tmp_path / "remote"


@pytest.fixture
def new_pod(tmp_path, remote):
    return jobs.pods(tmp_path, GRAPH_CACHE_REMOTE=remote, GRAPH_CACHE_PUSH=1)


def test_a_pod_adds_only_its_new_kernels_and_the_next_gets_all(new_pod, remote):
    first = new_pod().python(KERNELS, "a", "b")
    assert lines(first)[1] == "built and stored 2 triton_kernels (0.0 MB); pushed them"
    assert new_pod().builds("b", "c") == ["c"]
    assert new_pod(GRAPH_CACHE_PUSH=None).builds("d") == ["d"]
    assert sorted(each["kernels"] for each in jobs.records(remote)) == [["a", "b"], ["c"]]
    last = new_pod().python(KERNELS, "a", "b", "c")
    [line] = lines(last)
    assert (last.json, line.startswith("restored 3 triton_kernels in ")) == ([], True)


def test_it_publishes_while_the_job_runs_and_only_what_is_whole(new_pod, remote):
    writing = """
def put(name, content):
    os.makedirs(os.path.dirname(path := f"{os.environ['TRITON_CACHE_DIR']}/{name}"), exist_ok=True)
    (file := open(path, "w")).write(content)
    file.flush()
    return file
put("compiling/k.ttir", "its first stage").close()
put("header/precompiled.h.gch", "gpcWrite, as g++ begins it").close()
put("torn/__grp__k.json", '{"child_paths": {"k.npubin": "/gone"}}').close()
put("whole/tmp.pid_1_2/k.json", "another rank's").close()
still_open = put("open/launcher.so", "half")
print(flush=True)
input()
"""
    process = new_pod().start(sys.executable, "-c", KERNELS + writing, "whole")
    until(lambda: jobs.kernels(remote))
    jobs.kill_all(process)
    listed = new_pod().run("sh", "-c", 'cd "$TRITON_CACHE_DIR"; find . -type f').out
    assert sorted(listed.split()) == ["./whole/__grp__k.json", "./whole/k.npubin"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"TRITON_ALL_BLOCKS_PARALLEL": 1}, "variable TRITON_ALL_BLOCKS_PARALLEL absent -> 1"),
        ({"TRITON_OF_A_LATER_RELEASE": "s3cret"}, "variable TRITON_OF_A_LATER_RELEASE changed"),
        ({"CC": "gcc"}, "the C++ compiler "),  # with versions, where the default is clang
        ({"TRITON_PORT_8000_TCP": "tcp://a", "TRITON_SERVICE_HOST": "a", "RANK": 3}, None),
        ({"TRITON_PRINT_AUTOTUNING": 1, "TRITON_HOME": "/nowhere"}, None),
    ],
)
def test_only_the_toolchain_makes_a_miss_and_it_is_explained(change, reason, new_pod, remote):
    new_pod().builds("a")
    explained = (pod := new_pod(**change)).cli("explain").ok().out
    done = pod.python(KERNELS, "a")
    if reason:
        assert lines(done)[0].startswith(f"restored nothing; missed triton_kernels: {reason}")
    assert (done.json, (reason or "triton_kernels: 1") in explained) == (["a"] * bool(reason), True)
    assert "s3cret" not in done.err + json.dumps(jobs.records(remote))


def other_python(folder, torch_version):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [site] = folder.glob("lib/*/site-packages")
    (site / "torch").mkdir()
    (site / "torch/__init__.py").touch()
    (site / f"torch-{torch_version}.dist-info").mkdir()
    return folder / "bin/python"


def test_the_key_is_that_of_the_jobs_own_python(new_pod, tmp_path):
    old, new = (other_python(tmp_path / version, version) for version in ("2.8.0", "2.10.0"))
    assert new_pod().run(old, "-c", KERNELS, "a").json == ["a"]
    (script := tmp_path / "serve").write_text(f"#!{new}\n{KERNELS}")
    script.chmod(0o700)
    done = new_pod().run(script, "a")
    assert (done.json, "torch 2.8.0 -> 2.10.0" in done.err) == (["a"], True)
    on_path = new_pod(PATH=f"{old.parent}:{os.environ['PATH']}")
    assert on_path.run("sh", "-c", 'python -c "$0" a', KERNELS).json == []


@pytest.mark.parametrize("changes", ["variable", "variable, and later Python", "python"])
def test_a_script_that_changes_the_toolchain_neither_gets_nor_gives_kernels(
    changes, new_pod, remote, tmp_path
):
    new_pod().builds("a")
    imports = "import os, time\nwhile os.listdir(os.environ['TRITON_CACHE_DIR']): time.sleep(0.01)"
    script = {
        "variable": f"export TRITON_ALL_BLOCKS_PARALLEL=1; exec {sys.executable}",
        "variable, and later Python": (
            f"export TRITON_ALL_BLOCKS_PARALLEL=1; sleep 1; {sys.executable}"
        ),
        "python": other_python(tmp_path / "venv", "2.8.0"),
    }[changes]
    done = new_pod().run("sh", "-c", f'{script} -c "$0" a b', imports + KERNELS)
    assert (done.json, jobs.kernels(remote)) == (["a", "b"], ["a"])
    assert "the job has changed its toolchain" in warnings(done)[0]


def test_jobs_of_two_caches_on_one_machine_share_no_kernels(new_pod, remote):
    own = new_pod(GRAPH_CACHE_REMOTE=None, GRAPH_CACHE_PUSH=None)
    process = own.start(sys.executable, "-c", KERNELS + "input()", "private")
    process.stdout.readline()
    assert new_pod(TMPDIR=own.tmp).builds("a") == ["a"]
    finished(process, "\n").ok()
    assert (jobs.kernels(remote), jobs.kernels(own.cache)) == (["a"], ["private"])


def test_the_folder_has_one_path_whatever_the_home_and_the_cache(new_pod, tmp_path):
    pods = [new_pod(TMPDIR=tmp_path), new_pod(TMPDIR=tmp_path, GRAPH_CACHE_REMOTE=tmp_path / "b")]
    assert len({pod.run("printenv", "TRITON_CACHE_DIR").ok().out for pod in pods}) == 1


@pytest.mark.parametrize("part", ["objects", "entries"])
@pytest.mark.parametrize("in_remote", [True, False])
def test_damage_costs_one_warning_and_is_mended(part, in_remote, new_pod, remote):
    (first := new_pod()).builds("a")
    [path] = (each for each in (remote if in_remote else first.cache).glob(f"**/{part}/*/*"))
    path.write_bytes(path.read_bytes()[:-3] + b"bad")
    done = (pod := new_pod() if in_remote else first).python(KERNELS, "a")
    assert (len(warnings(done)), done.json) == (1, ["a"] * in_remote)
    assert pod.cli("verify").code == pod.cli("verify", "--remote", remote).code == 0
    assert new_pod().builds("a") == []


@pytest.mark.parametrize("path", ["a/../../../outside", "/outside", "b/k", "a//k"])
def test_an_archive_writes_only_into_its_kernels(path, new_pod):
    (pod := new_pod(GRAPH_CACHE_REMOTE=None, GRAPH_CACHE_PUSH=None)).builds("a")
    [name] = caches.files(pod.cache, "entries")
    record = kinds.decode(str(name), (pod.cache / name).read_bytes())
    content = json.dumps(["a", [[path, 1, False, False, 0]]]) + "\nx"
    files = {"archive.0": zstandard.compress(content.encode())}
    Cache(pod.cache).publish(record.model_copy(update={"files": blobs_of(files)}), files)
    done = pod.python(KERNELS, "a")
    assert (done.json, "lists a file that cannot be" in warnings(done)[0]) == (["a"], True)
    assert not list(pod.tmp.parent.rglob("outside"))


def test_signatures_hold_on_s3(new_pod):
    with s3.Server().running() as server:
        where = {"GRAPH_CACHE_REMOTE": "s3://graphs/fleet", **s3.settings(server.port)}
        new_pod(**where).builds("unsigned")
        assert (
            len(warnings(new_pod(**where, GRAPH_CACHE_SIGNING_KEY="k").python(KERNELS, "a"))) == 1
        )
        assert new_pod(**where, GRAPH_CACHE_SIGNING_KEY="k").builds("a", "unsigned") == ["unsigned"]


def test_the_commands_and_a_read_only_layer(new_pod, tmp_path):
    alone = {"GRAPH_CACHE_REMOTE": None, "GRAPH_CACHE_PUSH": None}
    (pod := new_pod(**alone)).builds("a", "b")
    [entry] = pod.cli("list", "--json").json
    assert (entry["kind"], entry["inputs"]) == ("triton_kernels", "triton_kernels: 2")
    assert "package:torch" in pod.cli("show", entry["id"], "--verbose").ok().out
    pod.cli("export", tmp_path / "bundle").ok()
    pod.cli("import", tmp_path / "bundle", "--cache-dir", layer := tmp_path / "layer").ok()
    before = caches.files(layer)
    layered = new_pod(**alone, GRAPH_CACHE_READONLY_DIRS=layer)
    assert (layered.builds("a", "b", "c"), jobs.kernels(layered.cache)) == (["c"], ["c"])
    assert caches.files(layer) == before
    pod.cli("prune", entry["id"]).ok()
    assert (caches.files(pod.cache, "entries", "objects"), pod.builds("a")) == ({}, ["a"])


def test_small_records_are_merged_and_prune_removes_those_replaced(new_pod, remote):
    names = list("abcdefgh")
    for name in names:
        (last := new_pod()).builds(name)
    assert [each["kernels"] for each in jobs.records(last.cache)] == [names]
    assert len(jobs.records(remote)) == 8  # the last went into the merged one at once
    pod = new_pod()
    assert (pod.builds(*names), len(jobs.records(pod.cache))) == ([], 1)

    # Until then, they stand in for a merged record that is damaged.
    shutil.copytree(remote, damaged := remote.with_name("damaged"))
    [[blob]] = (each["files"].values() for each in jobs.records(last.cache))
    next(damaged.rglob(blob["digest"])).unlink()
    assert new_pod(GRAPH_CACHE_REMOTE=damaged).builds(*names) == ["h"]

    pod.cli("prune", "--remote", remote).ok()
    assert (jobs.kernels(remote), new_pod().builds(*names)) == (names, [])


def test_a_pod_that_pushes_keeps_the_remotes_set_from_looking_unused(new_pod, remote):
    (pod := new_pod()).builds("a")
    [path] = remote.glob("**/entries/*/*")
    os.utime(path, (time.time() - 40 * 86400,) * 2)
    new_pod().builds("a")
    pod.cli("prune", "--remote", remote, "--older-than", "30d").ok()
    assert jobs.kernels(remote) == ["a"]


def test_stock_torch_compile_builds_no_code_in_a_new_pod_and_leaks_nothing(
    new_pod, remote, tmp_path
):
    noting = write(
        tmp_path / "g++",
        """\
        #!/bin/sh
        case "$*" in *-shared*|*c++-header*) echo built >>"$MOCK_NPU_COMPILES";; esac
        exec /usr/bin/env g++ "$@"
        """,
    )
    noting.chmod(0o700)
    program = """
import sys, torch
scale = torch.library.custom_op("job::scale", lambda x: x.clone(), mutates_args=(), schema="(Tensor x) -> Tensor")
scale.register_fake(torch.empty_like)
scale.register_autograd(lambda context, gradient: gradient * int(sys.argv[1]))
x = torch.ones(2, requires_grad=True)
torch.compile(lambda x: scale(x).sum())(x).backward()
print(x.grad.tolist())
"""  # noqa: E501
    first, second = (new_pod(CXX=noting, PYTORCH_TOKEN="s3cret") for _ in range(2))
    assert (first.python(program, 2).json, bool(first.compiles)) == ([2, 2], True)
    assert (second.python(program, 2).json, second.compiles) == ([2, 2], [])
    assert new_pod(CXX=noting).python(program, 3).json == [3, 3]  # Inductor's own cache gives 2
    found = new_pod(CXX=noting).run("sh", "-c", 'grep -rl s3cret "$TORCHINDUCTOR_CACHE_DIR"')
    assert (found.code, found.out) == (1, "")
