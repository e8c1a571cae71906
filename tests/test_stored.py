"""What each released format version wrote, which every later release must open. Never edit it."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from support import caches
from support.processes import cli

from graph_backend.cache.document import FORMAT_VERSION
from graph_backend.cache.key import GraphKey
from graph_backend.cache.kinds import DirectRecord, KernelsRecord, KVPlan
from graph_backend.cache.kinds.graph import GraphFiles
from graph_backend.cache.layered import Cache
from graph_backend.compilers.fx import FxCompiler
from graph_backend.folders.folder import Folder, FolderSpec
from graph_backend.folders.kernel_set import KernelSet
from graph_backend.folders.restoring import Folders
from graph_backend.folders.table import TRITON_KERNELS
from graph_backend.graphs.graph import Graph
from graph_backend.runner.start.direct.layout import RECIPE
from graph_backend.runner.start.direct.recipe import Recipe

STORED = Path(__file__).with_name("stored")
versions = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
versions_with_folders = pytest.mark.parametrize("version", range(3, FORMAT_VERSION + 1))


def copy_cache(stored, cache):
    shutil.copytree(stored, cache)
    for folder in (cache, *cache.iterdir()):
        folder.chmod(0o755)


def graph_of(root, entry_id):
    [found] = (each for each in caches.stored(root) if each.record.id == entry_id)
    return Graph(GraphFiles(found.record, found.files()), FxCompiler("fx"))


def assert_whole(root, version):
    entries = cli("list", "--json", "--cache-dir", root).json
    listed = [entry for entry in entries if entry["kind"] == "graph"]
    assert [(entry["model"], entry["batch_size"]) for entry in listed] == [
        ("Linear", 2),
        ("tiny-llama", 2),
    ]
    assert cli("verify", "--json", "--cache-dir", root).json["sound"] == len(entries)
    assert (
        "paged_attention" in cli("show", listed[1]["id"], "--verbose", "--cache-dir", root).ok().out
    )
    [plan] = (each.record for each in caches.stored(root, KVPlan))
    assert (plan.num_blocks, plan.bytes) == (16, 65536)
    graph = graph_of(root, listed[0]["id"])
    [output] = graph.run([torch.ones(2, 3), torch.ones(2)], [torch.ones(2, 3)])
    assert output.tolist() == [[4, 4], [4, 4]]
    others = {entry["kind"]: entry["id"] for entry in entries if entry not in listed}
    assert sorted(others) == (["dynamic_graph", "prefill_graph"] if version >= 4 else [])
    if others:
        graph = graph_of(root, others["dynamic_graph"])
        assert (graph.holds_for(1, 3), graph.holds_for(1, 0)) == (True, False)
        [output] = graph.run([], [torch.tensor([[-1.0, 0, 1]])], (1, 3))
        assert output.tolist() == [[0, 0, 1]]
    starts = caches.stored(root, DirectRecord)
    assert len(starts) == (version >= 5)
    for each in starts:
        assert set(each.record.needs) == {listed[1]["id"], others["prefill_graph"]}
        recipe = Recipe.decode(each.files()[RECIPE])
        assert (recipe.facts.architecture, len(recipe.caches)) == ("LlamaForCausalLM", 2)


@versions
def test_a_stored_cache_lists_verifies_exports_and_prunes(version, cache, tmp_path):
    copy_cache(STORED / f"v{version}/cache", cache)
    assert_whole(cache, version)
    misses = [model["misses"] for model in cli("stats", "--json").json["models"]]
    assert misses == ([1, 1, 2] if version >= 4 else [1, 1])
    assert cli("prune", "--json").json["freed_bytes"] == 0
    cli("export", tmp_path / "bundle").ok()
    cli("import", tmp_path / "bundle", "--cache-dir", tmp_path / "again").ok()
    assert_whole(tmp_path / "again", version)
    shipped = "entries", "objects", "plans", "direct"
    stored = caches.files(STORED / f"v{version}/cache", *shipped)
    assert caches.files(tmp_path / "again", *shipped) == stored
    cli("prune", "--all").ok()
    assert list(caches.files(cache)) == ["locks/store.lock"]


@versions
def test_a_stored_bundle_imports_with_its_signature(version, cache):
    key = {"GRAPH_CACHE_SIGNING_KEY": "test key"}
    cli("import", STORED / f"v{version}/bundle.zip", env=key).ok()
    assert_whole(cache, version)


@versions
def test_a_stored_remote_lists_verifies_pulls_and_prunes(version, cache, tmp_path):
    """In every version, a remote has held the files of a bundle, but for its index."""
    remote, key = tmp_path / "remote", {"GRAPH_CACHE_SIGNING_KEY": "test key"}
    shutil.unpack_archive(STORED / f"v{version}/bundle.zip", remote / "ascend-graph", "zip")
    (remote / "ascend-graph/bundle.json").unlink()
    caches.age(remote, 9)
    before = caches.files(remote)
    assert cli("verify", "--remote", remote, "--json", env=key).json["sound"] == 2 + 2 * (
        version > 3
    )
    assert cli("prune", "--remote", remote, "--json").json["freed_bytes"] == 0
    cli("pull", remote, env=key).ok()
    assert_whole(cache, version)
    assert cli("push", remote, "--json", env=key).json["bytes"] == 0
    assert caches.files(remote) == before
    cli("prune", "--all", "--remote", remote).ok()
    assert caches.files(remote) == {}


def test_an_entry_of_a_kind_that_this_release_lacks_is_kept_whole(cache, tmp_path):
    copy_cache(STORED / "v7/other-kind-cache", cache)
    before, remote = caches.files(cache, "entries", "objects"), tmp_path / "remote"
    listed = cli("list", "--json").json
    assert [entry["kind"] for entry in listed] == ["example"] * 2
    assert "common.tar.gz" in cli("show", listed[0]["id"], "--verbose").ok().out
    assert cli("prune", "--json").json["freed_bytes"] == 0
    cli("push", remote).ok()
    cli("pull", remote, "--cache-dir", tmp_path / "again").ok()
    assert caches.files(tmp_path / "again", "entries", "objects") == before
    cli("prune", listed[0]["id"]).ok()
    assert (cli("verify", "--json").json["sound"], len(caches.files(cache, "objects"))) == (1, 2)


def assert_folder_restores(root, path):
    [listed] = cli("list", "--json", "--cache-dir", root).json
    assert (listed["kind"], listed["batch_size"]) == ("kernels", 0)
    assert cli("verify", "--json", "--cache-dir", root).json["sound"] == 1
    folder = Folder(FolderSpec("kernels", indexes=("*index.*",)), path)
    assert Folders(Cache(root)).restore(GraphKey({"rank": "0 of 2"}), folder)
    kernel = path / "a b/kernel.run"
    assert (kernel.read_bytes(), os.access(kernel, os.X_OK)) == (b"\0binary", True)
    assert json.loads((path / "index.json").read_text()) == {"paths": [str(kernel), "/usr/lib"]}


@versions_with_folders
def test_a_stored_folder_restores_exports_and_prunes(version, cache, tmp_path):
    copy_cache(STORED / f"v{version}/folder-cache", cache)
    assert_folder_restores(cache, tmp_path / "first")
    cli("export", tmp_path / "bundle").ok()
    cli("import", tmp_path / "bundle", "--cache-dir", tmp_path / "again").ok()
    assert_folder_restores(tmp_path / "again", tmp_path / "second")
    cli("prune", "--all").ok()
    assert not caches.files(cache, "entries", "objects")


@versions_with_folders
def test_a_stored_bundle_of_a_folder_imports_with_its_signature(version, cache, tmp_path):
    key = {"GRAPH_CACHE_SIGNING_KEY": "test key"}
    cli("import", STORED / f"v{version}/folder-bundle.zip", env=key).ok()
    assert_folder_restores(cache, tmp_path / "restored")


def test_a_stored_recipe_of_a_model_with_latent_attention():
    recipe = Recipe.decode((STORED / "v6/latent-start.json").read_bytes())
    assert [layer.rows for layer in recipe.facts.layers] == [((1, 8), (1, 16))]
    runs = [(each.head_rows, each.is_transposed) for each in recipe.weights if each.head_rows]
    assert runs == [((4, 0, 16), True), ((4, 16, 28), False)]


def test_an_alias_opens(cache):
    copy_cache(STORED / "v7/alias-cache", cache)
    [entry] = cli("list", "--model", "someone/fine-tune", "--json").json
    assert (entry["model"], entry["flags"]) == ("someone/base", "--dtype float16 --max-num-seqs 4")


def test_kernels_open_whole(cache, tmp_path):
    copy_cache(STORED / "v7/kernels-cache", cache)
    assert cli("verify", "--json").json["sound"] == 1
    [record] = (each.record for each in caches.stored(cache, KernelsRecord))
    kernels = KernelSet(Cache(cache), TRITON_KERNELS, GraphKey(record.ingredients), "all")
    (folder := tmp_path / "triton").mkdir()
    kernels.restore(str(folder), str(tmp_path), ())
    [binary] = json.loads((folder / "b/__grp__k.json").read_text())["child_paths"].values()
    assert (sorted(os.listdir(folder)), binary) == (["a", "b"], f"{folder}/b/k.npubin")
    assert Path(binary).read_text() == "b" * 100
