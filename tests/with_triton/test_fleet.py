"""Pods under `graph-cache run` that compile vllm-ascend's kernels, with compilers' runs counted."""

import json
import os
import random
import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import support
from support import jobs
from support.jobs import finished, lines, until, warnings

JOB = [sys.executable, Path(support.__file__).with_name("triton_job.py")]
KERNELS = 4  # for each size
# It puts real kernels into the folder through Triton's own cache manager, without the imports.
REPLAYS = """
import importlib.util, json, os, runpy, sys, time
triton = importlib.util.find_spec("triton").submodule_search_locations[0]
Manager = runpy.run_path(f"{triton}/runtime/cache.py")["FileCacheManager"]
for name in sys.argv[2:]:
    files, source = Manager(name), f"{sys.argv[1]}/{name.split('_copy')[0]}"
    [index] = (each[7:] for each in os.listdir(source) if each.startswith("__grp__"))
    children = json.load(open(f"{source}/__grp__{index}"))["child_paths"]
    real = {child: open(f"{source}/{child}", "rb").read() for child in children}
    if os.listdir(files.cache_dir):
        found = {child: open(path, "rb").read() for child, path in files.get_group(index).items()}
        assert found == real, name
    else:
        files.put_group(index, {child: files.put(data, child) for child, data in real.items()})
"""


def fleet(folder):
    remote = {"GRAPH_CACHE_REMOTE": folder / "remote", "GRAPH_CACHE_PUSH": 1}
    return jobs.pods(folder, **remote, CC="counting-c++", GRAPH_CACHE_SIGNING_KEY="key")


@pytest.fixture
def new_pod(tmp_path):
    return fleet(tmp_path)


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A pod that has compiled and launched every kernel, and its result."""
    pod = fleet(tmp_path_factory.mktemp("first"))()
    return pod, pod.run(*JOB, "launch", 64).json


@pytest.fixture
def warm(first, tmp_path):
    remote = first[0].env["GRAPH_CACHE_REMOTE"]
    return shutil.copytree(remote, tmp_path / "remote", copy_function=os.link)


def test_a_second_pod_runs_no_compiler_and_a_new_kernel_needs_no_header(first, warm, new_pod):
    cold, digests = first
    assert Counter(cold.compiles) == {"hivmc": KERNELS, "library": 1 + KERNELS, "header": 1}
    pod = new_pod(MOCK_NPU_DRIVER="26.0.0", ASCEND_RT_VISIBLE_DEVICES=1)
    done = pod.run(*JOB, "launch", 64)
    assert (done.json, pod.compiles, len(lines(done))) == (digests, [], 1)
    pod.run(*JOB, "launch", 128).ok()
    assert set(pod.compiles) <= {"hivmc", "library"}
    assert pod.left_behind == []

    [header] = (each for each in jobs.records(warm) if each["unpacked_bytes"] > 10**8)
    assert sum(part["size"] for part in header["files"].values()) < header["unpacked_bytes"] / 4


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"MOCK_NPU_HIVMC": "0.3.0"}, "hivmc 0.2.0 -> 0.3.0"),
        ({"MOCK_NPU_CANN": "9.2.0"}, "cann 9.1.0 -> 9.2.0"),
        pytest.param({"MOCK_NPU_CHIP": "Ascend910B4"}, "-> Ascend910B4", marks=pytest.mark.long),
        pytest.param({"TRITON_ALL_BLOCKS_PARALLEL": 1}, "absent -> 1", marks=pytest.mark.long),
    ],
)
def test_another_toolchain_compiles_every_kernel_again(change, reason, warm, new_pod):
    done = (pod := new_pod(**change)).run(*JOB, "compile", 64).ok()
    assert Counter(pod.compiles) == {"hivmc": KERNELS, "library": 1}
    assert reason in lines(done)[0]


def test_another_build_of_the_compiler_misses_and_one_without_a_version_is_left(
    warm, new_pod, tmp_path
):
    (folder := tmp_path / "bin").mkdir()
    shutil.copy(shutil.which("bishengir-compile"), copy := folder / "bishengir-compile")
    pod = new_pod(PATH=f"{folder}:{os.environ['PATH']}")
    assert lines(pod.run("true"))[0].startswith("restored 10 triton_kernels")
    with copy.open("ab") as file:
        file.write(b"rebuilt")
    assert lines(pod.run("true"))[0].endswith("bishengir-compile changed")
    copy.write_text("#!/bin/sh\nexit 1\n")
    done = pod.run("printenv", "TRITON_CACHE_DIR")
    assert (done.out, "--version` fails" in warnings(done)[0]) == ("", True)


def test_ranks_have_the_header_on_disk_once(warm, new_pod):
    pod = new_pod()
    ranks = [pod.start("sh", "-c", "echo; cat") for _ in range(4)]
    for rank in ranks:
        rank.stdout.readline()
    assert len(list(pod.tmp.rglob("*.gch"))) == 1
    assert all(finished(rank).ok() for rank in ranks)
    assert pod.left_behind == []


@pytest.mark.parametrize("count", [2, pytest.param(8, marks=pytest.mark.long)])
def test_pods_at_once_all_add_to_the_set(count, new_pod, tmp_path):
    sizes = [64 * (2 + number) for number in range(count)]
    started = [new_pod().start(*JOB, "compile", 64, size) for size in sizes]
    assert not any(warnings(finished(each).ok()) for each in started)
    assert len((last := new_pod()).run(*JOB, "compile", 64, *sizes).json) == KERNELS * (count + 1)
    assert last.compiles == []
    assert last.cli("verify", "--remote", tmp_path / "remote").code == 0


@pytest.mark.long
def test_a_header_that_is_being_written_or_was_cut_short_is_not_stored(new_pod, tmp_path):
    process = (pod := new_pod()).start(*JOB, "launch", 64)
    [header] = until(lambda: [each for each in pod.tmp.rglob("*.gch") if each.stat().st_size])
    compilers = [p for p in psutil.Process(process.pid).children(True) if p.name() == "cc1plus"]
    compilers[0].suspend()
    until(lambda: len(jobs.kernels(tmp_path / "remote")) == 2)  # npu_utils, and the first kernel
    compilers[0].kill()
    assert finished(process).code == 1
    assert header.parent.name not in jobs.kernels(pod.cache)
    (after := new_pod()).run(*JOB, "launch", 64).ok()
    assert after.compiles.count("header") == 1


@pytest.mark.parametrize("kills", [15, pytest.param(200, marks=pytest.mark.long)])
def test_kills_at_random_moments_leave_no_damage_and_nothing_that_prune_keeps(
    kills, first, tmp_path
):
    real = tmp_path / "real"
    first[0].run("sh", "-c", f'cp -r "$TRITON_CACHE_DIR" "{real}"; rm "{real}"/*/*.gch').ok()
    names = sorted(index.parent.name for index in real.glob("*/__grp__*"))
    new_pod, chance, remote = fleet(tmp_path), random.Random(0), tmp_path / "remote"
    pods = [new_pod() for _ in range(4)]

    def start(pod, number):
        copies = [f"{name}_copy{number}_{each}" for name in names for each in range(10)]
        return pod.start(sys.executable, "-c", REPLAYS, real, *copies)

    for number in range(kills):
        if number % 20 == 0:  # the kills are spread over the time that a whole run takes by now
            started = time.monotonic()
            finished(start(pods[0], f"whole{number}")).ok()
            seconds = time.monotonic() - started
        process = start(chance.choice(pods), number)
        time.sleep(chance.uniform(0.2, 1.1) * seconds)
        assert "warning" not in jobs.kill_all(process).err

    for pod in [*pods, new_pod()]:
        stored = set(jobs.kernels(remote) + jobs.kernels(pod.cache))
        done = pod.python(REPLAYS, real, *stored).ok()
        assert lines(done)[0].startswith(f"restored {len(stored)} triton_kernels")
        assert warnings(done) == []
        pod.cli("prune", "--all").ok()
        assert pod.left_behind == []
        assert [path.name for path in pod.cache.rglob("*") if path.is_file()] == ["store.lock"]
    assert json.loads(pods[0].cli("verify", "--remote", remote, "--json").out)["ok"]
    for path in remote.rglob("*"):  # a remote's young files may belong to a push that is under way
        os.utime(path, (time.time() - 7200,) * 2)
    pods[0].cli("prune", "--all", "--remote", remote).ok()
    assert not [path for path in remote.rglob("*") if path.is_file()]
