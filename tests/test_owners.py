"""Whose caches are loaded. Only root can give a file away, so these tests need root."""

import os

import pytest
from support import caches
from support.processes import cli

from graph_backend.cache.layered import Cache

pytestmark = pytest.mark.skipif(os.getuid() != 0, reason="needs root")
OTHER = 12345


@pytest.fixture
def public(tmp_path):
    (folder := tmp_path / "public").mkdir()
    folder.chmod(0o1777)
    return folder


def give(folder, group=OTHER):
    for path in (folder, *folder.rglob("*")):
        os.lchown(path, OTHER, group)


def made(root, given=None, group=OTHER):
    caches.publish(root, "a")
    give(given or root, group)
    return root


def link(path, target):
    path.symlink_to(target)
    return path


def their_link(public, private):
    caches.publish(private, "a")
    os.lchown(link(public / "link", private), OTHER, OTHER)
    return public / "link"


def linked_subfolder(public, private):
    caches.publish(private, "a")
    give((private / "entries").rename(public / "entries"))
    return link(private / "entries", public / "entries").parent


def open_subfolder(public, private):
    caches.publish(private, "a")
    [manifest] = private.glob("entries/*/*")
    manifest.parent.chmod(0o777)
    give(manifest)
    return private


PLANTED = {
    "the root": lambda public, _: made(public / "x"),
    "a parent": lambda public, _: made(public / "x/y/z", public / "x"),
    "a subfolder": lambda public, _: made(public / "x", public / "x/entries"),
    "our link to it": lambda public, private: link(private, made(public / "x")),
    "their link": their_link,
    "a linked subfolder": linked_subfolder,
    "a file in an open subfolder": open_subfolder,
}
USUAL = {
    "a user's volume": lambda _, private: made(private),
    "a user's files in an image's folder": lambda _, private: made(private, private / "entries"),
    "a shared group": lambda public, _: made(public / "x", group=os.getgid()),
    "a volume below our folder": lambda public, _: made(public / "ours/volume"),
}


@pytest.mark.parametrize("as_layer", [False, True], ids=["root", "layer"])
@pytest.mark.parametrize("case", [*PLANTED, *USUAL])
def test_whose_entries_are_loaded(case, as_layer, public, tmp_path, cache, caplog):
    root = (PLANTED | USUAL)[case](public, tmp_path / "private")
    before = caches.files(root)
    for _ in range(2):
        store = Cache(cache, [root]) if as_layer else Cache(root)
        assert bool(caches.load(store, "a")) == (case in USUAL)
    assert caplog.text.count("entries are code") == (case in PLANTED)
    assert caches.files(root) == before


@pytest.mark.parametrize("owner", [0, OTHER], ids=["an image's", "a volume with fsGroup"])
def test_another_user_reads(owner, public, monkeypatch):
    caches.publish(public / "x", "a")
    if owner:
        give(public / "x", group=2000)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(os, "getegid", lambda: 1000)
    monkeypatch.setattr(os, "getgroups", lambda: [2000])
    assert caches.load(Cache(public / "x"), "a")


def test_a_root_that_is_planted_after_the_start_has_looked(public, caplog):
    store = Cache(public / "x")
    made(public / "x")
    assert (caches.load(store, "a"), "entries are code" in caplog.text) == (None, True)


def test_a_planted_remote_needs_a_signature(public, cache, tmp_path, monkeypatch):
    caches.publish(cache, "a")
    cli("push", public / "x", env={"GRAPH_CACHE_SIGNING_KEY": "key"}).ok()
    give(public / "x")
    assert "entries are code" in cli("pull", public / "x").refusal()
    for key in ("key", ""):
        monkeypatch.setenv("GRAPH_CACHE_SIGNING_KEY", key)
        pod = Cache(tmp_path / f"root{key}", remote=str(public / "x"))
        assert bool(caches.load(pod, "a")) == bool(key)


@pytest.mark.parametrize("plant", ["mkdir", "touch"])
def test_a_start_goes_on_without_a_planted_root(plant, public, tiny):
    getattr(root := public / "x", plant)()
    give(root)
    done = cli("generate", *tiny, "--batch-sizes", 1, "--prompt", "Hi", "--cache-dir", root).ok()
    [warning] = done.warnings
    assert (f"another user ({OTHER}) made {root}" in warning, caches.files(root)) == (True, {})
    assert "entries are code" in cli("export", public / "b", "--cache-dir", root).refusal()
