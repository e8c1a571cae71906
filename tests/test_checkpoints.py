"""A running model depends on no file, and a start serves one whole checkpoint or none."""

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
import transformers
from support import hub
from support.direct import command, direct_start, mapped_below, replies, start
from support.models import save_tiny, stock_tokens

from graph_backend import GraphError, ModelRunner

WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("other"), seed=1)


@pytest.fixture(scope="module")
def recorded(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("recorded")
    start(llama, cache_dir=root)
    return root


@pytest.fixture
def model(llama, recorded, cache, tmp_path):
    shutil.copytree(recorded, cache)
    return shutil.copytree(llama, tmp_path / "model")


def eager(model, **options):
    return ModelRunner(model, device="cpu", **options)


def full(model):
    """This process has imported transformers, so its starts are full."""
    options = {"compiler": "fx", "batch_sizes": [2], "device": "cpu"}
    return ModelRunner(model, additional_config={"enable_graph_mode": True}, **options)


def tokens(runner):
    return [runner.generate("hello", 8)[0].token_ids]


def saved_as(form, source, folder, dtype):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(WEIGHTS))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    if form == "bin":
        torch.save(loaded.state_dict(), folder / "pytorch_model.bin")
    else:
        loaded.save_pretrained(folder, max_shard_size="50KB")
    return folder


def overwrite(folder, other):
    """As `cp` does it, so in place."""
    for path in folder.iterdir():
        path.write_bytes((other / path.name).read_bytes())


def assert_outlives_its_files(runner, model, other, cache):
    assert not mapped_below(runner, model, cache)
    expected = replies(runner)
    overwrite(model, other)
    assert replies(runner) == expected
    for path in (*model.iterdir(), *cache.glob("objects/*/*")):
        os.truncate(path, 0)
    assert replies(runner) == expected
    shutil.rmtree(model)
    assert replies(runner) == expected
    assert runner.generate("hi", 4, chat=True) == runner.generate("<hi>", 4)


@pytest.mark.parametrize("begin", [eager, full, direct_start])
def test_a_runner_outlives_its_files(begin, model, other, cache):
    assert_outlives_its_files(begin(model), model, other, cache)


@pytest.mark.parametrize("form", ["shards", "bin"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_other_formats_and_dtypes(form, dtype, llama, other, tmp_path, cache):
    model = saved_as(form, llama, tmp_path / "model", torch.bfloat16)
    runner = eager(model, dtype=dtype)
    if dtype == "float32":
        assert tokens(runner) == stock_tokens(shutil.copytree(model, tmp_path / "c"), ["hello"], 8)
    other = saved_as(form, other, tmp_path / "other", torch.bfloat16)
    assert_outlives_its_files(runner, model, other, cache)


def midway(change, other=None):
    """A prelude that makes a change once, when some of the tensors have been read."""
    return f"""
        import itertools, pathlib
        from graph_backend.runner.start.safetensors_file import StoredTensor

        os.environ["MAX_JOBS"] = "1"
        other, weights, calls = pathlib.Path("{other}"), model / "{WEIGHTS}", itertools.count()
        times = weights.stat().st_atime_ns, weights.stat().st_mtime_ns

        def read_and_change(*given, read_into=StoredTensor.read_into):
            read_into(*given)
            if next(calls) == 5:
                {change}

        StoredTensor.read_into = read_and_change
    """


OVERWRITES = [
    "[path.write_bytes((other / path.name).read_bytes()) for path in model.iterdir()]",
    "weights.write_bytes((other / weights.name).read_bytes()); os.utime(weights, ns=times)",
]


@pytest.mark.parametrize(
    "change",
    [
        *OVERWRITES,
        "os.truncate(weights, 5000)",
        "weights.unlink()",
        "(model / 'config.json').write_text('{}')",
    ],
)
def test_a_change_in_the_middle_of_loading_is_refused(model, other, change):
    with pytest.raises(GraphError, match="changed during the start; start again"):
        start(model, midway(change, other), additional_config={})


@pytest.mark.parametrize("change", OVERWRITES)
def test_a_direct_start_then_serves_the_new_weights_whole(model, other, change):
    runner = start(model, midway(change, other))
    assert "changed" in runner.why_full
    assert tokens(runner) == stock_tokens(other, ["hello"], 8)


def test_new_permissions_in_the_middle_of_loading_change_nothing(model):
    change = midway("[path.chmod(0o640) for path in model.iterdir()]")
    assert tokens(start(model, change, additional_config={})) == stock_tokens(model, ["hello"], 8)
    assert (model / WEIGHTS).stat().st_mode & 0o777 == 0o640


def test_a_direct_start_reads_each_tensor_once_and_finds_its_own_record(model, other):
    start(other)
    note_reads = """
        from graph_backend.runner.start.safetensors_file import StoredTensor
        offsets, read_into = [], StoredTensor.read_into
        StoredTensor.read_into = lambda it, to: (offsets.append(it.offset), read_into(it, to))
    """
    for folder in (model, other):
        runner = direct_start(folder, note_reads)
        assert tokens(runner) == stock_tokens(folder, ["hello"], 8)
        offsets = runner.program.value("offsets")
        assert len(offsets) == len(set(offsets)) == 21


def test_a_fine_tune_in_which_two_tensors_are_equal(model, tmp_path):
    twin = shutil.copytree(model, tmp_path / "twin")
    tensors = safetensors.torch.load_file(model / WEIGHTS)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    safetensors.torch.save_file(tensors, twin / WEIGHTS, {"format": "pt"})
    start(twin)
    for folder in (model, twin):
        assert tokens(direct_start(folder)) == stock_tokens(folder, ["hello"], 8)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda content: content[:-1], "bytes, and its header says"),
        (lambda content: b"", "is cut short"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "is no safetensors file"),
        (lambda content: content.replace(b"[128,64]", b"[128,63]", 1), "is damaged"),
    ],
)
def test_a_damaged_file_is_named(model, edit, cause):
    (model / WEIGHTS).write_bytes(edit((model / WEIGHTS).read_bytes()))
    with pytest.raises(GraphError, match=f"cannot load the weights .*{WEIGHTS} .*{cause}"):
        start(model)


def add_adapter(folder):
    """A LoRA adapter, as peft saves one. Returns what it adds to the first layer's `up_proj`."""
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 4, "target_modules": ["0.mlp.up_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    generator, layer = torch.Generator().manual_seed(0), "base_model.model.model.layers.0.mlp"
    down, up = (torch.randn(shape, generator=generator) for shape in ((4, 64), (96, 4)))
    tensors = {f"{layer}.up_proj.lora_A.weight": down, f"{layer}.up_proj.lora_B.weight": up}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    return up @ down


@pytest.mark.parametrize("begin", [eager, start])
def test_an_adapter_is_never_ignored(model, begin, tmp_path, cache):
    """The base model has a record already."""
    merged, tensors = tmp_path / "merged", safetensors.torch.load_file(model / WEIGHTS)
    shutil.copytree(model, merged)
    tensors["model.layers.0.mlp.up_proj.weight"] += add_adapter(model)
    safetensors.torch.save_file(tensors, merged / WEIGHTS, {"format": "pt"})
    del tensors
    if transformers.utils.is_peft_available():
        runner = begin(model)
        assert tokens(runner) == stock_tokens(merged, ["hello"], 8)
        assert not mapped_below(runner, model)
    else:
        with pytest.raises(GraphError, match="has an adapter, which needs peft; install that"):
            begin(model)


def test_a_folder_with_only_an_adapter(tmp_path):
    add_adapter(tmp_path)
    with pytest.raises(GraphError, match="holds only an adapter; merge it into its base model"):
        eager(tmp_path)


@pytest.mark.parametrize("place", ["chat_template.jinja", "tokenizer_config.json"])
def test_a_chat_template_is_not_stored(model, cache, place):
    template = "hush-hush\r\n{% for m in messages %}<{{ m.content }}>{% endfor %}"
    (model / "chat_template.jinja").unlink()
    if place.endswith(".json"):
        settings = json.loads((model / place).read_text())
        template = json.dumps(settings | {"chat_template": template})
    (model / place).write_bytes(template.encode())
    first, second = start(model), direct_start(model)
    assert second.generate("hi", 4, chat=True) == first.generate("hush-hush\n<hi>", 4)
    assert not any(b"hush" in path.read_bytes() for path in cache.rglob("*") if path.is_file())


def test_a_hub_is_asked_once_what_main_is(llama, other, tmp_path, monkeypatch):
    commits, mains = {"a" * 40: llama, "b" * 40: other}, []
    given = "generate", "--model", "someone/tiny", "--batch-sizes", "2", "--compiler", "fx"
    given += "--prompt", "hello", "--json"
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    for name in ("HF_HUB_CACHE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with hub.serving(commits, mains) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        for is_direct in (False, True):
            mains[:] = ["a" * 40, "b" * 40]
            done = command(*given)
            assert (done.json["start"]["direct"], mains) == (is_direct, ["b" * 40])
            assert done.tokens == stock_tokens(llama, ["hello"], 16)
            assert "%|" not in done.err  # progress bars are for a terminal
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    offline = command(*given)
    assert (offline.json["start"]["direct"], offline.tokens) == (True, done.tokens)
