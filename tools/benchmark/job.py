"""`graph-cache run` on the vendor's real Triton: a new pod, its own cost, and a fleet's restore.

Run it as `tests/ascend/run --real-triton .venv/bin/python tools/benchmark job`.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil
import slow_s3
import zstandard
from measuring import PROJECT, Target, arguments, in_turns, report, spread

from graph_backend.cache.layered import Cache
from graph_backend.folders import kernels
from graph_backend.folders.table import TRITON_KERNELS
from graph_backend.folders.toolchain import Toolchain

RUN = [str(Path(sys.executable).with_name("graph-cache")), "run", "--"]
SIZES = [64 * each for each in range(1, 7)]  # four kernels each
JOB = [
    sys.executable,
    str(PROJECT / "tests/support/triton_job.py"),
    "launch",
    *map(str, SIZES),
]
WITH_A_MODEL = [
    sys.executable,
    "-c",
    "import runpy, sys; from transformers import Qwen3ForCausalLM; del sys.argv[0]; "
    "runpy.run_path(sys.argv[0], run_name='__main__')",
]
FLEETS, KERNELS_IN_A_PUBLICATION = (2000, 20000), 20
# The peer of a restore fetches one archive, and lets GNU tar unpack it as it is decompressed.
ONE_ARCHIVE = """
import io, s3fs, subprocess, sys, zstandard
archive = io.BytesIO(s3fs.S3FileSystem().cat_file(f"graphs/{sys.argv[1]}.tar.zst"))
tar = subprocess.Popen(["tar", "-xm", "--no-same-owner", "--no-same-permissions"], stdin=-1)
zstandard.ZstdDecompressor().copy_stream(archive, tar.stdin)
tar.communicate()
print(flush=True)
"""
Variables = Mapping[str, object]


class Pods:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch

    def start(self, command: Sequence[str], variables: Variables) -> "subprocess.Popen[str]":
        """Starts a command with a new home, cache and TMPDIR."""
        home = tempfile.mkdtemp(dir=self.scratch)  # kept, since deleting slows what comes next
        own = {"HOME": home, "TMPDIR": home, "GRAPH_CACHE_DIR": f"{home}/cache"}
        own |= variables
        env = os.environ | {name: str(value) for name, value in own.items()}
        env["PYTHONPATH"] += f":{PROJECT / 'tests'}"
        os.sync()
        self.started = time.monotonic()
        return subprocess.Popen(command, env=env, cwd=home, text=True, stdin=-1, stdout=-1)

    def seconds(self, command: Sequence[str], variables: Variables) -> float:
        """Returns the time until the job prints, which it does when it is ready."""
        with self.start(command, variables) as process:
            assert process.stdout and any(line[0] in "{\n" for line in process.stdout)
            return time.monotonic() - self.started


def time_pods(pods: Pods, rounds: int) -> dict[str, Any]:
    remote = {"GRAPH_CACHE_REMOTE": pods.scratch / "remote"}
    kept = {"TRITON_CACHE_DIR": pods.scratch / "kept"}
    figures: dict[str, Any] = {
        "nothing": round(pods.seconds(JOB, kept), 1),
        "first under run": round(pods.seconds(RUN + JOB, remote | {"GRAPH_CACHE_PUSH": 1}), 1),
    }
    for name, job in {"bare": JOB, "with a model's imports": [*WITH_A_MODEL, *JOB[1:]]}.items():
        taken = [(pods.seconds(RUN + job, remote), pods.seconds(job, kept)) for _ in range(rounds)]
        ours, peer = map(spread, zip(*taken, strict=True))
        figures[name] = {"new under run": ours, "kept": peer}
    [header] = (pods.scratch / "kept").glob("*/*.gch")
    stored = sum(path.stat().st_size for path in (pods.scratch / "remote").rglob("*"))
    return figures | {"header_mb": header.stat().st_size // 10**6, "remote_mb": stored // 10**6}


def time_idle_start(scratch: Path) -> dict[str, Any]:
    """On the CPU alone, and on the mock NPU, where CANN and three compilers are asked."""
    plain = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}"}
    calls = {}
    for where, env in {"CPU": plain, "mock NPU": dict(os.environ)}.items():
        env = env | {"GRAPH_CACHE_DIR": str(scratch / "empty")}
        for name, command in {
            "run": [*RUN, "true"],
            "torch": [sys.executable, "-c", "import torch"],
        }.items():
            calls[f"{name}, {where}"] = lambda _, c=command, e=env: subprocess.run(
                c, env=e, check=True, capture_output=True
            )
    return in_turns(calls, 15)


def own_use(pods: Pods, command: Sequence[str], variables: Variables) -> dict[str, float]:
    """Returns our processes' peak memory, and their share of a core once all is published."""
    process = pods.start([*RUN, "sh", "-c", '"$@"; echo; exec head -1', "sh", *command], variables)
    assert process.stdout and process.stdout.readline()
    parent = psutil.Process(process.pid)
    ours = [parent, *(child for child in parent.children() if child.name() != "head")]

    def cpu_seconds() -> float:
        return sum(sum(each.cpu_times()[:4]) for each in ours)

    def megabytes() -> float:
        return sum(each.memory_full_info().pss for each in ours) / 1e6

    peak, until = 0.0, time.monotonic() + 25
    while time.monotonic() < until:
        peak = max(peak, megabytes())
        time.sleep(0.02)
    before = cpu_seconds()
    time.sleep(60)
    figures = {"peak_mb": peak, "later_mb": megabytes(), "core": (cpu_seconds() - before) / 60}
    process.communicate("\n")
    return {name: float(f"{value:.3g}") for name, value in figures.items()}


def build_fleet(scratch: Path, count: int) -> dict[str, bytes]:
    """Publishes copies of the real kernels, a few at a time. Returns the files for S3."""
    real = sorted(index.parent for index in (scratch / "kept").glob("*/__grp__*"))
    cache = Cache(scratch / f"cache{count}", remote=str(remote := scratch / f"remote{count}"))
    cache.pushes = True
    toolchain = Toolchain(os.environ, [sys.executable])
    with contextlib.closing(kernels.KernelFolders(cache, toolchain)) as folders:
        folders.open(kernels.sets(cache, toolchain, [TRITON_KERNELS]), scratch)
        root = folders.folders[TRITON_KERNELS.kind].path
        for number in range(count):
            source, name = real[number % len(real)], f"{number:05}{os.urandom(19).hex()}"
            (folder := root / name).mkdir()
            for path in source.iterdir():
                content = path.read_bytes().replace(bytes(source), bytes(folder))
                (folder / path.name).write_bytes(content)
            if (number + 1) % KERNELS_IN_A_PUBLICATION == 0:
                folders.publish()
        packed = zstandard.compress(subprocess.check_output(["tar", "-cC", root, "."]))
    paths = (path for path in remote.rglob("*") if path.is_file())
    files = {f"{count}/{path.relative_to(remote)}": path.read_bytes() for path in paths}
    return files | {f"{count}.tar.zst": packed}


def main() -> None:
    given = arguments(__doc__, rounds=5).parse_args()
    with tempfile.TemporaryDirectory() as name:
        pods = Pods(scratch := Path(name))
        idle, seconds = time_idle_start(scratch), time_pods(pods, given.rounds)
        files = {k: v for count in FLEETS for k, v in build_fleet(scratch, count).items()}
        s3, restores = slow_s3.start(lambda: files), {}
        for count in FLEETS:
            remote = s3 | {"GRAPH_CACHE_REMOTE": f"s3://graphs/{count}"}
            peer = [sys.executable, "-c", ONE_ARCHIVE, str(count)]
            taken = [
                (pods.seconds(peer, s3), pods.seconds([*RUN, "echo"], remote))
                for _ in range(given.rounds)
            ]
            archive, ours = map(spread, zip(*taken, strict=True))
            restores[count] = {"ours": ours, "one archive": archive}
        brings = ["sh", "-c", f'cp -r "{scratch}/kept/." "$TRITON_CACHE_DIR"']
        places = {"a folder": scratch / "other", "S3": "s3://graphs/other"}
        places[f"S3 with {FLEETS[-1]} kernels"] = f"s3://graphs/{FLEETS[-1]}"
        own = {
            name: own_use(pods, brings, s3 | {"GRAPH_CACHE_REMOTE": url, "GRAPH_CACHE_PUSH": 1})
            for name, url in places.items()
        }

    def ratio(figures: Mapping[str, Any], ours: str, peer: str) -> float:
        return float(figures[ours]["median"] / figures[peer]["median"])

    targets = [
        Target(f"a new pod, {job}", ratio(seconds[job], "new under run", "kept"), at_most=1.1)
        for job in ("bare", "with a model's imports")
    ]
    for where in ("CPU", "mock NPU"):
        share = ratio(idle, f"run, {where}", f"torch, {where}")
        targets.append(
            Target(f"`run -- true`, against torch's import, {where}", share, at_most=0.125)
        )
    for count, figures in restores.items():
        against = ratio(figures, "ours", "one archive")
        targets.append(Target(f"{count} kernels, against one archive", against, at_most=2))
    for name, use in own.items():
        targets.append(Target(f"peak against 100 MB, {name}", use["peak_mb"] / 100, at_most=1))
        targets.append(Target(f"against 1% of a core, {name}", use["core"] * 100, at_most=1))
    figures = {"pod_seconds": seconds, "idle_ms": idle, "restore_seconds": restores, "own": own}
    report(figures, targets, given.output)


if __name__ == "__main__":
    main()
