"""What a direct start serves, and each doubt that makes it a full one."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
from support import caches
from support.direct import assert_full_then_direct, direct_start, first_start, replies, start
from support.models import save_tiny, stock_tokens, token_prompts
from support.processes import cli

from graph_backend.cache.kinds import DirectRecord

AFTER_LOADING = """
from graph_backend.runner.start.checkpoint import Checkpoint

def load(*given, load=Checkpoint.load):
    loaded = load(*given)
    {}
    return loaded

Checkpoint.load = load
"""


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


def assert_like_stock(runner, model):
    prompts = [*token_prompts(5), "hello"]
    assert [each.token_ids for each in runner.generate(prompts, 6)] == stock_tokens(
        model, prompts, 6
    )


def test_a_moved_checkpoint_starts_directly_and_counts_its_hits(model, expected):
    runner = direct_start(model)
    assert (replies(runner), runner.has_imported_transformers) == (expected, False)
    assert runner.counts("hits", "traces", "eager_calls") == (2, 0, 0)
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


def test_other_weights_in_the_same_file_with_the_same_size_and_time(model, tmp_path):
    path = model / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        file.write((save_tiny(tmp_path / "other", seed=1) / path.name).read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    full = start(model)
    assert "model.safetensors changed" in full.why_full
    assert full.counts("hits", "compiles") == (2, 0)
    direct = direct_start(model)
    assert replies(direct) == replies(full)
    assert_like_stock(direct, model)


def test_a_checkpoint_that_changes_during_a_full_start_is_not_recorded(llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    edited = json.dumps(json.loads((model / "config.json").read_text()) | {"rms_norm_eps": 0.5})
    start(model, AFTER_LOADING.format(f"(model / 'config.json').write_text({edited!r})"))
    assert_like_stock(assert_full_then_direct(model, "no full start has recorded"), model)


def test_a_conversion_that_is_not_recorded(llama):
    permute = AFTER_LOADING.format(
        "weight = loaded.model.layers[1].mlp.up_proj.weight; "
        "weight.data = weight[[0, *range(len(weight) - 1, 0, -1)]]"
    )
    first, second = start(llama, permute), start(llama, permute)
    assert "converts model.layers.1.mlp.up_proj.weight in a way that" in second.why_full
    assert replies(second) == replies(first)


def test_weights_in_another_format(model, expected):
    weights = safetensors.torch.load_file(model / "model.safetensors")
    torch.save(weights, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    start(model)
    runner = start(model)
    assert "not in model.safetensors" in runner.why_full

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
    assert cause in start(model, **options).why_full
    direct_start(model, **options)
    assert replies(direct_start(model)) == expected


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("functional.silu", "lambda x, inplace=False: x.tanh()", "torch.nn.functional.silu"),
        ("functional.silu", "torch.nn.functional.relu", "torch.functions changed"),
        ("Linear.forward", "lambda self, x: -x @ self.weight.T", "Linear.forward"),
    ],
)
def test_a_patch_of_torch(model, monkeypatch, name, value, cause):
    runner = first_start(model, f"torch.nn.{name} = {value}")
    assert cause in runner.why_full
    monkeypatch.setattr(f"torch.nn.{name}", eval(value))
    assert_like_stock(runner, model)


def test_other_packages_and_variables(model, tmp_path, monkeypatch):
    (packages := tmp_path / "packages").mkdir()
    (packages / "my_script.py").touch()
    prelude = f"sys.path.insert(0, {str(packages)!r})"
    direct_start(model, prelude)
    (packages / "a_library-2.8.dist-info").mkdir()
    (packages / "causal_conv1d.py").touch()  # transformers looks for it, and it has no metadata
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    for begin in (first_start, start):
        reason = begin(model, prelude).why_full
        assert "the package a_library is new" in reason
        assert "the package causal_conv1d is new" in reason
        assert "variable USE_HUB_KERNELS absent -> '0'" in reason


HOOKS = """
import builtins, functools
from importlib.machinery import FileFinder, SourceFileLoader

class Finder:
    def find_spec(self, *given):
        return None

class Loader(SourceFileLoader):
    pass

def wrapped(function):
    return functools.wraps(function)(lambda *given, **named: function(*given, **named))
"""


@pytest.mark.parametrize(
    "change",
    [
        "sys.meta_path.append(Finder())",
        "sys.path_hooks.append(FileFinder.path_hook((Loader, ['.x'])))",
        "builtins.__import__ = wrapped(builtins.__import__)",
        "SourceFileLoader.exec_module = wrapped(SourceFileLoader.exec_module)",
    ],
)
def test_an_import_hook(model, change):
    assert "this process has an import hook" in start(model, HOOKS + change).why_full


@pytest.mark.parametrize("sound_graphs", [0, 1])
def test_a_wrong_probe_blames_no_entry(model, expected, caplog, sound_graphs):
    """The graph that is loaded wrongly is the first, or the last."""
    runner = start(
        model,
        f"""
        from graph_backend.graphs.graph import Graph
        faults = [True] + [False] * {sound_graphs}

        def load(graph, *given, load=Graph.__init__):
            load(graph, *given)
            if faults and faults.pop():
                graph.run = lambda *given: [each + 1 for each in Graph.run(graph, *given)]

        Graph.__init__ = load
        """,
    )
    assert "a graph failed its check (its result is off by" in runner.why_full
    assert "failed the check of a direct start" in caplog.text
    assert (replies(runner), runner.counts("hits", "damaged")) == (expected, (2, 0))


@pytest.mark.parametrize("part", ["record", "start.json", "tensors.safetensors", "tokenizer.json"])
def test_damage_is_found_and_repaired(model, cache, caplog, part):
    [record] = (each.record for each in caches.stored(cache, DirectRecord))
    path = cache / (record if part == "record" else record.files[part]).name
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert cli("verify").code == 1
    assert_full_then_direct(model, "record")
    assert "record of a direct start" in caplog.text and "is damaged" in caplog.text
    assert cli("verify", "--json").json["ok"]


def test_a_missing_entry_is_built_again(model, expected, cache):
    min(cache.glob("entries/*/*")).unlink()
    full = start(model)
    assert ("is missing" in full.why_full, full.counts("compiles")) == (True, (1,))
    assert replies(direct_start(model)) == replies(full) == expected


@pytest.mark.parametrize("kind", ["CodeLlamaTokenizer", None])
def test_an_unusual_tokenizer_or_none(model, kind):
    if kind:
        edit_json(model / "tokenizer_config.json", tokenizer_class=kind)
    else:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (model / name).unlink()
    full, direct = start(model), start(model)
    assert direct.why_full is None
    name = "type(runner._engine.text.tokenizer).__name__"
    assert direct.program.value(name) == full.program.value(name) == (kind or "NoneType")
    assert direct.generate([[5, 6]], 4) == full.generate([[5, 6]], 4)


def test_a_layer_is_only_read(model, expected, cache, tmp_path, monkeypatch):
    layer = cache.rename(tmp_path / "layer")
    before = caches.files(layer)
    monkeypatch.setenv("GRAPH_CACHE_READONLY_DIRS", str(layer))
    assert replies(direct_start(model, no_compile=True)) == expected
    assert (caches.files(layer), cache.exists()) == (before, False)


def test_a_signed_remote_gives_the_record_and_its_entries(model, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAPH_CACHE_SIGNING_KEY", "a key")
    cli("push", tmp_path / "remote").ok()
    assert cli("push", tmp_path / "remote", "--json").json["bytes"] == 0
    monkeypatch.setenv("GRAPH_CACHE_REMOTE", str(tmp_path / "remote"))
    for _ in range(2):
        runner = direct_start(model, cache_dir=tmp_path / "new", no_compile=True)
        assert replies(runner) == expected
        monkeypatch.delenv("GRAPH_CACHE_REMOTE", raising=False)


def test_a_record_is_no_entry_and_goes_with_its_entries(model, cache):
    assert len(cli("list", "--json").json) == 2
    assert cli("prune", "--json").json["freed_bytes"] == 0
    os.utime(min(cache.glob("entries/*/*")), (0, 0))
    assert len(cli("prune", "--older-than", "1d", "--json").json["removed"]) == 1
    assert not caches.files(cache, "direct")
    assert cli("prune", "--json").json["freed_bytes"] == 0


def test_an_unused_record_is_pruned_alone(model, cache):
    objects = len(caches.files(cache, "objects"))
    os.utime(min(cache.glob("direct/*/*")), (0, 0))
    assert cli("prune", "--older-than", "1d", "--json").json["removed"] == []
    assert (caches.files(cache, "direct"), len(caches.files(cache, "objects"))) == ({}, objects - 3)
