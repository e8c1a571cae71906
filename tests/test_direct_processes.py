"""Direct starts as users make them: each is a whole new interpreter."""

import json
import os
import shutil
from pathlib import Path

import pytest
import transformers
from support.models import stock_tokens
from support.processes import CLI, cli, fresh, write

PROGRAM = """
    import json, sys
    {prelude}
    import graph_backend

    runner = graph_backend.ModelRunner(
        sys.argv[1], additional_config={{"enable_graph_mode": True}}, batch_sizes=[2], compiler="fx"
    )
    tokens = runner.generate(["hello"], 8)[0].token_ids
    heavy = [name for name in ("transformers", "torch._dynamo", "sympy") if name in sys.modules]
    print(json.dumps([tokens, heavy]))
"""


def options(model):
    return "--model", model, "--batch-sizes", "2", "--compiler", "fx"


def test_converted_weights_go_into_memory_that_was_made_ready(llama):
    command = *CLI, "generate", *options(llama), "--dtype", "bfloat16", "--prompt", "hi", "--json"
    full, direct = fresh(*command), fresh(*command)
    assert (direct.json["start"]["direct"], direct.tokens) == (True, full.tokens)


@pytest.fixture(scope="module")
def bundle(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    fresh(*CLI, "warm", *options(llama), "--cache-dir", folder / "cache").ok()
    cli("export", folder / "bundle.zip", "--cache-dir", folder / "cache").ok()
    return folder / "bundle.zip"


@pytest.fixture
def run(bundle, llama, tmp_path):
    cli("import", bundle).ok()

    def run(prelude="", **how):
        program = write(tmp_path / "program.py", PROGRAM.format(prelude=prelude))
        return fresh(program, llama, **how).json

    return run


def test_a_bundle_starts_without_transformers_or_dynamo(run, llama):
    [expected] = stock_tokens(llama, ["hello"], 8)
    assert run() == [expected, []]
    done = fresh(*CLI, "generate", *options(llama), "--prompt", "hi", "--chat", "--json")
    assert done.json["start"] == {"direct": True, "reason": None}
    assert done.tokens == stock_tokens(llama, ["<hi>"], 16)
    explained = cli("explain", *options(llama)).ok()
    assert "Start: full, since this process had imported transformers" in explained.out


def test_a_patched_model_class_is_served_and_leaves_no_record(run, llama):
    patch = "from transformers.models.llama import modeling_llama as m; m.LlamaMLP.forward = "
    [expected] = stock_tokens(llama, ["hello"], 8)
    assert run(patch + "lambda self, x: x")[0] != expected
    assert run() == [expected, []]


def test_an_edited_source_of_transformers(run, llama, tmp_path):
    packages = tmp_path / "site-packages"
    home = Path(transformers.__file__).parent
    shutil.copytree(home, packages / "transformers", copy_function=os.symlink)
    env = {"PYTHONPATH": os.pathsep.join([str(packages), os.environ["PYTHONPATH"]])}
    source = packages / "transformers/models/llama/modeling_llama.py"
    text = source.read_text()
    source.unlink()
    source.write_text(text.replace("return down_proj", "return -down_proj"))
    explained = fresh(*CLI, "explain", *options(llama), "--json", env=env).json
    assert "source of modeling_llama.py changed" in explained["start"]["reason"]
    tokens, heavy = run(env=env)
    assert tokens != stock_tokens(llama, ["hello"], 8)[0]
    assert "transformers" in heavy


# Each case is tried in a fork, which spares it the imports.
IN_FORKS = """
    import json, os, sys, traceback
    import graph_backend

    def start(is_graph_mode=True):
        config = {"enable_graph_mode": is_graph_mode}
        return graph_backend.ModelRunner(
            sys.argv[1], additional_config=config, batch_sizes=[2], compiler="fx"
        )

    exec(sys.argv[2])
    for case in sys.argv[3:]:
        if not os.fork():
            try:
                exec(case)
                runner = start()
                tokens = runner.generate(["hello"], 8)[0].token_ids
                print(json.dumps([runner._engine.why_not_direct, tokens]), flush=True)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        os.wait()
"""
LLAMA = "from transformers.models.llama import modeling_llama as m\n"


@pytest.fixture
def in_forks(bundle, llama, tmp_path):
    cli("import", bundle).ok()

    def run(first, *cases):
        program = write(tmp_path / "program.py", IN_FORKS)
        done = fresh(program, llama, first, *cases, env={"OMP_NUM_THREADS": 1}).ok()
        results = list(map(json.loads, done.out.splitlines()))
        assert len(results) == len(cases), done.err
        return results

    return run


def test_a_second_runner_is_direct_until_the_program_patches_transformers(in_forks, llama):
    [expected] = stock_tokens(llama, ["hello"], 8)
    registry = "from transformers import activations as a; a.ACT2FN['silu'] = a.ACT2CLS['tanh']"
    chatted, after_eager, *patched = in_forks(
        "start().generate('hi', 1, chat=True)\n"
        "assert 'transformers' in sys.modules and start()._engine.why_not_direct is None\n"
        "start(False).generate('hi', 1, chat=True)",
        "start().generate('hi', 1, chat=True)",
        "",
        LLAMA + "m.LlamaMLP.forward = lambda self, x: x",
        LLAMA + "m.rotate_half.__code__ = (lambda x: x).__code__",
        # A chat prompt in between must not make the patch look like our own.
        f"first = start()\n{registry}\nfirst.generate('hi', 1, chat=True)",
    )
    assert chatted == after_eager == [None, expected]
    for reason, tokens in patched:
        assert "this process has changed transformers" in reason
        assert tokens != expected


def test_an_import_hook_that_patches_transformers(run, llama):
    hook = """
    import importlib.machinery

    class Patcher:
        def find_spec(self, name, path, target=None):
            if not name.endswith("modeling_llama"):
                return None
            spec = importlib.machinery.PathFinder.find_spec(name, path)
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                module.LlamaMLP.forward = lambda self, x: x

            spec.loader.exec_module = execute_and_patch
            return spec

    sys.meta_path.insert(0, Patcher())
    """
    assert run(hook)[0] != stock_tokens(llama, ["hello"], 8)[0]
