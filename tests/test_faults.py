"""Starts that must succeed whatever has happened to the cache. Each is a process of its own."""

import json
import os
import shutil
import time

import pytest
from support import caches
from support.models import stock_tokens
from support.processes import NO_BUILDING, Started, cli, script, start_cli, write

DAMAGE = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "flipped": lambda path: path.write_bytes(flipped(path.read_bytes())),
}
# Root can write anywhere, so it gives up that right and the cache goes to another user.
AS_ANOTHER_USER = """
import ctypes
header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
assert ctypes.CDLL(None).capset(header, sets) == 0
"""
FULL_DISK = """
import errno, os
real = os.open
def full(path, flags, *rest, **more):
    if str(path).startswith(os.environ["GRAPH_CACHE_DIR"]) and flags & os.O_CREAT:
        if str(path).endswith(".lock"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real("/dev/full", os.O_WRONLY)
    return real(path, flags, *rest, **more)
os.open = full
"""


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


def make_read_only(root):
    for path in (root, *root.rglob("*")):
        path.chmod(0o555 if path.is_dir() else 0o444)
        if os.getuid() == 0:
            os.chown(path, 12345, 12345)


@pytest.fixture(scope="module")
def expected(llama):
    return stock_tokens(llama, ["Hi", "there"], 4)


@pytest.fixture(scope="module")
def built(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    cli("warm", "--model", llama, "--compiler", "fx", "--batch-sizes", "1,2", "--cache-dir", root)
    return root


@pytest.fixture
def warmed(built, cache):
    return shutil.copytree(built, cache)


@pytest.fixture
def serve(tiny, expected):
    def run(*more, **how):
        prompts = ["--prompt", "Hi", "--prompt", "there", "--max-tokens", 4]
        done = cli("generate", *tiny, *prompts, *more, **how)
        assert done.tokens == expected
        assert done.json["steps"]["eager"] == done.json["prefills"]["eager"] == 0
        return done

    return run


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("folder", ["entries", "objects", "pieces", "plans", "usage"])
def test_a_damaged_file_is_rebuilt_once(serve, warmed, folder, damage):
    DAMAGE[damage](next(path for path in sorted((warmed / folder).rglob("*")) if path.is_file()))
    is_needed = folder in ("entries", "objects")
    is_noticed = folder == "objects" or (folder in ("entries", "plans") and damage != "missing")
    rebuilt = serve()
    assert [graph["status"] for graph in rebuilt.graphs].count("compiled") == is_needed
    assert sum("is damaged" in line for line in rebuilt.warnings) == is_noticed
    assert serve(prelude=NO_BUILDING).warnings == []


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    return ", "    raise OSError\n    return "),
        ("aten.silu", "aten.relu"),
        ("def ", "de "),
    ],
)
def test_an_entry_that_loads_and_then_fails_is_rebuilt(serve, warmed, old, new):
    caches.rewrite_pieces(warmed, lambda source: source.replace(old.encode(), new.encode()))
    cli("verify").ok()
    rebuilt = serve()
    assert [graph["status"] for graph in rebuilt.graphs] == ["compiled"] * 3
    assert len(rebuilt.warnings) == 3
    assert [graph["status"] for graph in serve().graphs] == ["hit"] * 3


@pytest.mark.parametrize(
    "flock",
    [
        "fcntl.flock",
        "lambda *given: None",
        "lambda *given: (_ for _ in ()).throw(OSError(errno.ENOLCK, 'No locks'))",
        "lambda *given: (_ for _ in ()).throw(OSError(errno.ENOSYS, 'No flock'))",
    ],
)
def test_four_starts_at_once(tiny, flock):
    prelude = f"import errno, fcntl; fcntl.flock = {flock}"
    started = [start_cli("warm", *tiny, prelude=prelude) for _ in range(4)]
    statuses = [status for start in started for status in start.wait().ok().statuses]
    assert statuses.count("compiled") == 2 or flock != "fcntl.flock"
    assert cli("verify", "--json").json["sound"] == 3


def test_a_user_who_cannot_write_the_locks_still_waits(tiny, warmed):
    shutil.rmtree(warmed / "entries")
    make_read_only(warmed / "locks")
    started = [start_cli("warm", *tiny, prelude=AS_ANOTHER_USER) for _ in range(4)]
    statuses = [status for start in started for status in start.wait().ok().statuses]
    assert statuses.count("compiled") == 2


def test_a_killed_warm_keeps_its_finished_graphs(tiny, serve, cache):
    prelude = """
        import time
        from graph_backend.graphs.load import Loader
        Loader._serve = lambda *given: time.sleep(600)
        """
    warm = start_cli("warm", *tiny, prelude=prelude)
    while warm.is_alive() and not list(cache.glob("entries/*/*")):
        time.sleep(0.05)
    warm.kill()
    assert warm.wait().code < 0
    rebuilt = serve()
    assert [graph["status"] for graph in rebuilt.graphs] == ["compiled", "compiled", "hit"]
    assert rebuilt.warnings == []


def test_a_read_only_warm_cache_of_another_user(serve, warmed):
    make_read_only(warmed)
    before = {path: path.stat().st_mtime_ns for path in warmed.rglob("*")}
    done = serve(prelude=AS_ANOTHER_USER + NO_BUILDING)
    assert (done.statuses, done.warnings) == (["hit"] * 2, [])
    for command in ("list", "stats", "verify"):
        cli(command, prelude=AS_ANOTHER_USER).ok()
    assert {path: path.stat().st_mtime_ns for path in warmed.rglob("*")} == before


@pytest.mark.parametrize("prelude", [AS_ANOTHER_USER, FULL_DISK], ids=["read-only", "full"])
def test_a_cache_that_takes_nothing_costs_one_warning(serve, cache, prelude):
    cache.mkdir()
    if prelude == AS_ANOTHER_USER:
        make_read_only(cache)
    [warning] = serve(prelude=prelude).warnings
    assert "serving from memory" in warning
    assert not caches.files(cache)


def test_a_root_that_anyone_can_write_to_is_not_loaded(serve, warmed):
    warmed.chmod(0o777)
    before = caches.files(warmed)
    done = serve()
    [warning] = done.warnings
    assert (done.statuses, "entries are code" in warning) == (["compiled"] * 2, True)
    assert "chmod o-w" in cli("export", warmed.parent / "bundle").refusal()
    assert caches.files(warmed) == before


def test_a_newer_format_is_left_alone_and_reported(serve, warmed):
    path = next(warmed.glob("entries/*/*"))
    path.write_text(newer := json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    needed = caches.files(warmed, "objects")
    assert "format version 99" in serve().warnings[0]
    assert serve().statuses == ["hit"] * 2
    assert "format version 99" in cli("list").ok().warnings[0]
    assert [each["id"] for each in cli("verify", "--json").json["newer"]] == [path.stem]
    cli("prune", "--all").ok()
    assert path.read_text() == newer
    assert 0 < len(caches.files(warmed, "objects")) < len(needed)


def test_pruning_in_a_loop_fails_no_start(tiny, serve, tmp_path):
    looping = write(
        tmp_path / "loop.py",
        """
        import os, time
        from graph_backend.cli.app import app
        while not os.path.exists("stop"):
            app(["prune", "--all"], standalone_mode=False)
            time.sleep(0.02)
        """,
    )
    pruner = Started([looping], cwd=tmp_path)
    warm = start_cli("warm", *tiny, "--batch-sizes", "1,2,4")
    try:
        assert serve().warnings == serve().warnings == warm.wait().ok().warnings == []
    finally:
        (tmp_path / "stop").touch()
    assert pruner.wait().ok().out.count("Removed") > 3


def test_a_ready_runner_compiles_nothing_and_touches_no_disk(llama, tmp_path):
    program = write(
        tmp_path / "program.py",
        """
        import json, sys, graph_backend
        config = {"enable_graph_mode": True}
        runner = graph_backend.ModelRunner(sys.argv[1], additional_config=config, compiler="fx")
        before, touched = graph_backend.stats(), []
        watched = ("open", "os.", "compile", "exec", "import", "fcntl.", "mmap.")
        sys.addaudithook(lambda event, given: event.startswith(watched) and touched.append(event))
        prompts = [list(range(1, 2 + length)) for length in range(0, 120, 3)]
        runner.generate(prompts, max_tokens=60, temperature=1, seed=0, stop_token_ids=[5])
        assert graph_backend.stats() == before
        print(json.dumps([touched, runner._engine.serving.step_counts]))
        """,
    )
    touched, steps = script(program, llama).json
    assert (touched, steps["eager"]) == ([], 0)
    assert steps["graph"] > 160  # after 40 prefills, most of them longer than any bucket


def test_other_cpu_features_miss_and_are_explained(llama):
    options = ["--model", llama, "--batch-sizes", "1", "--json"]
    cli("warm", *options).ok()
    prelude = """
        from graph_backend.devices import cpu
        other = cpu.identity() | {"cpu.features": "neon"}
        cpu.identity = lambda: other
        """
    decode, prefill = cli("explain", *options, prelude=prelude).json["misses"]
    for miss in (decode, prefill):
        [difference] = miss["differences"]
        assert (difference["field"], difference["new"]) == ("cpu.features", "neon")


def test_a_changed_config_value_misses_and_is_explained(tiny, llama, tmp_path):
    assert "no entry to compare with" in cli("explain", *tiny[:-1]).ok().out
    cli("warm", *tiny).ok()
    config = shutil.copytree(llama, tmp_path / "edited") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"rms_norm_eps": 0.5}))
    edited = [*tiny[:-1], "--model", config.parent]
    assert "config.rms_norm_eps 1e-06 -> 0.5" in cli("explain", *edited).ok().out
    logged = cli("generate", *edited, "--prompt", "Hi", "--no-compile").err.splitlines()
    assert ["rms_norm_eps 1e-06 -> 0.5" in line for line in logged] == [True, False]
    refused = cli("generate", *edited, "--prompt", "Hi", env={"GRAPH_CACHE_NO_COMPILE": "true"})
    assert "compiling is ruled out" in refused.refusal()


def test_stats_count_hits_misses_and_time_saved(tiny, llama, cache):
    for _ in range(3):
        cli("warm", *tiny).ok()
    cli("warm", *tiny, "--check").ok()
    total = cli("stats", "--json").json
    [model] = total["models"]
    assert [model[name] for name in ("model", "entries", "hits", "misses")] == [str(llama), 3, 6, 3]
    built = sum(entry["compile_seconds"] for entry in cli("list", "--json").json)
    assert model["seconds_saved"] == pytest.approx(2 * built)
    assert total["bytes"] == sum(map(len, caches.files(cache, "entries", "objects").values()))


def test_verify_finds_damage(cache):
    record = caches.publish(cache, "a")
    cli("verify").ok()
    DAMAGE["flipped"](next(cache.glob("objects/*/*")))
    done = cli("verify")
    assert (done.code, record.id[:12] in done.out) == (1, True)


def test_the_size_limit_is_applied_after_each_publication(tiny, cache):
    caches.publish(cache, "old", days_old=9, pieces=[b"o" * 10**6])
    kept = caches.publish(cache, "young", days_old=1, pieces=[b"y" * 10**6])
    built = cli("warm", *tiny, env={"GRAPH_CACHE_MAX_SIZE": "1.5MB"}).graphs
    left = {entry["id"] for entry in cli("list", "--json").json}
    assert left == {kept.id, *(graph["id"] for graph in built)}


def failing_graphs(error):
    return f"""
import errno, torch
from graph_backend.graphs.graph import Graph
def run(*given, **named):
    raise {error}
Graph.run = run
"""


@pytest.mark.parametrize("more", [[], ["--no-compile"]])
@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("torch.OutOfMemoryError('NPU out of memory')", "NPU out of memory"),
        ("OSError(errno.EMFILE, 'Too many open files')", "Too many open files"),
        ("RuntimeError('the device was reset')", "error: "),
    ],
)
def test_a_fault_that_is_not_the_entries_leaves_them(tiny, serve, warmed, error, message, more):
    before = caches.files(warmed, "entries", "objects")
    done = cli("generate", *tiny, "--prompt", "Hi", *more, prelude=failing_graphs(error))
    assert (done.code, message in done.err.splitlines()[-1]) == (1, True)
    assert ("is damaged" in done.err) == ("reset" in error)
    assert caches.files(warmed, "entries", "objects") == before
    assert serve().statuses == ["hit"] * 2


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("read-only", "Permission denied"),
        ("full", "No space left"),
        ("open to all", "chmod o-w"),
        ("below a file", "Not a directory"),
    ],
)
def test_warm_fails_before_it_builds_if_it_cannot_store(tiny, cache, fault, cause):
    root, prelude = cache, {"read-only": AS_ANOTHER_USER, "full": FULL_DISK}.get(fault, "")
    if fault == "below a file":
        cache.touch()
        root = cache / "graphs"
    else:
        cache.mkdir()
        make_read_only(cache) if fault == "read-only" else cache.chmod(0o755 if prelude else 0o777)
    done = cli("warm", *tiny, "--cache-dir", root, prelude=prelude + NO_BUILDING)
    assert (done.code, done.out) == (1, "")
    assert done.err.splitlines()[-1].startswith("error: ")
    assert cause in done.err.splitlines()[-1]


def test_warm_on_a_read_only_cache_that_has_every_graph_succeeds(tiny, warmed):
    make_read_only(warmed)
    assert cli("warm", *tiny, prelude=AS_ANOTHER_USER).ok().statuses == ["hit"] * 2
