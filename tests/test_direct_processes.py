"""Direct starts from a bundle, and in programs that change transformers."""

import os
import shutil
from pathlib import Path

import pytest
import transformers
from support.direct import Runner, command, direct_start, first_start, start
from support.models import save_tiny, stock_tokens
from support.processes import CLI, cli, fresh, write

PROGRAM = """
    import json, sys
    import graph_backend

    runner = graph_backend.ModelRunner(
        sys.argv[1], additional_config={"enable_graph_mode": True}, batch_sizes=[2], compiler="fx"
    )
    tokens = runner.generate(["hello"], 8)[0].token_ids
    heavy = [name for name in ("transformers", "torch._dynamo", "sympy") if name in sys.modules]
    print(json.dumps([tokens, heavy]))
"""
LLAMA = "from transformers.models.llama import modeling_llama as m\n"


def options(model):
    return "--model", model, "--batch-sizes", "2", "--compiler", "fx"


def hello(runner):
    return runner.generate(["hello"], 8)[0].token_ids


@pytest.fixture(scope="module")
def expected(llama):
    return stock_tokens(llama, ["hello"], 8)[0]


@pytest.fixture(scope="module")
def recorded_once(llama, tmp_path_factory):
    start(llama, cache_dir=(root := tmp_path_factory.mktemp("recorded")))
    return root


@pytest.fixture
def model(llama, recorded_once, cache):
    shutil.copytree(recorded_once, cache)
    return llama


def test_a_bundle_starts_without_transformers_or_dynamo(llama, expected, tmp_path):
    """As users do it, with a new interpreter for each step."""
    fresh(*CLI, "warm", *options(llama), "--cache-dir", tmp_path / "built").ok()
    cli("export", tmp_path / "bundle.zip", "--cache-dir", tmp_path / "built").ok()
    cli("import", tmp_path / "bundle.zip").ok()
    assert fresh(write(tmp_path / "program.py", PROGRAM), llama).json == [expected, []]
    done = fresh(*CLI, "generate", *options(llama), "--prompt", "hi", "--chat", "--json")
    assert done.json["start"] == {"direct": True, "reason": None}
    assert done.tokens == stock_tokens(llama, ["<hi>"], 16)
    explained = cli("explain", *options(llama)).ok()
    assert "Start: full, since this process had imported transformers" in explained.out


def test_converted_weights_go_into_memory_that_was_made_ready(llama):
    full = start(llama, dtype="bfloat16")
    note_threads = """
        import threading
        from graph_backend.runner.start.direct import read_ahead
        threads, mapped = [], read_ahead._mapped
        read_ahead._mapped = lambda size: threads.append(threading.get_ident()) or mapped(size)
    """
    direct = direct_start(llama, note_threads, dtype="bfloat16")
    assert hello(direct) == hello(full)
    assert direct.program.value("[each == threading.get_ident() for each in threads]") == [False]


# A slow import of torch. Before it goes on, the weights have been read and `{}` has run.
WHILE_TORCH_IS_IMPORTED = """
    import pathlib, sys, threading
    from graph_backend import _requirements
    from graph_backend.runner.start.safetensors_file import StoredTensor

    def slow_import(import_torch=_requirements.import_torch):
        _requirements.import_torch = import_torch
        assert "torch" not in sys.modules
        [each.join() for each in threading.enumerate() if each.daemon]
        {}
        return import_torch()

    _requirements.import_torch = slow_import
    weights, other = (pathlib.Path(each, "model.safetensors") for each in sys.argv[1:])
"""


@pytest.mark.parametrize("is_overwritten", [False, True])
def test_the_weights_are_read_while_torch_is_imported(is_overwritten, llama, expected, tmp_path):
    own, other = shutil.copytree(llama, tmp_path / "own"), save_tiny(tmp_path / "other", seed=1)
    fresh(write(tmp_path / "program.py", PROGRAM), own).ok()
    then = "StoredTensor.read_into = None"
    if is_overwritten:
        then, expected = "weights.write_bytes(other.read_bytes())", None
    slow = write(tmp_path / "slow.py", WHILE_TORCH_IS_IMPORTED.format(then) + PROGRAM)
    tokens, heavy = fresh(slow, own, other).json
    assert tokens == (expected or stock_tokens(other, ["hello"], 8)[0])
    assert ("transformers" in heavy) == is_overwritten


def test_a_patched_model_class_is_served_and_leaves_no_record(model, expected):
    patched = first_start(model, LLAMA + "m.LlamaMLP.forward = lambda self, x: x")
    assert "had imported transformers" in patched.why_full
    assert hello(patched) != expected
    assert hello(direct_start(model)) == expected


def test_an_edited_source_of_transformers(model, expected, tmp_path):
    packages = tmp_path / "site-packages"
    home = Path(transformers.__file__).parent
    shutil.copytree(home, packages / "transformers", copy_function=os.symlink)
    source = packages / "transformers/models/llama/modeling_llama.py"
    text = source.read_text()
    source.unlink()
    source.write_text(text.replace("return down_proj", "return -down_proj"))
    prelude = f"sys.path.insert(0, {str(packages)!r})"
    reason = command("explain", *options(model), "--json", prelude=prelude).json["start"]["reason"]
    assert "source of modeling_llama.py changed" in reason
    runner = first_start(model, prelude)
    assert (runner.why_full, hello(runner) != expected) == (reason, True)


def test_a_second_runner_is_direct_until_the_program_patches_transformers(model, expected):
    program = direct_start(model).program.run("runner.generate('hi', 1, chat=True)")
    assert program.value("'transformers' in sys.modules")
    assert Runner(program, model).why_full is None
    program.run("graph_backend.ModelRunner(model, device='cpu').generate('hi', 1, chat=True)")
    chat = "graph_backend.ModelRunner(model, **options).generate('hi', 1, chat=True)"
    for prelude in ("", chat):
        runner = Runner(program, model, prelude)
        assert (runner.why_full, hello(runner)) == (None, expected)
    for patch in (
        LLAMA + "m.LlamaMLP.forward = lambda self, x: x",
        LLAMA + "m.rotate_half.__code__ = (lambda x: x).__code__",
        # A chat prompt in between must not make the patch look like our own.
        "first = graph_backend.ModelRunner(model, **options)\n"
        "from transformers import activations as a; a.ACT2FN['silu'] = a.ACT2CLS['tanh']\n"
        "first.generate('hi', 1, chat=True)",
    ):
        runner = start(model, patch)
        assert "this process has changed transformers" in runner.why_full
        assert hello(runner) != expected


def test_an_import_hook_that_patches_transformers(model, expected):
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
    assert hello(first_start(model, hook)) != expected
