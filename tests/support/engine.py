"""Starts of vLLM on the mock NPU, each as a new pod makes it."""

import functools
import json
import os
import shutil
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from support import processes
from support.models import token_prompts

# vLLM reports usage and probes a public address unless it is told not to.
OFFLINE = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
}
ON = {"enable_graph_mode": True}
PROMPTS = token_prompts(9, 3, 5)
NEW_TOKENS = 6
SMALL = {
    "dtype": "float16",
    "max_num_seqs": 4,
    "max_model_len": 128,
    "max_num_batched_tokens": 32,
    "gpu_memory_utilization": 0.1,
}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
RELEASE = metadata.version("vllm")[:4]
SAVES_ONLY_THE_TRACE = RELEASE in ("0.23", "0.30")  # in the default mode, which `test_docs` covers
if SAVES_ONLY_THE_TRACE:
    SMALL["compilation_config"] = {"cudagraph_mode": "FULL_DECODE_ONLY"}
    FLAGS.append("-cc.cudagraph_mode=FULL_DECODE_ONLY")


@dataclass
class Start:
    done: processes.Done
    compiles: list[str]
    left_behind: list[str]

    @property
    def log(self):
        return self.done.out + self.done.err

    @property
    def result(self):
        return json.loads(self.done.ok().out.partition("\nRESULT")[2].splitlines()[0])

    @property
    def tokens(self):
        return self.result["tokens"]

    @property
    def statuses(self):
        return [[graph["status"] for graph in rank["graphs"]] for rank in self.result["ranks"]]

    @property
    def kinds(self):
        self.done.ok()
        return {line.split()[0] for line in self.compiles}


def in_new_pod(run, *arguments, env=None, **how):
    """With a home, a temporary and a working folder that are deleted afterwards."""
    pod = Path(tempfile.mkdtemp(prefix="pod"))  # short, since sockets are made in it
    for name in ("home", "tmp", "work"):
        (pod / name).mkdir()
    variables = {
        "HOME": pod / "home",
        "TRITON_HOME": pod / "home",
        "XDG_CACHE_HOME": None,
        "TMPDIR": pod / "tmp",
        "MOCK_NPU_COMPILES": pod / "compiles",
        "VLLM_P2P_SIDE_CHANNEL_HOST": pod.name,
        "VLLM_NIXL_SIDE_CHANNEL_PORT": 1024 + os.getpid() % 1000 + hash(pod) % 1000,
    }
    try:
        (pod / "compiles").touch()
        done = run(*arguments, env=variables | (env or {}), cwd=pod / "work", **how)
        left = [path.name for path in (pod / "tmp").glob("ascend-graph-*")]
        return Start(done, (pod / "compiles").read_text().splitlines(), left)
    finally:
        shutil.rmtree(pod)


def has_several_ranks(options):
    return any(name.endswith("_parallel_size") for name in options)


def generate(model, ours=None, env=None, prelude="", under_run=False, **options):
    compilation = SMALL.get("compilation_config", {}) | options.get("compilation_config", {})
    options = {"model": str(model), **SMALL, **options, "compilation_config": compilation}
    if ours:
        options["additional_config"] = options.get("additional_config", {}) | ours
    given = json.dumps(options), json.dumps(PROMPTS), NEW_TOKENS
    program = Path(__file__).with_name("engine_program.py")
    # A prelude reaches only an engine in the same process.
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0}
    if has_several_ranks(options):
        # On the mock, stock `vllm.LLM` cannot fork its workers either. Commands never get this.
        variables["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    if under_run:
        command = *processes.CLI, "run", "--", sys.executable, program, *given
        return in_new_pod(processes.fresh, *command, env=variables | (env or {}))
    return in_new_pod(
        processes.script, program, *given, env=variables | (env or {}), prelude=prelude
    )


def command(name, model, *more, env=None, is_fresh=False, as_json=True):
    """`warm` or `explain`. A forked process has already read CANN's version."""
    run = functools.partial(processes.fresh, *processes.CLI) if is_fresh else processes.cli
    at = more.index("--") if "--" in more else len(more)
    given = name, "--engine", "vllm", "--model", model, *["--json"] * as_json, *more[:at]
    return in_new_pod(run, *given, "--", *FLAGS, *more[at + 1 :], env=env)
