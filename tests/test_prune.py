import gc
import json
import os

import pytest
from support import caches
from support.processes import cli, start_cli

from graph_backend.cache.key import digest
from graph_backend.cache.kinds.usage import Usage
from graph_backend.cache.layered import Cache


def remaining():
    return sorted(entry["model"] for entry in cli("list", "--json").json)


@pytest.fixture
def three(cache):
    shared = b"s" * 50_000
    return [
        caches.publish(cache, name, days, model=name, pieces=[shared, name.encode() * 10_000])
        for name, days in (("a", 40), ("b", 10), ("c", 0))
    ]


@pytest.mark.parametrize(
    ("arguments", "left"),
    [
        ([], "abc"),
        (["--max-size", "80kB"], "bc"),
        (["--max-size", "70 KB"], "c"),
        (["--older-than", "30d"], "bc"),
        (["--older-than", "12h", "--model", "b"], "ac"),
        (["--model", "c"], "ab"),
        (["--all"], ""),
    ],
)
def test_prune_matches_its_dry_run(three, cache, arguments, left):
    before = caches.files(cache)
    planned = cli("prune", *arguments, "--dry-run", "--json").json
    assert caches.files(cache) == before
    done = cli("prune", *arguments, "--json").json
    assert done == planned | {"dry_run": False}
    assert remaining() == list(left)
    assert sum(map(len, caches.files(cache).values())) == done["remaining_bytes"]
    assert all(caches.load(Cache(cache), name) for name in left)


def test_prune_by_id(three):
    for unknown in ("f" * 32, ""):
        assert "no entry" in cli("prune", three[0].id, unknown).refusal()
    assert cli("prune", three[2].id, "--older-than", "5d", "--json").json["removed"] == []
    assert remaining() == list("abc")
    cli("prune", three[0].id[:12], three[2].id.upper()).ok()
    assert remaining() == ["b"]


def test_an_entry_in_use_is_spared(three, cache):
    user = Cache(cache)
    user.mark_used(caches.load(user, "a").record, user)
    assert cli("prune", "--all", "--json").json["in_use"] == [three[0].id]
    del user
    gc.collect()
    assert len(cli("prune", "--all", "--json").json["removed"]) == 1


def test_bare_prune_removes_damage_orphans_and_old_temporary_files(three, cache):
    (cache / three[0].name).unlink()
    (cache / three[1].files["program.py"].name).write_bytes(b"flip")
    old, young = (cache / f"tmp/{digit * 32}.tmp" for digit in "01")
    old.touch(), young.touch(), os.utime(old, (0, 0))
    assert cli("prune", "--json").json["damaged"] == [three[1].id]
    assert (remaining(), old.exists(), young.exists()) == (["c"], False, True)
    assert len(caches.files(cache, "objects")) == 3


def test_two_prunes_at_once_spare_what_is_not_ours(three, cache, tmp_path):
    (target := tmp_path / "target").mkdir()
    foreign = [
        target / ("f" * 32 + ".json"),
        cache / "notes.txt",
        cache / "objects/README",
        cache / f"entries/{three[0].key}/backup.json",
    ]
    for path in foreign:
        path.write_text("mine")
    (cache / "link").symlink_to(target)
    (cache / "entries" / ("e" * 32)).symlink_to(target)
    for prune in [start_cli("prune", "--all") for _ in range(2)]:
        prune.wait().ok()
    assert remaining() == []
    assert [path.read_text() for path in foreign] == ["mine"] * 4


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    os.utime(path, (0, 0))
    return path


def test_a_remote_given_as_the_cache_loses_nothing(three, tmp_path, caplog, monkeypatch):
    cli("push", tmp_path / "remote").ok()
    before = caches.files(remote := tmp_path / "remote/ascend-graph")
    for command in (["prune", "--older-than", "30d"], ["verify"], ["pull", remote.parent]):
        assert "is a remote" in cli(*command, "--cache-dir", remote).refusal()
    monkeypatch.setenv("GRAPH_CACHE_MAX_SIZE", "0")
    mistaken, entry = Cache(remote), caches.entry("a")
    assert caches.load(mistaken, "a") is mistaken.publish(entry.record, entry.files) is None
    mistaken.apply_size_limit()
    assert (caches.files(remote), "is a remote" in caplog.text) == (before, True)


def test_a_remotes_files_in_a_cache_stay(three, cache, tmp_path):
    caches.publish(tmp_path / "other", "d")
    cli("push", tmp_path / "remote", "--cache-dir", tmp_path / "other").ok()
    shipped = caches.files(tmp_path / "remote/ascend-graph")
    for name, content in shipped.items():
        put(cache / name, content.decode())
    assert caches.load(Cache(cache), "d") is None
    caches.publish(cache, "d")
    assert len(cli("prune", "--all", "--json").json["removed"]) == 4
    assert caches.files(cache, "entries", "objects") == shipped


def test_another_programs_files_stay_even_with_names_like_ours(three, cache, tmp_path):
    name, theirs = "ab" * 16, tmp_path / "theirs"
    for path in (f"objects/ab/{name}", f"entries/{name}/{name}.json", f"tmp/{name}.tmp"):
        put(theirs / path, "mine")
    before = caches.files(theirs)
    assert "no graph cache" in cli("prune", "--all", "--cache-dir", theirs).ok().warnings[0]
    assert caches.files(theirs) == before
    put(cache / f"objects/ab/{name}", "mine")
    cli("prune", "--all").ok()
    assert list(caches.files(cache, "objects").values()) == [b"mine"]


@pytest.mark.parametrize(
    "place", ["entries/{0}", "direct/{0}", "pieces", "plans/{0}", "usage", "records/graph/{0}"]
)
def test_a_newer_document_stays_with_all_that_it_may_need(place, three, cache):
    name = "ab" * 16
    indirect = put(cache / f"objects/{digest('leaf')[:2]}" / digest("leaf"), "leaf")
    shared = cache / three[0].files["program.py"].name
    text = json.dumps({"format_version": 99, "needs": shared.name})
    newer = put(cache / place.format(name) / f"{name}.json", text)
    cli("prune", "--max-size", 0).ok()
    assert remaining() == []
    assert (newer.read_text(), indirect.exists(), shared.exists()) == (text, True, True)


def test_a_start_writes_over_no_document_that_it_does_not_understand(cache):
    entry = caches.entry("a")
    of_another_kind = Usage(key=entry.record.key, id=entry.record.id).encode().decode()
    kept = {
        put(cache / f"pieces/{digest('piece')}.json", '{"format_version":99}'),
        put(cache / entry.record.name, of_another_kind),
    }
    before = {path: path.read_bytes() for path in kept}
    caches.publish(cache, "a")
    assert caches.load(Cache(cache), "a").files == entry.files
    cli("prune", "--all").ok()
    assert {path: path.read_bytes() for path in kept} == before
