"""Runners that can start directly. They are in other processes, since tests import transformers."""

import functools
import importlib.util
import tempfile
from pathlib import Path

from support.models import save_tiny, token_prompts
from support.processes import Done
from support.programs import Program

GRAPHS = {"additional_config": {"enable_graph_mode": True}}
QUICK = {"compiler": "fx", "batch_sizes": [2], "device": "cpu"}


@functools.cache
def without_transformers():
    """A program that has imported what takes long, apart from transformers."""
    program = Program.new().run("import gc, os, sys, torch, graph_backend")
    if importlib.util.find_spec("mock_cann"):
        program.run("import torchair._ge_concrete_graph.ge_converter.custom")
    return program.run("""
        import graph_backend.graphs.build.builder, graph_backend.runner.start.direct.source
        import graph_backend.runner.engine, torch._dynamo
        assert not {"transformers", "huggingface_hub"} & sys.modules.keys()
        gc.freeze()  # or each fork's first collection would copy all its pages
    """)


@functools.cache
def after_a_runner():
    """A program in which a runner has imported transformers, so that a full start is quick."""
    program = without_transformers().fork()
    with tempfile.TemporaryDirectory() as folder:
        options = GRAPHS | QUICK | {"cache_dir": f"{folder}/cache"}
        model = save_tiny(Path(folder, "model"), num_hidden_layers=1)
        program.run("graph_backend.ModelRunner(model, **options)", model=model, options=options)
    return program.run("gc.collect(); gc.freeze()")


class Runner:
    """A `ModelRunner` in a fork of `program`, which first runs `prelude`."""

    def __init__(self, program, model, prelude="", **options):
        self.program = program.fork().run(prelude, model=model, options=GRAPHS | QUICK | options)
        self.program.run("""
            before = graph_backend.stats()
            runner = graph_backend.ModelRunner(model, **options)
        """)
        self.why_full = self.program.value("runner._engine.why_not_direct")

    def generate(self, *given, **how):
        return self.program.value("runner.generate(*given, **how)", given=given, how=how)

    def counts(self, *names):
        """What `stats()` has counted since the start began."""
        after, before = self.program.value("graph_backend.stats(), before")
        return tuple(after[name] - before[name] for name in names)

    @property
    def has_imported_transformers(self):
        return self.program.value("'transformers' in sys.modules")


def start(model, prelude="", **options):
    """Starts a program's second runner."""
    return Runner(after_a_runner(), model, prelude, **options)


def first_start(model, prelude="", **options):
    """Starts a program's first runner, which is the quicker of the two if the start is direct."""
    return Runner(without_transformers(), model, prelude, **options)


def direct_start(model, prelude="", **options):
    runner = first_start(model, prelude, **options)
    assert runner.why_full is None
    return runner


def command(*arguments, prelude=""):
    """Runs `graph-cache` in a process that has not imported transformers."""
    program = without_transformers().fork().run(prelude, arguments=list(map(str, arguments)))
    program.run("""
        import contextlib, io, runpy
        sys.argv, out, err, code = ["graph-cache", *arguments], io.StringIO(), io.StringIO(), 0
        try:
            with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
                runpy.run_module("graph_backend.cli", run_name="__main__")
        except SystemExit as ended:
            code = ended.code or 0
    """)
    return Done(*program.value("code, out.getvalue(), err.getvalue()"))


def replies(runner):
    """They have log probabilities, which show a wrong weight that no token would."""
    return runner.generate([*token_prompts(3, 21), "héllo"], 6, logprobs=2)


def assert_full_then_direct(model, cause="", **options):
    full = start(model, **options)
    assert cause in full.why_full
    direct = direct_start(model, **options)
    assert replies(direct) == replies(full)
    return direct


def mapped_below(runner, *folders):
    """The files that the runner's process has mapped. A write to one would change its memory."""
    process = runner.program.value("os.getpid()") if isinstance(runner, Runner) else "self"
    lines = Path(f"/proc/{process}/maps").read_text().splitlines()
    return [line for line in lines if any(f"{folder}/" in line for folder in folders)]
