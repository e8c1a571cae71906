"""Starts as separate processes.

Importing torch and transformers takes seconds, so most starts are forked from a server that has
imported them and done nothing else. `fresh` starts a whole new interpreter.
"""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

CLI = ["-m", "graph_backend.cli"]
PATIENCE = 600
_context = multiprocessing.get_context("forkserver")
PRELOADED = [
    "support.processes",
    "torch._inductor.compile_fx",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "graph_backend.graphs.build.builder",
    "graph_backend.runner.engine",
    "graph_backend.runner.start.full",
    "typer",
]


@dataclass
class Done:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, self.out + self.err
        return self

    @property
    def json(self):
        return json.loads(self.ok().out)

    @property
    def statuses(self):
        assert self.out, self.err
        return [graph["status"] for graph in json.loads(self.out)["graphs"]]

    @property
    def graphs(self):
        """The prefill's too."""
        return [*self.json["graphs"], *self.json["prefill_graphs"]]

    @property
    def tokens(self):
        return [output["token_ids"] for output in self.json["outputs"]]

    @property
    def warnings(self):
        return [line for line in self.err.splitlines() if line.startswith("warning: ")]

    def refusal(self, code=1):
        """The one line that a failed command prints."""
        assert self.code == code, self.out + self.err
        [line] = (line for line in self.err.splitlines() if not line.startswith("miss for "))
        assert line.startswith("error: ")
        return line


class Started:
    def __init__(self, arguments, env=None, cwd=None, prelude=""):
        _context.set_forkserver_preload([*PRELOADED, "support.warm_up"])
        self._folder = tempfile.TemporaryDirectory()
        given = list(map(str, arguments)), _environment(env), str(cwd or os.getcwd())
        self._process = _context.Process(
            target=_run, args=(*given, textwrap.dedent(prelude), self._folder.name)
        )
        self._process.start()

    def is_alive(self):
        return self._process.is_alive()

    def kill(self):
        self._process.kill()

    def wait(self):
        self._process.join(PATIENCE)
        if hung := self._process.is_alive():
            self._process.kill()
        with self._folder as folder:
            out, err = (Path(folder, name).read_text() for name in ("out", "err"))
        assert not hung, out + err
        return Done(self._process.exitcode, out, err)


def start_cli(*arguments, **how):
    return Started([*CLI, *arguments], **how)


def cli(*arguments, **how):
    return start_cli(*arguments, **how).wait()


def script(path, *arguments, **how):
    return Started([path, *arguments], **how).wait()


def fresh(*arguments, env=None, cwd=None, python=sys.executable):
    done = subprocess.run(
        [python, *map(str, arguments)],
        env=_environment(env),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    return Done(done.returncode, done.stdout, done.stderr)


def write(path, source):
    path.write_text(textwrap.dedent(source))
    return path


def _environment(changes):
    merged = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **(changes or {})}
    return {name: str(value) for name, value in merged.items() if value is not None}


def _run(arguments, env, cwd, prelude, folder):
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    sys.path[:0] = env.get("PYTHONPATH", "").split(os.pathsep)
    os.chdir(cwd)
    sys.dont_write_bytecode = True
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), descriptor)
    exec(prelude, {})
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).parent))
        runpy.run_path(arguments[0], run_name="__main__")


# A prelude for a warm start: any use of a tracer or a compiler fails it.
NO_BUILDING = """
import subprocess
import torch._dynamo.convert_frame
import torch._inductor.compile_fx
import torch.fx.experimental.proxy_tensor

def refuse(*arguments, **keywords):
    raise SystemExit("a warm start traced or compiled")

torch._dynamo.convert_frame._compile = refuse
torch._inductor.compile_fx.compile_fx = refuse
torch.fx.Tracer.trace = refuse
torch.fx.experimental.proxy_tensor.make_fx = refuse
subprocess.Popen.__init__ = refuse
"""

# A prelude for `doctor`. Each program that it starts is still a process of its own, but forked,
# since a new interpreter would spend most of its time on imports.
FORKED_PROGRAMS = """
import multiprocessing, subprocess
from support import processes

def run(command, run=subprocess.run, **options):
    if command[1:2] != ["-c"]:
        return run(command, **options)
    done = processes.Started(["-m", *command[3:]]).wait()
    return subprocess.CompletedProcess(command, done.code, done.out, done.err)

processes._context = multiprocessing.get_context("fork")
subprocess.run = run
"""
