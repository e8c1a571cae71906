import os

import pytest
from support import caches
from support.processes import cli, start_cli

from graph_backend.cache.store import GraphStore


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
    assert all(GraphStore(cache).layout.read_entry(m) for m in three if m.model in left)


def test_an_entry_in_use_is_spared(three, cache):
    user = GraphStore(cache)
    user.mark_used(three[0], user)
    assert cli("prune", "--all", "--json").json["in_use"] == [three[0].id]
    del user
    assert len(cli("prune", "--all", "--json").json["removed"]) == 1


def test_bare_prune_removes_damage_orphans_and_old_temporary_files(three, cache):
    layout = GraphStore(cache).layout
    layout.manifest(three[0].key, three[0].id).unlink()
    layout.blob(three[1].program.digest).write_bytes(b"flip")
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
