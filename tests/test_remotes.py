"""A remote is a cache like any other: a folder, S3, or a server as strict as Huawei's OBS."""

import os
import socket
import threading
import uuid

import pytest
from support import caches, s3
from support.processes import CLI, Started, cli, fresh, start_cli, write

from graph_backend.cache.layered import Cache

KEY = {"GRAPH_CACHE_SIGNING_KEY": "one secret"}
AN_HOUR_LATER = "import time; real = time.time; time.time = lambda: real() + 3700"


@pytest.fixture(scope="module")
def running():
    with s3.Server().running() as server:
        yield server


@pytest.fixture
def server(running, monkeypatch):
    for name, value in s3.settings(running.port).items():
        monkeypatch.setenv(name, value)
    running.before = lambda request: None
    return running


@pytest.fixture
def bucket(server):
    return f"s3://graphs/{uuid.uuid4().hex}"


@pytest.fixture(params=["folder", "s3"])
def url(request, tmp_path):
    return request.getfixturevalue("bucket") if request.param == "s3" else str(tmp_path / "remote")


@pytest.fixture
def files(url):
    """The remote's files by name, to read and to change."""
    import fsspec

    return fsspec.get_mapper(
        f"{url}/ascend-graph", skip_instance_cache=True, use_listings_cache=False
    )


@pytest.fixture
def three(cache):
    return [caches.publish(cache, n, model=n, pieces=[b"shared", n.encode() * 99]) for n in "abc"]


def models(*where):
    return "".join(entry["model"] for entry in cli("list", "--json", *where).json)


def test_the_commands_see_a_remote_as_they_see_a_cache(three, url, files, cache):
    remote = ["--remote", url]
    cli("push", url, env=KEY).ok()
    before = caches.files(cache)
    here, there = (cli("show", three[0].id[:8], "--json", *at).json for at in ([], remote))
    assert there == here | {name: there[name] for name in ("bytes", "last_used")}
    total = cli("stats", "--json", *remote).json
    assert (total["root"], total["entries"]) == (url, 3)
    assert total["bytes"] == sum(len(files[name]) for name in files)
    assert cli("verify", "--json", *remote, env=KEY).json["sound"] == 3
    planned = cli("prune", three[0].id[:8], three[1].id, "--json", "--dry-run", *remote).json
    done = cli("prune", three[0].id[:8], three[1].id, "--json", *remote).json
    assert (done, models(*remote)) == (planned | {"dry_run": False}, "c")
    assert done["remaining_bytes"] == sum(len(files[name]) for name in files)
    cli("prune", "--all", *remote).ok()
    assert (list(files), caches.files(cache)) == ([], before)


def test_damage_is_found_pruned_and_repaired(three, url, files):
    cli("push", url, env=KEY).ok()
    whole = dict(files)
    files[three[0].files["program.py"].name] = b"# ?"
    files[three[1].files["program.py"].name] = b""
    done = cli("verify", "--remote", url)
    assert (done.code, "1 sound, 2 damaged" in done.out) == (1, True)
    # With no key, a repair of objects must leave their entries signed.
    assert cli("push", url, "--json").json["bytes"] == len("# a# b")
    assert dict(files) == whole
    files[three[0].files["program.py"].name], files[three[1].name] = b"# ?", b"{"
    assert sorted(cli("prune", "--remote", url, "--json").json["damaged"]) == sorted(
        each.id for each in three[:2]
    )
    assert cli("push", url, "--json", env=KEY).json["entries"] == 2
    assert dict(files) == whole


def test_a_wrong_key_fails_verify_and_removes_nothing(three, tmp_path):
    cli("push", url := tmp_path / "remote").ok()
    before, done = caches.files(url), cli("verify", "--remote", url, env=KEY)
    assert (done.code, "0 sound, 3 untrusted" in done.out) == (1, True)
    cli("prune", "--remote", url, env=KEY).ok()
    assert (caches.files(url), len(cli("list", "--remote", url, "--json", env=KEY).json)) == (
        before,
        3,
    )


def test_the_least_recently_pushed_go_first(three, tmp_path):
    cli("push", url := tmp_path / "remote").ok()
    caches.age(url, 40)
    assert cli("push", url, "--model", "b", "--json").json["bytes"] == 0
    cli("prune", "--older-than", "30d", "--remote", url).ok()
    assert models("--remote", url) == "b"


def test_what_is_not_ours_or_may_be_a_pushs_stays(three, url, files):
    cli("push", url).ok()
    del files[three[0].name]
    files["notes.txt"] = files[f"entries/{three[1].key}/backup.json"] = b"mine"
    count = len(files)
    assert cli("prune", "--remote", url, "--json").json["freed_bytes"] == 0
    cli("prune", "--remote", url, prelude=AN_HOUR_LATER).ok()
    assert len(files) == count - 2
    files[newer := f"entries/{'a' * 32}/{'b' * 32}.json"] = b'{"format_version":99}'
    assert "upgrade" in cli("prune", "b" * 8, "--remote", url).refusal()
    cli("prune", "--all", "--remote", url).ok()
    assert set(files) == {"notes.txt", f"entries/{three[1].key}/backup.json", newer}


def test_a_prune_in_the_middle_of_a_push_breaks_no_entry(three, bucket, server):
    cli("push", bucket, "--model", "a").ok()

    def prune_first(request):
        if request["REQUEST_METHOD"] == "PUT" and "/entries/" in request["PATH_INFO"]:
            server.before = lambda request: None
            cli("prune", "--all", "--remote", bucket).ok()

    server.before = prune_first
    cli("push", bucket, "--model", "b").ok()
    cli("verify", "--remote", bucket).ok()
    assert models("--remote", bucket) == "b"


def test_a_push_in_the_middle_of_a_prune_keeps_its_objects(three, bucket, server):
    cli("push", bucket, "--model", "a").ok()

    def push_first(request):
        if request["REQUEST_METHOD"] == "DELETE":
            server.before = lambda request: None
            cli("push", bucket, "--model", "b").ok()

    server.before = push_first
    cli("prune", "--all", "--remote", bucket).ok()
    cli("verify", "--remote", bucket).ok()
    assert models("--remote", bucket) == "b"


def test_pushes_and_starts_beside_a_prune_in_a_loop(three, tmp_path):
    looping = write(
        tmp_path / "loop.py",
        """
        import os, sys
        from graph_backend.cli.app import app
        while not os.path.exists("stop"):
            app(sys.argv[1:], standalone_mode=False)
        """,
    )
    url = str(tmp_path / "remote")
    commands = [["push", url], ["push", url], ["prune", "--all", "--remote", url]]
    loops = [Started([looping, *command], cwd=tmp_path) for command in commands]
    try:
        hits = 0
        while hits < 30 and all(loop.is_alive() for loop in loops):
            found = caches.load(Cache(tmp_path / "pods" / uuid.uuid4().hex, remote=url), "a")
            assert found is None or found.files["piece_1/graph.py"] == b"a" * 99
            hits += bool(found)
    finally:
        (tmp_path / "stop").touch()
    assert [loop.wait().ok().warnings for loop in loops] == [[]] * 3
    cli("push", url).ok()
    assert cli("verify", "--remote", url, "--json").json["sound"] == 3


def test_records_are_fetched_side_by_side(cache, bucket, server):
    for number in range(16):
        caches.publish(cache, number, pieces=[])
    cli("push", bucket).ok()
    all_at_once = threading.Barrier(16)

    def wait_for_the_others(request):
        if request["PATH_INFO"].endswith(".json"):
            all_at_once.wait(60)

    server.before = wait_for_the_others
    assert len(cli("list", "--remote", bucket, "--json").json) == 16
    assert not all_at_once.broken


def test_a_remote_that_falls_silent_is_waited_for_once(cache, bucket, server, tmp_path):
    caches.publish(cache, "a", pieces=[bytes(2**19 + number) for number in range(12)])
    cli("push", bucket).ok()
    asked, ended = [], threading.Event()

    def hang_on_objects(request):
        if "/objects/" in request["PATH_INFO"]:
            asked.append(request["PATH_INFO"])
            ended.wait()

    server.before, timeout = hang_on_objects, {"GRAPH_CACHE_REMOTE_TIMEOUT": 3}
    try:
        done = cli("pull", bucket, "--cache-dir", tmp_path / "again", env=timeout)
    finally:
        ended.set()
    assert "no answer in 3 s" in done.refusal()
    assert len(asked) <= 5  # the program, and four of the large ones


def test_a_listing_of_several_pages(three, bucket, server):
    cli("push", bucket).ok()

    def two_at_a_time(request):
        request["QUERY_STRING"] += "&max-keys=2" * ("list-type" in request["QUERY_STRING"])

    server.before = two_at_a_time
    assert models("--remote", bucket) == "abc"


def test_a_second_push_to_s3_downloads_no_object(cache, bucket, server, tmp_path):
    part = 5 * 2**20  # the least that S3 takes
    small_parts = f"""
        import functools, s3fs, graph_backend.cache.storage.url as url
        url._S3_PART, put = {part}, s3fs.S3FileSystem._put_file
        s3fs.S3FileSystem._put_file = lambda *given, **more: put(*given, chunksize={part}, **more)
        """
    caches.publish(cache, "large", pieces=[os.urandom(2 * part + 1), bytes(4 * 2**20), b""])
    cli("push", bucket, prelude=small_parts).ok()
    asked = []
    server.before = lambda request: asked.append(request["PATH_INFO"])
    assert cli("push", bucket, "--json", prelude=small_parts).json["present"] == 1
    assert [path for path in asked if "/objects/" in path] == []
    cli("pull", bucket, "--cache-dir", tmp_path / "again").ok()
    assert caches.files(tmp_path / "again", "objects") == caches.files(cache, "objects")


def test_obs_works_with_the_clients_own_settings(three, bucket, server, tmp_path):
    server.before, env = s3.as_obs, s3.settings(server.port, s3.ENDPOINT)

    def run(*arguments):
        return cli(*arguments, env=env, prelude=s3.RESOLVING)

    line = run("push", bucket).refusal()
    assert "NoSuchKey: The specified key does not exist." in line
    assert "addressing_style = virtual" in line
    config = write(tmp_path / "config", "[default]\ns3 =\n  addressing_style = virtual\n")
    env["AWS_CONFIG_FILE"] = config
    line = run("push", bucket).refusal()
    assert "XAmzContentSHA256Mismatch: The provided header" in line
    assert "AWS_REQUEST_CHECKSUM_CALCULATION=when_required" in line
    env["AWS_REQUEST_CHECKSUM_CALCULATION"] = "when_required"
    env["AWS_RESPONSE_CHECKSUM_VALIDATION"] = "when_required"
    assert run("push", bucket, "--json").json["entries"] == 3
    assert run("pull", bucket, "--json", "--cache-dir", tmp_path / "again").json["entries"] == 3
    assert len(run("prune", "--all", "--remote", bucket, "--json").json["removed"]) == 3
    assert run("list", "--remote", bucket, "--json").json == []


def test_a_bucket_that_is_missing_or_closed(three, bucket, server):
    assert "NoSuchBucket" in cli("push", "s3://absent/x").refusal()
    server.before = lambda request: (403, "AccessDenied", "Ask your administrator")
    assert "AccessDenied: Ask your administrator" in cli("list", "--remote", bucket).refusal()


def test_another_fsspec_url(three, tmp_path):
    program = write(
        tmp_path / "program.py",
        """
        from graph_backend.cli.app import app
        url = "memory://graphs"
        for command in (["push", url], ["push", url], ["pull", url, "--cache-dir", "again"],
                        ["verify", "--remote", url], ["prune", "--all", "--remote", url]):
            app(command, standalone_mode=False)
        """,
    )
    out = Started([program], cwd=tmp_path).wait().ok().out
    for said in ("3 were there already", "Pulled 3", "3 sound", "Removed 3", "leaving 0 bytes"):
        assert said in out


def test_a_new_pod_hits_and_explains_its_misses_by_the_remote(tiny, bucket, tmp_path):
    builder, env = ["--cache-dir", tmp_path / "builder"], KEY | {"GRAPH_CACHE_REMOTE": bucket}
    cli("warm", *tiny, "--kv-budget", "66MiB", *builder).ok()
    assert cli("push", bucket, *builder, "--json", env=KEY).json["entries"] == 3
    changed = [*tiny[:-1], "--max-model-len", 64]
    assert "max_model_len 128 -> 64" in cli("explain", *changed, env=env).ok().out
    logged = cli("generate", *changed, "--prompt", "Hi", "--no-compile", env=env).err
    assert "max_model_len 128 -> 64" in logged
    for variables in (env, {}):
        done = cli("warm", *tiny, "--kv-budget", "65.5MiB", env=variables)
        assert (done.statuses, done.warnings) == (["hit"] * 2, [])


@pytest.mark.parametrize("answers", [False, True], ids=["refuses", "never answers"])
def test_an_unreachable_remote_costs_one_warning(tiny, answers):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if answers:
            closed.listen()
        env = s3.settings(closed.getsockname()[1])
        env |= {"GRAPH_CACHE_REMOTE": "s3://graphs", "GRAPH_CACHE_REMOTE_TIMEOUT": 1}
        pull = start_cli("pull", "s3://graphs", env=env)
        done = cli("warm", *tiny, env=env).ok()
        assert (done.statuses, len(done.warnings)) == (["compiled"] * 2, 1)
        assert cli("warm", *tiny, env=env).ok().warnings == []
        assert "cannot reach s3://graphs" in pull.wait().refusal()


def test_a_cache_given_as_a_remote_loses_nothing(cache, tmp_path, caplog):
    caches.publish(cache, "a")
    caches.publish(root := tmp_path / "home/ascend-graph", "a")
    before = caches.files(root)
    for url in (root, root.parent):
        for command in (["push", url], ["pull", url], ["prune", "--all", "--remote", url]):
            assert "is a cache folder" in cli(*command).refusal()
    assert caches.load(Cache(tmp_path / "empty", remote=str(root)), "a") is None
    assert (caches.files(root), "is a cache folder" in caplog.text) == (before, True)


def test_only_the_flag_names_a_remote_to_prune(three, cache, tmp_path):
    cli("push", url := tmp_path / "remote").ok()
    assert "only one" in cli("prune", "--all", "--remote", url, "--cache-dir", cache).refusal(2)
    assert cli("prune", "--all", "--remote", "").code
    assert models() == "abc"
    cli("prune", "--all", env={"GRAPH_CACHE_REMOTE": url}).ok()
    assert (models(), models("--remote", url)) == ("", "abc")


def test_with_push_a_start_sends_all_that_the_next_pod_needs(url, tiny, tmp_path):
    pod = {"GRAPH_CACHE_REMOTE": url, **KEY}
    cli("generate", *tiny, "--batch-sizes", "1", "--max-num-seqs", 1, "--prompt", "a", env=pod).ok()
    assert models("--remote", url) == ""
    fresh(*CLI, "warm", *tiny, env=pod | {"GRAPH_CACHE_PUSH": 1}).ok()
    command = "generate", *tiny, "--prompt", "a", "--no-compile", "--cache-dir", tmp_path / "pod"
    served = fresh(*CLI, *command, env=pod).json
    assert (served["kv_cache"]["reused"], served["start"]["direct"]) == (True, True)


def test_a_push_that_fails_stops_only_warm(bucket, server, tiny, tmp_path):
    server.before = lambda request: request["REQUEST_METHOD"] == "PUT" and (403, "AccessDenied", "")
    pod = {"GRAPH_CACHE_REMOTE": bucket, "GRAPH_CACHE_PUSH": 1}
    [warning] = cli("generate", *tiny, "--prompt", "a", env=pod).ok().warnings
    assert "AccessDenied" in warning
    refused = cli("warm", *tiny, "--cache-dir", tmp_path / "other", env=pod)
    assert (refused.code, "but not pushed" in refused.err) == (1, True)


def test_with_push_torch_compile_sends_its_graph(tmp_path):
    program = """
        import json, torch, graph_backend
        model = torch.compile(torch.nn.ReLU(), backend="ascend_graph", options={"compiler": "fx"})
        with torch.no_grad():
            model(torch.ones(2, 3))
        print(json.dumps(graph_backend.stats()["compiles"]))
        """
    job = write(tmp_path / "job.py", program)
    pod = {"GRAPH_CACHE_REMOTE": tmp_path / "remote", "GRAPH_CACHE_PUSH": 1}
    compiles = [Started([job], pod | {"GRAPH_CACHE_DIR": tmp_path / n}).wait().json for n in "ab"]
    assert compiles == [1, 0]
