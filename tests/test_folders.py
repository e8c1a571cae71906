"""Entries that hold an engine's folder, with no engine."""

import gc
import json
import os
import pprint
import shutil
import tracemalloc

import pytest
from support import caches
from support.processes import cli, fresh, script, write

from graph_backend._errors import DamagedError
from graph_backend._workspace import Workspace
from graph_backend.cache import bundle, kinds, transfer
from graph_backend.cache.key import GraphKey
from graph_backend.cache.layered import Cache
from graph_backend.folders.blame import Failure
from graph_backend.folders.folder import Folder, FolderSpec
from graph_backend.folders.restoring import Folders, Provenance

SPEC = FolderSpec("kernels", indexes=("*index.*",))
KEY, BY = GraphKey({"rank": "0 of 2"}), Provenance("model", "engine")


def start(root, *more, **named):
    return Folders(Cache(root, *more, **named))


def built(path):
    folder = Folder(SPEC, path)
    (path / "a b").mkdir()
    (kernel := path / "a b/kernel.run").write_bytes(b"\0binary")
    kernel.chmod(0o755)
    (path / "index.json").write_text(json.dumps({"paths": [str(kernel), "/usr/lib"]}))
    (path / "index.py").write_text(pprint.pformat({(1, 2): ("key", str(kernel))}, width=20))
    (path / "half.tmp").write_text("unfinished")
    (path / "link").symlink_to("/etc/hostname")
    return folder


def restored(store, path):
    folder = Folder(SPEC, path)
    record = store.restore(KEY, folder)
    if record:
        kernel = path / "a b/kernel.run"
        assert (kernel.read_bytes(), os.access(kernel, os.X_OK)) == (b"\0binary", True)
        assert json.loads((path / "index.json").read_text()) == {"paths": [str(kernel), "/usr/lib"]}
        assert eval((path / "index.py").read_text()) == {(1, 2): ("key", str(kernel))}
        assert folder.files() == record.files
    return record, folder


@pytest.fixture
def stored(cache, tmp_path):
    record = start(cache).save(KEY, built(tmp_path / "it's the first"), BY, None)
    shutil.rmtree(tmp_path / "it's the first")
    gc.collect()  # the entry is in use for as long as its folder lives
    return record


@pytest.mark.parametrize("name", ["plain", 'é "x" \\ 😀\n', os.fsdecode(b"\xff")])
def test_paths_are_rewritten_for_any_place(name, stored, cache, tmp_path):
    assert sorted(stored.files) == ["a b/kernel.run", "index.json", "index.py"]
    assert restored(start(cache), tmp_path / name)[0].id == stored.id


def test_ranks_share_their_files(stored, cache, tmp_path):
    start(cache).save(GraphKey({"rank": "1 of 2"}), built(tmp_path / "other"), BY, None)
    assert (len(caches.files(cache, "entries")), len(caches.files(cache, "objects"))) == (2, 3)


def test_a_start_that_builds_more_replaces_the_entry_that_it_restored(stored, cache, tmp_path):
    before, folder = restored(store := start(cache), tmp_path / "second")
    assert store.save(KEY, folder, BY, before) is before
    (folder.path / "more").write_text("a late kernel")
    after = store.save(KEY, folder, BY, before)
    assert [entry["id"] for entry in cli("list", "--json").json] == [after.id]
    assert "more" in restored(start(cache), tmp_path / "third")[0].files


def test_damage_warns_and_leaves_the_folder_empty(stored, cache, tmp_path, caplog):
    (cache / stored.files["a b/kernel.run"].name).write_bytes(b"\0Binary")
    assert cli("verify").code == 1
    store = start(cache)
    assert restored(store, tmp_path / "second")[0] is None
    assert (os.listdir(tmp_path / "second"), "is damaged" in caplog.text) == ([], True)
    store.save(KEY, built(tmp_path / "third"), BY, None)
    assert restored(start(cache), tmp_path / "fourth")[0]


@pytest.mark.parametrize("name", ["../outside", "/outside", "a//b", ""])
def test_a_path_that_leaves_the_folder_is_damage(name, stored):
    altered = stored.model_copy(update={"files": {name: stored.files["index.py"]}})
    with pytest.raises(DamagedError, match="files"):
        kinds.decode(stored.name, altered.encode())


def test_the_commands(stored, cache, tmp_path):
    [listed] = cli("list", "--json").json
    assert (listed["kind"], listed["batch_size"]) == ("kernels", 0)
    assert "kernels: 3 files, rank 0 of 2" in cli("list").ok().out
    assert "a b/kernel.run" in cli("show", stored.id, "--verbose").ok().out
    assert cli("show", stored.id, "--json").json["files"]["a b/kernel.run"] == 7
    key = {"GRAPH_CACHE_SIGNING_KEY": "key"}
    for send, receive in (("export", "import"), ("push", "pull")):
        cli(send, tmp_path / send, env=key).ok()
        cli(receive, tmp_path / send, "--cache-dir", tmp_path / receive, env=key).ok()
        assert restored(start(tmp_path / receive), tmp_path / f"{receive}ed")[0]
    assert cli("prune", "--json").json["freed_bytes"] == 0
    cli("prune", "--all").ok()
    assert not caches.files(cache, "entries", "objects")


@pytest.mark.parametrize("writable", [True, False])
def test_a_start_fetches_from_a_remote_and_checks_its_signature(
    writable, stored, tmp_path, caplog, monkeypatch
):
    cli("push", tmp_path / "remote", env={"GRAPH_CACHE_SIGNING_KEY": "key"}).ok()

    def store(key):
        monkeypatch.setenv("GRAPH_CACHE_SIGNING_KEY", key)
        return start(tmp_path / "root", remote=str(tmp_path / "remote"), writable=writable)

    assert restored(store("another"), tmp_path / "second")[0] is None
    assert "signed with another key" in caplog.text
    assert restored(store("key"), tmp_path / "third")[0].id == stored.id
    assert bool(caches.files(tmp_path / "root", "entries")) == writable


def test_what_is_set_aside_stays_unused_in_layers_and_remotes(stored, cache, tmp_path):
    cli("push", tmp_path / "remote").ok()

    def store():
        return start(tmp_path / "root", [cache], str(tmp_path / "remote"))

    assert restored(store(), tmp_path / "second")[0]
    store().failures.set_aside([KEY.digest], "it failed")
    assert restored(store(), tmp_path / "third")[0] is None
    store().save(KEY, built(tmp_path / "fourth"), BY, None)
    assert restored(store(), tmp_path / "fifth")[0]


DIES = "import os\ndef kernel(signal):\n    os.kill(os.getpid(), signal)\n"


def crash(cache, path, call):
    """A start that restores the folder, and then dies in `call`."""
    program = write(
        path.with_suffix(".py"),
        f"""
        import os, pathlib, resource
        from graph_backend.folders.folder import Folder, FolderSpec
        from graph_backend.folders.restoring import Folders
        from graph_backend.cache.layered import Cache
        from graph_backend.cache.key import GraphKey
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        store, key = Folders(Cache(pathlib.Path({str(cache)!r}))), GraphKey({KEY.ingredients!r})
        found = store.restore(key, Folder(FolderSpec("kernels"), pathlib.Path({str(path)!r})))
        with store.failures.noting_crashes([key.digest] if found else []):
            exec({DIES!r})
            {call}
        """,
    )
    assert script(program).code < 0


@pytest.mark.parametrize(
    ("call", "times", "is_kept"),
    [
        ("kernel(9)", 2, True),
        ("kernel(15)", 2, True),
        ("kernel(11)", 1, False),
        ("os.abort()", 1, True),
        ("os.abort()", 3, True),  # the third start had no files, which clears them
        ("os.abort()", 5, True),
    ],
)
def test_a_crash_sets_aside_only_the_files_that_it_came_from(call, times, is_kept, cache, tmp_path):
    (folder := built(tmp_path / "first")).path.joinpath("graph").write_text(DIES)
    start(cache).save(KEY, folder, BY, None)
    for each in range(times):
        crash(cache, tmp_path / f"crash{each}", call)
    assert bool(restored(start(cache), tmp_path / "second")[0]) == is_kept
    assert bool(caches.files(cache, "entries")) == is_kept
    assert not caches.files(cache, "starts")


@pytest.mark.parametrize(
    ("starts", "have_files", "is_kept"),
    [
        ("fail work fail work", "yyyy", True),
        ("fail fail fail fail fail work", "yynyyy", True),
        ("fail fail work", "yyn", False),
        ("fail-later fail-later work", "yyn", False),
    ],
)
def test_files_are_set_aside_once_a_start_works_without_them(
    starts, have_files, is_kept, stored, cache, tmp_path
):
    seen = ""
    for number, outcome in enumerate(starts.split()):
        record, _ = restored(store := start(cache), tmp_path / str(number))
        seen += "y" if record else "n"
        if outcome != "fail":
            store.failures.note_success()
        if outcome != "work":
            keys, failure = [KEY.digest] * bool(record), Failure(f"error {number}")
            store.failures.note_failure(keys, failure, in_service=outcome == "fail-later")
    assert (seen, bool(caches.files(cache, "entries"))) == (have_files, is_kept)


def test_replicas_that_fail_together_count_once_and_no_compile_keeps_its_files(
    stored, cache, tmp_path
):
    for turn in "ab":
        stores = [start(cache) for _ in range(3)]
        assert all(restored(s, tmp_path / f"{turn}{n}")[0] for n, s in enumerate(stores))
        for store in stores:
            store.failures.note_failure([KEY.digest], Failure("the port is taken"))
    assert start(cache).restore(KEY, Folder(SPEC, tmp_path / "c"), may_compile=False)


def test_only_the_function_that_raised_is_evidence(tmp_path):
    folder = Folder(SPEC, tmp_path / "folder")
    (path := folder.path / "graph").write_text("def kernel(call):\n    return call() + 1\n")
    exec(path.read_text(), graph := {})

    def is_blamed(call):
        with pytest.raises(Exception, match=r".") as raised:
            call()
        failure, files = Failure.of_error(raised.value), folder.files()
        return failure.read(files, folder.path) or failure.ran(files, folder.reader(files))

    def peer():
        raise RuntimeError("a peer has gone")

    assert is_blamed(lambda: graph["kernel"](str))
    assert is_blamed(lambda: json.loads(path.read_text()))
    assert not is_blamed(lambda: graph["kernel"](peer))
    assert not is_blamed(lambda: exec("def kernel_2(): raise OSError('no')\nkernel_2()"))


def test_prune_removes_the_private_folder_of_a_dead_process_alone(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    alive = Workspace(str(temporary))
    program = "import os, graph_backend._workspace as w; kept = w.Workspace(); os._exit(0)"
    fresh("-c", program, env={"TMPDIR": temporary}).ok()
    assert len(os.listdir(temporary)) == 2
    cli("prune", env={"TMPDIR": temporary}).ok()
    assert list(temporary.iterdir()) == [alive.path]


def test_a_large_file_is_never_in_memory(cache, tmp_path):
    folder = Folder(SPEC, tmp_path / "first")
    with (folder.path / "large").open("wb") as file:
        file.truncate(64 * 2**20)
    tracemalloc.start()
    try:
        start(cache).save(KEY, folder, BY, None)
        with bundle.writing(tmp_path / "bundle", None) as store:
            transfer.copy(Cache(cache).root, store, None)
        with bundle.reading(tmp_path / "bundle", None) as store:
            transfer.copy(store, Cache(tmp_path / "again").root, None)
        assert start(tmp_path / "again").restore(KEY, Folder(SPEC, tmp_path / "second"))
        assert tracemalloc.get_traced_memory()[1] < 16 * 2**20
    finally:
        tracemalloc.stop()
