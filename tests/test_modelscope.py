"""VLLM_USE_MODELSCOPE, with ModelScope's own library and a server on loopback."""

import pytest
from support import hub
from support.models import save_tiny, stock_tokens
from support.processes import CLI, cli, fresh

NAME = "someone/tiny"
OPTIONS = "--model", NAME, "--batch-sizes", "2", "--compiler", "fx", "--json"
GENERATE = "generate", *OPTIONS, "--prompt", "hello"


@pytest.fixture
def served(llama, tmp_path):
    folders, refused = {NAME: llama}, []
    with hub.modelscope(folders, tmp_path / "home", refused) as env:
        yield folders, refused, env


def test_warm_explain_and_generate(served, llama):
    folders, _, env = served
    assert fresh(*CLI, "warm", *OPTIONS, env=env).statuses == ["compiled"]
    assert len(cli("list", "--model", NAME, "--json").json) == 2
    assert cli("explain", *OPTIONS, env=env).statuses == ["hit"]
    direct = fresh(*CLI, *GENERATE, env=env)
    assert direct.json["start"]["direct"]
    assert direct.tokens == stock_tokens(llama, ["hello"], 16)

    folders.clear()
    cached = cli(*GENERATE, env=env)
    assert (cached.tokens, "using the cached someone/tiny" in cached.err) == (direct.tokens, True)


def test_an_update_is_taken_whole_or_not_at_all(served, tmp_path):
    folders, refused, env = served
    cli(*GENERATE, env=env).ok()
    folders[NAME] = newer = save_tiny(tmp_path / "newer", seed=4, rms_norm_eps=0.1)
    refused.append("model.safetensors")
    assert "cannot get someone/tiny from ModelScope" in cli(*GENERATE, env=env).err
    refused.clear()
    assert cli(*GENERATE, env=env).tokens == stock_tokens(newer, ["hello"], 16)


def test_refusals(served):
    folders, _, env = served
    folders.clear()
    unknown = cli("warm", *OPTIONS, env=env)
    assert (unknown.code, "check its name" in unknown.err.splitlines()[-1]) == (1, True)
    absent = cli("warm", *OPTIONS, env=env, prelude="import sys; sys.modules['modelscope'] = None")
    assert "install ascend-graph[modelscope]" in absent.refusal()
