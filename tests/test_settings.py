"""Settings in the spellings that users already have."""

from pathlib import Path

import pytest
import torch
from support.processes import cli

from graph_backend import GraphError
from graph_backend.settings import cache_root, from_variable, load, parse_options
from graph_backend.settings.additional_config import split

GROUP = "torchair_graph_config"


def options(additional_config, **more):
    given = {"model": "m", "additional_config": additional_config, **more}
    return load(parse_options(given) | {"graph_mode_by_default": False})


@pytest.mark.parametrize(
    ("value", "is_on"),
    [(True, True), ("True", True), ("true", True), (1, True), ("False", False), (0, False)],
)
def test_the_switch(value, is_on):
    for config in ({"enable_graph_mode": value}, {GROUP: {"enabled": value}}):
        assert options(config).graph_mode == options(repr(config)).graph_mode == is_on


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ({"torchair_graph_batch_sizes": [16, 2, 64, 2]}, (2, 16, 24)),
        ({GROUP: {"graph_batch_sizes": "[8, 4]"}}, (4, 8, 24)),
        ({"torchair_graph_batch_sizes_init": "True"}, (4, 8, 16, 24)),
        ({GROUP: {"graph_batch_sizes_init": True, "graph_batch_sizes": []}}, (4, 8, 16, 24)),
    ],
)
def test_buckets(config, sizes):
    assert options(config, max_num_seqs=24).buckets() == sizes


def test_doubling_starts_at_the_tensor_parallel_size():
    settings = options({"torchair_graph_batch_sizes_init": True}, max_num_seqs=24)
    assert settings.buckets(world_size=8) == (8, 16, 24)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"enable_graph_mode": "maybe"}, "true or false"),
        ({"enable_graph_mode": True, GROUP: {"enabled": False}}, "one setting"),
        ({GROUP: {"enable": True}}, "did you mean 'torchair_graph_config.enabled'"),
        ({GROUP: {"mode": "fast"}}, "max-autotune"),
        ("{not json", "JSON object"),
    ],
)
def test_refusals(config, message):
    with pytest.raises(GraphError, match=message):
        options(config)


def test_a_misspelt_key_gets_the_nearest_name_and_others_pass_untouched(caplog):
    others = {"enable_grap_mode": True, "ascend_scheduler_config": {"enabled": True}}
    assert split({"Enable_Graph_Mode": 1, **others})[1] == others
    assert [record.getMessage() for record in caplog.records] == [
        "additional_config has the unknown key 'enable_grap_mode'; "
        "did you mean 'enable_graph_mode'?"
    ]


def test_old_features_say_that_they_have_no_effect(caplog):
    options({GROUP: {"enable_kv_nz": True, "enable_multistream_mla": False}})
    assert [record.getMessage().partition(" here")[0] for record in caplog.records] == [
        f"{GROUP}.enable_kv_nz has no effect"
    ]


def test_graphs_without_the_disk_cache(tiny, cache):
    one, other = {"use_cached_npu_graph": False}, {GROUP: {"use_cached_graph": "False"}}
    assert options(one) == options(other) != options({})
    done = cli("generate", *tiny, "--prompt", "Hi", "--additional-config", one)
    assert (done.json["steps"]["eager"], cache.exists()) == (0, False)


def test_a_recorded_kv_size_can_be_ignored(tiny):
    def planned(command, budget, *more):
        sizes = ["--batch-sizes", 128, "--kv-budget", budget]
        return cli(command, *tiny, *sizes, *more).json["kv_cache"]["bytes"] / 2**20

    assert planned("warm", "65MiB") == planned("explain", "66MiB") == 1
    ignoring = {GROUP: {"use_cached_kv_cache_bytes": 0}}
    assert planned("explain", "66MiB", "--additional-config", ignoring) == 2


def test_step_times_are_logged_on_request(tiny):
    env = {"VLLM_ASCEND_MODEL_EXECUTE_TIME_OBSERVE": 1}
    asked = "--prompt", "Hi", "--max-tokens", 4, "--enforce-eager"
    logged = cli("generate", *tiny, *asked, env=env).err
    assert [logged.count(f"{stage} ") for stage in ("prepare", "forward", "sample")] == [3] * 3


@pytest.mark.parametrize("asked", ["0", "1"])
def test_the_reason_of_a_miss_is_logged_on_request(asked, monkeypatch, caplog):
    import graph_backend

    caplog.set_level("WARNING", "graph_backend")
    monkeypatch.setenv("VLLM_ASCEND_TRACE_RECOMPILES", asked)
    for version in ("1", "2"):
        graph_backend.capture(torch.sin, torch.ones, [2], compiler="fx", extra_key=version)
    assert ("extra_key changed" in caplog.text) == (asked == "1")


def test_batch_sizes_as_a_key_are_as_the_flag(caplog):
    sizes = {"graph_batch_sizes": [1, 16, 32]}
    assert options(sizes).buckets() == options({}, batch_sizes="1,16,32").buckets() == (1, 16, 32)
    assert not caplog.records
    assert options(sizes, max_num_seqs=8).buckets() == (1, 8)
    assert "[16, 32] get no graph, since max_num_seqs is 8" in caplog.text


def test_a_config_file_keeps_the_types_of_other_plugins_keys(tmp_path):
    (path := tmp_path / "serve.yaml").write_text(
        "model: no\nmax-num-seqs: 010\nadditional-config:\n  graph_cache_dir: 007\n"
        "  other: {enabled: false, size: 4, name: '4', limit: null}\n  ratio: 0.5\n"
    )
    assert parse_options({"config": path}) == {
        "model": "no",
        "max_num_seqs": 10,
        "additional_config": {
            "graph_cache_dir": "007",
            "other": {"enabled": False, "size": 4, "name": "4", "limit": None},
            "ratio": 0.5,
        },
    }


@pytest.mark.parametrize("start", ["file://", "file:", "FILE://localhost"])
def test_a_file_url_names_its_folder(start, tmp_path, monkeypatch):
    folder, url = tmp_path / "a b", f"{start}{tmp_path}/a%20b"
    for given in ({"cache_dir": url}, {"additional_config": {"graph_cache_dir": url}}):
        assert load(given).cache_dir == folder
    monkeypatch.setenv("GRAPH_CACHE_DIR", url)
    monkeypatch.setenv("GRAPH_CACHE_READONLY_DIRS", f"/a:{url}, {url}:/b")
    assert cache_root() == folder
    assert from_variable("readonly_dirs") == (Path("/a"), folder, folder, Path("/b"))


@pytest.mark.parametrize("url", ["s3://b/x", "file://host/x", "cached::s3://me:SECRET,1@b"])
def test_another_url_is_no_folder(url, monkeypatch):
    monkeypatch.setenv("GRAPH_CACHE_READONLY_DIRS", f"/a:{url}")
    for read in (
        lambda: load({"cache_dir": url}),
        lambda: cache_root(url),
        lambda: from_variable("readonly_dirs"),
    ):
        with pytest.raises(GraphError, match="is the URL") as refused:
            read()
        assert "SECRET" not in str(refused.value)


@pytest.mark.parametrize(
    ("encoding", "line"), [("utf-16", 1), ("utf-16-be", 1), ("utf-32", 1), ("gb18030", 2)]
)
def test_a_file_that_is_not_utf_8_is_refused_with_the_fix(encoding, line, tmp_path):
    (path := tmp_path / "serve.yaml").write_bytes("dtype: auto\rmodel: 昇腾\r".encode(encoding))
    with pytest.raises(GraphError, match=f"line {line} of .* not UTF-8; save the file as UTF-8"):
        parse_options({"config": path})
