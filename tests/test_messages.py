"""What the command line says to someone who is new to it."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from support.encoder import one_layer_bert
from support.processes import cli

from graph_backend.cli.app import app


def test_a_miss_has_its_reason_once_and_explain_gives_its_effects_only_on_request(tiny):
    cold = cli("warm", *tiny, "--max-model-len", 128).ok().err
    assert cold.count("miss for") == cold.count("at batch sizes 1, 2 and prefill: ") == 1
    changed = [*tiny[:-1], "--max-model-len", 64]
    heading, setting, hidden, _ = cli("explain", *changed).ok().out.splitlines()
    assert heading.startswith("Batch sizes 1, 2 and prefill: differs from entry")
    assert (setting, "--verbose" in hidden) == ("  max_model_len 128 -> 64", True)
    verbose = cli("explain", *changed, "--verbose").ok().out.splitlines()
    assert (verbose[1], "  model.table_width 8 -> 4" in verbose) == (setting, True)
    assert max(map(len, verbose)) <= 100
    [logged] = [line for line in cli("warm", *changed).ok().err.splitlines() if "miss" in line]
    assert logged.endswith("): max_model_len 128 -> 64")


@torch.no_grad()
def test_entries_of_torch_compile_have_the_models_name_and_their_shapes():
    torch.compiler.reset()
    model = one_layer_bert()
    fast = torch.compile(model, backend="ascend_graph", dynamic=False, options={"compiler": "fx"})
    for length in (3, 5):
        fast(torch.ones(2, length, dtype=torch.long))
    _, *rows = cli("list").ok().out.splitlines()
    assert [(row.split()[1], row.partition("int64")[2]) for row in rows] == [
        ("BertModel", "[2, 3]"),
        ("BertModel", "[2, 5]"),
    ]
    shown = cli("show", "--verbose", rows[0].split()[0]).ok().out.partition("# program")[0]
    assert not re.search(r"builtins\.method|training|Value\n\n", shown)
    refused = cli("explain", "--model", "BertModel", env={"HF_HUB_OFFLINE": 1}).refusal()
    assert "BertModel is not a checkpoint" in refused


def test_a_folder_that_is_not_there():
    assert "there is no folder ./nope" in cli("warm", "--model", "./nope").refusal()


@pytest.mark.parametrize(
    "command", ["", *(each.name or each.callback.__name__ for each in app.registered_commands)]
)
def test_help_has_no_word_that_only_we_know(command):
    shown = cli(*command.split(), "--help").ok().out
    assert "Usage:" in shown
    assert not re.search(r"<(bool|list|str|path)|KV plan|leftover|\bmend", shown)


def test_after_an_upgrade_explain_leaves_out_how_the_model_is_described(tiny, cache):
    shutil.copytree(Path(__file__).with_name("stored") / "v1/cache", cache)
    for folder in (cache, *cache.iterdir()):
        folder.chmod(0o755)
    shown = cli("explain", *tiny[:-1]).ok().out
    assert "  ascend_graph 0.1.0 " in shown
    assert not re.search(r"(?m)^  (model|<|transformers\.)", shown)
