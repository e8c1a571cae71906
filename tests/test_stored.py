"""What each released format version wrote, which every later release must open. Never edit it."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from support import caches
from support.processes import cli

from graph_backend.cache import inventory
from graph_backend.cache.document import FORMAT_VERSION
from graph_backend.cache.folder import Folder, FolderSpec
from graph_backend.cache.folder_store import FolderStore
from graph_backend.cache.key import GraphKey
from graph_backend.cache.layout import Layout
from graph_backend.compilers.fx import FxCompiler
from graph_backend.graphs.graph import Graph
from graph_backend.runner.start.direct.recipe import RECIPE, Recipe

STORED = Path(__file__).with_name("stored")
versions = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
versions_with_folders = pytest.mark.parametrize("version", range(3, FORMAT_VERSION + 1))


def copy_cache(stored, cache):
    shutil.copytree(stored, cache)
    for folder in (cache, *cache.iterdir()):
        folder.chmod(0o755)


def assert_whole(root, version):
    entries = cli("list", "--json", "--cache-dir", root).json
    listed = [entry for entry in entries if entry["kind"] == "graph"]
    assert [(entry["model"], entry["batch_size"]) for entry in listed] == [
        ("Linear", 2),
        ("tiny-llama", 2),
    ]
    assert cli("verify", "--json", "--cache-dir", root).json["sound"] == len(entries)
    assert "paged_attention" in cli("show", listed[1]["id"], "--cache-dir", root).ok().out
    layout = Layout(root)
    assert [(plan.num_blocks, plan.bytes) for plan in inventory.plans(layout)] == [(16, 65536)]
    graph = Graph(
        layout.read_entry(inventory.find(layout, listed[0]["id"]).manifest), FxCompiler("fx")
    )
    [output] = graph.run([torch.ones(2, 3), torch.ones(2)], [torch.ones(2, 3)])
    assert output.tolist() == [[4, 4], [4, 4]]
    others = {entry["kind"]: entry["id"] for entry in entries if entry not in listed}
    assert sorted(others) == (["dynamic_graph", "prefill_graph"] if version >= 4 else [])
    if others:
        manifest = inventory.find(layout, others["dynamic_graph"]).manifest
        graph = Graph(layout.read_entry(manifest), FxCompiler("fx"))
        assert (graph.holds_for(1, 3), graph.holds_for(1, 0)) == (True, False)
        [output] = graph.run([], [torch.tensor([[-1.0, 0, 1]])], (1, 3))
        assert output.tolist() == [[0, 0, 1]]
    records, faults = inventory.direct_records(layout, check_files=True)
    assert (len(records), faults) == (int(version >= 5), {})
    for record in records.values():
        assert set(record.entries) == {listed[1]["id"], others["prefill_graph"]}
        recipe = Recipe.decode(layout.read_blob(record.files[RECIPE]))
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


def assert_folder_restores(root, path):
    [listed] = cli("list", "--json", "--cache-dir", root).json
    assert (listed["kind"], listed["batch_size"]) == ("kernels", 0)
    assert cli("verify", "--json", "--cache-dir", root).json["sound"] == 1
    folder = Folder(FolderSpec("kernels", indexes=("*index.*",)), path)
    assert FolderStore(root).restore(GraphKey({"rank": "0 of 2"}), folder)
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
