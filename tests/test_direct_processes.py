"""Direct starts as users make them: each is a whole new interpreter."""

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
