"""What a direct start serves, and each doubt that makes it a full one."""

import builtins
import functools
import importlib
import json
import os
import shutil
import sys
from importlib import machinery

import pytest
import safetensors.torch
import torch
import transformers
from support import caches
from support.direct import assert_direct_and_equal, replies, start, why_full
from support.models import FAMILIES, save_family, save_tiny, stock_tokens, token_prompts
from support.processes import cli

from graph_backend.cache.layout import Layout
from graph_backend.compilers.fx import FxCompiler
from graph_backend.runner.start.checkpoint import Checkpoint
from graph_backend.runner.start.direct.tokenizer import PlainTokenizer


@pytest.fixture(scope="module")
def recorded_once(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("recorded")
    return root, replies(start(llama, cache_dir=root))


@pytest.fixture
def expected(recorded_once, cache):
    """The test's cache starts with a record, and these are the full start's replies."""
    shutil.copytree(recorded_once[0], cache)
    return recorded_once[1]


@pytest.fixture
def model(llama, tmp_path, expected):
    return shutil.copytree(llama, tmp_path / "model")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_full_then_direct(model, cause):
    full = start(model)
    assert cause in why_full(full)
    direct = start(model)
    assert why_full(direct) is None
    assert replies(direct) == replies(full)
    return direct


def assert_like_stock(runner, model):
    prompts = [*token_prompts(5), "hello"]
    assert [each.token_ids for each in runner.generate(prompts, 6)] == stock_tokens(
        model, prompts, 6
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_from_bfloat16_shards(family, tmp_path):
    folder = save_family(tmp_path / family, family)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    (folder / "model.safetensors").unlink()
    loaded.save_pretrained(folder, max_shard_size="50KB")
    assert_like_stock(assert_direct_and_equal(folder), folder)


def test_a_moved_checkpoint_starts_directly_and_counts_its_hits(model, expected, counts):
    runner = start(model)
    assert (why_full(runner), replies(runner)) == (None, expected)
    assert (counts("hits"), counts("traces"), counts("eager_calls")) == (2, 0, 0)
    assert isinstance(runner._engine.text.tokenizer, PlainTokenizer)
    assert runner.generate("hi", 4, chat=True) == runner.generate("<hi>", 4)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("config.json", {"rms_norm_eps": 0.5}),
        ("generation_config.json", {"eos_token_id": list(range(64))}),
        (
            "tokenizer.json",
            {"normalizer": {"type": "Replace", "pattern": {"String": "l"}, "content": "x"}},
        ),
    ],
)
def test_an_edited_file(model, name, changes):
    edit_json(model / name, **changes)
    assert_like_stock(assert_full_then_direct(model, f"{name} changed"), model)


def test_an_added_file(model):
    (model / "added_tokens.json").write_text('{"ll": 120}')
    assert_like_stock(assert_full_then_direct(model, "added_tokens.json is new"), model)


def test_other_weights_in_the_same_file_with_the_same_size_and_time(model, tmp_path, counts):
    path = model / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        file.write((save_tiny(tmp_path / "other", seed=1) / path.name).read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_like_stock(assert_full_then_direct(model, "model.safetensors changed"), model)
    assert counts("compiles") == 0


def test_a_checkpoint_that_changes_during_a_full_start_is_not_recorded(
    llama, tmp_path, monkeypatch
):
    model, load = shutil.copytree(llama, tmp_path / "model"), Checkpoint.load

    def load_and_edit(*given):
        loaded = load(*given)
        edit_json(model / "config.json", rms_norm_eps=0.5)
        return loaded

    with monkeypatch.context() as patched:
        patched.setattr(Checkpoint, "load", load_and_edit)
        start(model)
    assert_like_stock(assert_full_then_direct(model, "no full start has recorded"), model)


def test_a_conversion_that_is_not_recorded(llama, monkeypatch):
    load = Checkpoint.load

    def load_and_permute(*given):
        loaded = load(*given)
        weight = loaded.model.layers[1].mlp.up_proj.weight
        weight.data = weight[[0, *range(len(weight) - 1, 0, -1)]]
        return loaded

    monkeypatch.setattr(Checkpoint, "load", load_and_permute)
    first, second = start(llama), start(llama)
    assert "converts model.layers.1.mlp.up_proj.weight in a way that" in why_full(second)
    assert replies(second) == replies(first)


def test_weights_in_another_format(model, expected):
    weights = safetensors.torch.load_file(model / "model.safetensors")
    torch.save(weights, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    start(model)
    runner = start(model)
    assert "not in model.safetensors" in why_full(runner)

    def logprobs(given):
        return [each.logprob for reply in given for top in reply.logprobs for each in top.values()]

    # MKL's rounding depends on how a weight is aligned, which differs between the formats.
    assert logprobs(replies(runner)) == pytest.approx(logprobs(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_model_len": 64}, "max_model_len auto -> 64"),
        ({"dtype": "bfloat16"}, "dtype auto -> bfloat16"),
        ({"kv_cache_memory_bytes": "100KB"}, "a KV cache of 12 blocks"),
    ],
)
def test_other_settings(model, expected, options, cause):
    assert cause in why_full(start(model, **options))
    assert why_full(start(model, **options)) is None
    assert replies(start(model)) == expected


@pytest.mark.parametrize(
    ("owner", "name", "value", "cause"),
    [
        (
            torch.nn.functional,
            "silu",
            lambda x, inplace=False: x.tanh(),
            "torch.nn.functional.silu",
        ),
        (torch.nn.functional, "silu", torch.nn.functional.relu, "torch.functions changed"),
        (torch.nn.Linear, "forward", lambda self, x: -x @ self.weight.T, "Linear.forward"),
    ],
)
def test_a_patch_of_torch(model, monkeypatch, owner, name, value, cause):
    monkeypatch.setattr(owner, name, value)
    runner = start(model)
    assert cause in why_full(runner)
    assert_like_stock(runner, model)


def test_another_package_or_variable(model, tmp_path, monkeypatch):
    (tmp_path / "packages/flash_attn-2.8.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "packages")
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    reason = why_full(start(model))
    assert "the package flash_attn is new" in reason
    assert "variable USE_HUB_KERNELS absent -> '0'" in reason


def test_a_package_without_metadata(model, tmp_path, monkeypatch):
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages/my_script.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "packages")
    assert why_full(start(model)) is None
    (tmp_path / "packages/causal_conv1d.py").touch()
    importlib.invalidate_caches()
    assert "the package causal_conv1d is new" in why_full(start(model))


class Finder:
    def find_spec(self, *given):
        return None


class Loader(machinery.SourceFileLoader):
    pass


def wrapped(function):
    return functools.wraps(function)(lambda *given, **named: function(*given, **named))


@pytest.mark.parametrize(
    ("owner", "name", "change"),
    [
        (sys, "meta_path", lambda finders: [*finders, Finder()]),
        (
            sys,
            "path_hooks",
            lambda hooks: [*hooks, machinery.FileFinder.path_hook((Loader, [".x"]))],
        ),
        (builtins, "__import__", wrapped),
        (machinery.SourceFileLoader, "exec_module", wrapped),
    ],
)
def test_an_import_hook(model, monkeypatch, owner, name, change):
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    assert "this process has an import hook" in why_full(start(model))


def test_a_wrong_probe_blames_no_entry(model, expected, monkeypatch, caplog, counts):
    load, faults = FxCompiler.load, [True]

    def load_one_wrongly(self, files):
        forward = load(self, files)
        if faults and faults.pop():
            return lambda *given: [each + 1 for each in forward(*given)]
        return forward

    monkeypatch.setattr(FxCompiler, "load", load_one_wrongly)
    runner = start(model)
    assert "its result is off by" in why_full(runner)
    assert "failed the check of a direct start" in caplog.text
    assert (replies(runner), counts("hits"), counts("damaged")) == (expected, 2, 0)


@pytest.mark.parametrize("part", ["record", "start.json", "tensors.safetensors", "tokenizer.json"])
def test_damage_is_found_and_repaired(model, cache, caplog, part):
    layout = Layout(cache)
    [path] = layout.files("direct")
    path = path if part == "record" else layout.blob(layout.read_record(path).files[part].digest)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert cli("verify").code == 1
    assert_full_then_direct(model, "record")
    assert "ignoring the record of a direct start" in caplog.text
    assert cli("verify", "--json").json["ok"]


def test_a_missing_entry_is_built_again(model, cache, counts):
    Layout(cache).files("entries")[0].unlink()
    assert_full_then_direct(model, "is missing")
    assert counts("compiles") == 1


@pytest.mark.parametrize("kind", ["CodeLlamaTokenizer", None])
def test_an_unusual_tokenizer_or_none(model, kind):
    if kind:
        edit_json(model / "tokenizer_config.json", tokenizer_class=kind)
    else:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (model / name).unlink()
    full, direct = start(model), start(model)
    assert why_full(direct) is None
    assert type(direct._engine.text.tokenizer) is type(full._engine.text.tokenizer)
    assert direct.generate([[5, 6]], 4) == full.generate([[5, 6]], 4)


def test_a_layer_is_only_read(model, expected, cache, tmp_path, monkeypatch):
    layer = cache.rename(tmp_path / "layer")
    before = caches.files(layer)
    monkeypatch.setenv("GRAPH_CACHE_READONLY_DIRS", str(layer))
    runner = start(model, no_compile=True)
    assert (why_full(runner), replies(runner)) == (None, expected)
    assert (caches.files(layer), cache.exists()) == (before, False)


def test_a_signed_remote_gives_the_record_and_its_entries(model, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPH_CACHE_SIGNING_KEY", "a key")
    cli("push", tmp_path / "remote").ok()
    assert cli("push", tmp_path / "remote", "--json").json["bytes"] == 0
    monkeypatch.setenv("GRAPH_CACHE_REMOTE", str(tmp_path / "remote"))
    for _ in range(2):
        runner = start(model, cache_dir=tmp_path / "new", no_compile=True)
        assert (why_full(runner), replies(runner)) == (None, expected)
        monkeypatch.delenv("GRAPH_CACHE_REMOTE", raising=False)


def test_a_record_is_no_entry_and_goes_with_its_entries(model, cache):
    layout = Layout(cache)
    assert len(cli("list", "--json").json) == 2
    assert cli("prune", "--json").json["freed_bytes"] == 0
    os.utime(layout.files("entries")[0], (0, 0))
    assert len(cli("prune", "--older-than", "1d", "--json").json["removed"]) == 1
    assert not layout.files("direct")
    assert cli("prune", "--json").json["freed_bytes"] == 0


def test_an_unused_record_is_pruned_alone(model, cache):
    layout = Layout(cache)
    objects = len(layout.files("objects"))
    os.utime(layout.files("direct")[0], (0, 0))
    assert cli("prune", "--older-than", "1d", "--json").json["removed"] == []
    assert (layout.files("direct"), len(layout.files("objects"))) == ([], objects - 3)
