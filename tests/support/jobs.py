"""Jobs under `graph-cache run`, each in a pod with a home, a TMPDIR and a cache of its own."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from support.processes import CLI, PATIENCE, Done

RUN = [sys.executable, *CLI, "run", "--"]
# It keeps files as Triton does, and needs no imports. It prints the kernels that it had to build.
KERNELS = """
import json, os, sys
built = []
for name in sys.argv[1:]:
    folder = f"{os.environ['TRITON_CACHE_DIR']}/{name}"
    if os.path.exists(index := f"{folder}/__grp__k.json"):
        assert json.load(open(index)) == {"child_paths": {"k.npubin": f"{folder}/k.npubin"}}
        assert open(f"{folder}/k.npubin").read() == name * 100
    else:
        os.makedirs(folder, exist_ok=True)
        with open(f"{folder}/k.npubin", "w") as binary, open(index, "w") as file:
            binary.write(name * 100)
            json.dump({"child_paths": {"k.npubin": binary.name}}, file)
        built.append(name)
print(json.dumps(built), flush=True)
"""


class Pod:
    def __init__(self, folder, **variables):
        self.tmp, self.work, self.cache = (folder / name for name in ("tmp", "work", "cache"))
        self._compiles = folder / "compiles"
        for each in (self.tmp, self.work):
            each.mkdir(parents=True)
        own = {"HOME": folder, "TMPDIR": self.tmp, "GRAPH_CACHE_DIR": self.cache}
        own |= {"MOCK_NPU_COMPILES": self._compiles, "TORCHINDUCTOR_CACHE_DIR": None}
        merged = os.environ | own | {"TRITON_CACHE_DIR": None} | variables
        self.env = {name: str(value) for name, value in merged.items() if value is not None}

    def start(self, *command, before=(), **how):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        arguments = list(map(str, [*before, *RUN, *command]))
        return subprocess.Popen(arguments, env=self.env, cwd=self.work, text=True, **pipes | how)

    def run(self, *command, **how):
        return finished(self.start(*command, **how))

    def python(self, source, *arguments):
        return self.run(sys.executable, "-c", source, *arguments)

    def builds(self, *names):
        return self.python(KERNELS, *names).json

    def cli(self, *arguments):
        command = [sys.executable, *CLI, *map(str, arguments)]
        done = subprocess.run(command, env=self.env, capture_output=True, text=True)
        return Done(done.returncode, done.stdout, done.stderr)

    @property
    def compiles(self):
        """Each run of a compiler since the last look."""
        lines = self._compiles.read_text().split() if self._compiles.exists() else []
        self._compiles.unlink(missing_ok=True)
        return lines

    @property
    def left_behind(self):
        return [*self.tmp.glob("ascend-graph-*"), *self.cache.glob("tmp/*")]


def pods(folder, **common):
    """Returns a function that makes a new pod each time."""
    made = []

    def make(**variables):
        made.append(Pod(folder / f"pod{len(made)}", **common | variables))
        return made[-1]

    return make


def finished(process, given=""):
    out, err = process.communicate(given, timeout=PATIENCE)
    return Done(process.returncode, out, err)


def lines(done):
    """What `run` itself has written."""
    return [line[13:] for line in done.err.splitlines() if line.startswith("graph-cache: ")]


def warnings(done):
    return [line for line in lines(done) if line.startswith("warning: ")]


def kill_all(process):
    """As when a container is killed."""
    with contextlib.suppress(psutil.NoSuchProcess):
        family = [parent := psutil.Process(process.pid)]
        parent.suspend()
        for each in family:  # each is stopped first, so that it starts no more
            with contextlib.suppress(psutil.NoSuchProcess):
                each.suspend()
                family += each.children()
        for each in reversed(family):
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    return finished(process)


def until(condition):
    deadline = time.monotonic() + PATIENCE / 4
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def records(folder):
    """The documents of a cache's or a remote's entries."""
    found = [json.loads(path.read_text()) for path in Path(folder).glob("**/entries/*/*.json")]
    return [json.loads(each["document"]) if "document" in each else each for each in found]


def kernels(folder):
    return sorted(name for record in records(folder) for name in record["kernels"])
