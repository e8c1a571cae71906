"""Bundles, remotes, layers and signatures."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import zipfile

import pytest
from support import caches
from support.processes import NO_BUILDING, cli

from graph_backend.cache.key import GraphKey
from graph_backend.cache.layout import Layout
from graph_backend.cache.shipping import remote as remotes
from graph_backend.cache.shipping import transfer
from graph_backend.cache.shipping.fallback import Fallback
from graph_backend.cache.store import GraphStore

KEY = {"GRAPH_CACHE_SIGNING_KEY": "one secret"}
NOTHING_RUNS = """
import sys
def refuse(event, given):
    if event == "pickle.find_class" or (event == "compile" and "EVIL" in str(given[0])):
        raise SystemExit("stored content was run")
sys.addaudithook(refuse)
"""


@pytest.fixture
def warmed(tiny, tmp_path):
    """Another machine's cache, with a KV size that a slightly smaller budget reuses."""
    options = [*tiny, "--batch-sizes", "2,64"]
    cli("warm", *options, "--kv-budget", "66MiB", "--cache-dir", tmp_path / "builder").ok()
    return ["--cache-dir", tmp_path / "builder"], [*options, "--kv-budget", "65.5MiB"]


@pytest.fixture
def bundle(tmp_path):
    for name in "ab":
        caches.publish(tmp_path / "small", name, model=name, pieces=[b"EVIL = 1", name.encode()])
    cli("export", tmp_path / "bundle", "--cache-dir", tmp_path / "small").ok()
    return tmp_path / "bundle"


def assert_hits(options, **how):
    done = cli("warm", *options, **how)
    assert (done.statuses, done.json["kv_cache"]["reused"], done.warnings) == (
        ["hit"] * 2,
        True,
        [],
    )


def s3_settings(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture
def s3(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for name, value in s3_settings(port).items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    server = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        import botocore.session

        botocore.session.Session().create_client("s3").create_bucket(Bucket="graphs")
        yield "s3://graphs/team"
    finally:
        server.terminate()
        server.wait()


def test_a_bundle_carries_entries_and_their_kv_plan(warmed, tmp_path):
    builder, options = warmed
    caches.publish(builder[1], "other", model="other")
    exported = cli(
        "export", tmp_path / "b", *builder, "--model", options[1], "--json", env=KEY
    ).json
    assert (exported["entries"], exported["plans"]) == (3, 1)
    assert cli("import", tmp_path / "b", "--json", env=KEY).json["entries"] == 3
    assert_hits(options, prelude=NO_BUILDING)
    assert cli("import", tmp_path / "b", "--json").json["present"] == 3


def test_through_s3(warmed, s3, tmp_path):
    builder, options = warmed
    for command in ("push", "pull"):
        assert "no such bucket" in cli(command, "s3://absent/x", *builder).refusal()
    assert cli("push", s3, *builder, "--json", env=KEY).json["entries"] == 3
    assert cli("push", s3, *builder, "--json", env=KEY).json["bytes"] == 0
    assert cli("pull", s3, "--json", env=KEY).json["entries"] == 3
    assert_hits(options)
    on_demand = [*options, "--cache-dir", tmp_path / "replica"]
    assert_hits(on_demand, env=KEY | {"GRAPH_CACHE_REMOTE": s3})
    assert_hits(on_demand)


@pytest.mark.parametrize("answers", [False, True], ids=["refuses", "never answers"])
def test_an_unreachable_remote_costs_one_warning(tiny, answers):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if answers:
            server.listen()
        env = s3_settings(server.getsockname()[1])
        env |= {"GRAPH_CACHE_REMOTE": "s3://graphs", "GRAPH_CACHE_REMOTE_TIMEOUT": 1}
        done = cli("warm", *tiny, env=env).ok()
        assert (done.statuses, len(done.warnings)) == (["compiled"] * 2, 1)
        assert cli("warm", *tiny, env=env).ok().warnings == []
        assert "cannot reach s3://graphs" in cli("pull", "s3://graphs", env=env).refusal()


def test_an_interrupted_push_and_pull_move_only_the_rest(bundle, tmp_path):
    small, remote = ["--cache-dir", tmp_path / "small"], tmp_path / "remote"
    dying = """
        import os
        from graph_backend.cache.shipping.remote import Remote
        real, calls = Remote.{0}, iter(range({1}))
        def call(self, name, *rest):
            if next(calls, None) is None:
                if rest:  # the file is left half written
                    real(self, name, 1, lambda path: self._files.pipe_file(path, b"#"))
                os._exit(9)
            return real(self, name, *rest)
        Remote.{0} = call
        """
    assert cli("push", remote, *small, prelude=dying.format("_put", 4)).code == 9
    pushed = cli("push", f"file://{remote}", *small, "--json").json
    assert (pushed["entries"], pushed["present"]) == (1, 1)
    assert cli("pull", remote, prelude=dying.format("read", 5)).code == 9
    pulled = cli("pull", remote, "--json").json
    assert (pulled["entries"], pulled["present"], pulled["bytes"]) == (1, 1, len("# a") + 1)
    assert cli("verify", "--json").json["sound"] == 2


def test_read_only_layers_lie_under_the_root(warmed, cache, tmp_path):
    (_, layer), options = warmed
    before, env = caches.files(layer), {"GRAPH_CACHE_READONLY_DIRS": f"{tmp_path}:{layer}"}
    assert_hits(options, env=env)
    assert not cache.exists()
    grown = cli("warm", *options, "--batch-sizes", "1,2,64", env=env)
    assert (grown.statuses, caches.files(layer)) == (["compiled", "hit", "hit"], before)
    for path in layer.glob("objects/*/*"):
        path.write_bytes(b"")
    assert cli("warm", *options, env=env).statuses == ["compiled"] * 2
    assert_hits(options, env=env)


def test_unsigned_and_altered_remote_entries_are_refused(warmed, tmp_path, cache):
    (builder, options), remote = warmed, tmp_path / "remote"
    cli("push", remote, *builder).ok()
    refused = cli("pull", remote, env=KEY)
    assert (refused.code, "is not signed" in refused.err, cache.exists()) == (1, True, False)
    assert cli("push", remote, *builder, "--json", env=KEY).json["entries"] == 3
    assert "another key" in cli("pull", remote, env={"GRAPH_CACHE_SIGNING_KEY": "other"}).err
    for path in remote.glob("*/objects/*/*"):
        path.write_bytes(path.read_bytes().replace(b"torch", b"evil_"))
    done = cli("warm", *options, env=KEY | {"GRAPH_CACHE_REMOTE": remote})
    assert (done.statuses, "refusing" in done.warnings[0]) == (["compiled"] * 2, True)


def test_a_forger_who_fixes_every_checksum_is_stopped_by_the_signature(bundle, tmp_path, cache):
    from graph_backend.cache.shipping.signing import SignedDocument

    small, forged = tmp_path / "small", tmp_path / "forged"
    assert "is not signed" in cli("import", bundle, env=KEY).refusal()
    cli("export", bundle, "--cache-dir", small, env=KEY).ok()
    caches.rewrite_pieces(small, lambda source: source + b" # altered")
    cli("export", tmp_path / "altered", "--cache-dir", small).ok()

    def resigned(name, content):
        if not name.startswith("entries"):
            return content
        signature = SignedDocument.decode(zipfile.ZipFile(bundle).read(name)).signature
        return SignedDocument.decode(content).model_copy(update={"signature": signature}).encode()

    rezip(tmp_path / "altered", forged, resigned)
    assert "was altered" in cli("import", forged, env=KEY).refusal()
    assert not cache.exists()


def rezip(source, target, change=lambda name, content: content, extra=()):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            if (content := change(name, old.read(name))) is not None:
                new.writestr(name, content)
        for member, content in extra:
            new.writestr(member, content)
    return target


def link(name):
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o120777 << 16
    return member


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"extra": [("../escaped", "x")]}, "no file of a bundle"),
        ({"extra": [("objects/../../escaped", "x")]}, "no file of a bundle"),
        ({"extra": [("/escaped", "x")]}, "no file of a bundle"),
        ({"extra": [(link("objects/00/" + "0" * 32), "../..")]}, "no file of a bundle"),
        ({"extra": [("objects/00/" + "0" * 32, bytes(40_000_000))]}, "expands to"),
        ({"change": lambda name, content: content.replace(b"# b", b"# c")}, "checksum"),
        ({"change": lambda name, content: None if content == b"b" else content}, "is missing"),
        ({"change": lambda name, content: None if b"# b" in content else content}, "is missing"),
        ({"change": lambda name, content: None if "entries" in name else content}, "not those"),
        (
            {"change": lambda n, content: re.sub(rb'n":\d,', b'n":99,', content)},
            "format version 99",
        ),
    ],
)
def test_a_bad_bundle_is_refused_before_anything_is_written(bundle, tmp_path, cache, how, message):
    line = cli("import", rezip(bundle, tmp_path / "bad", **how)).refusal()
    assert message in line
    assert "nothing was written" in line
    assert not cache.exists()
    assert not list(tmp_path.parent.glob("escaped")) + list(tmp_path.glob("escaped"))


def test_a_bundle_that_was_unzipped_and_zipped_again(bundle, tmp_path):
    shutil.unpack_archive(bundle, tmp_path / "unzipped", "zip")
    again = shutil.make_archive(tmp_path / "again", "zip", tmp_path / "unzipped")
    assert cli("import", again, "--model", "a", "--json").json["entries"] == 1


def test_a_failed_export_keeps_the_old_file(bundle):
    before = bundle.read_bytes()
    assert "has no entry" in cli("export", bundle).refusal()
    assert (bundle.read_bytes(), list(bundle.parent.glob(".*"))) == (before, [])


def test_managing_a_cache_runs_nothing_that_it_stores(bundle, tmp_path):
    cli("import", bundle, prelude=NOTHING_RUNS).ok()
    entry = json.loads(cli("list", "--json", prelude=NOTHING_RUNS).out)[0]["id"]
    for command in (["show", entry], ["verify"], ["stats"], ["push", tmp_path / "r"], ["prune"]):
        cli(*command, prelude=NOTHING_RUNS).ok()


@pytest.mark.parametrize("kind", ["folder", "s3"])
def test_a_push_repairs_wrong_bytes_of_the_right_size(kind, request, cache, tmp_path, monkeypatch):
    url = request.getfixturevalue("s3") if kind == "s3" else str(tmp_path / "remote")
    caches.publish(cache, "a")
    remote, layout = remotes.Remote(url, 60), Layout(cache)
    transfer.send(layout, remote, b"key", None)
    names = [*remote.sizes("objects"), *remote.sizes("entries")]
    for number, name in enumerate(names):
        content = b"".join(remote.read(name))
        remote.write(name, content[:-1] + b"?")
        # With no key, a repair of an object must leave the entry signed.
        pushed = transfer.send(layout, remote, b"key" if "entries" in name else None, None)
        assert (pushed.entries, pushed.bytes) == (1, len(content))
        pulled = transfer.receive(Layout(tmp_path / str(number)), remote, b"key", None)
        assert (pulled.entries, pulled.refused) == (1, [])
    if kind == "s3":
        monkeypatch.setattr(remotes, "_S3_PART", part := 5 * 2**20)  # the least that S3 takes
        large = caches.publish(cache, "large", pieces=[os.urandom(2 * part + 1)])
        [blob] = large.pieces[0].files.values()
        path = layout.blob(blob.digest)
        remote._files.put_file(str(path), f"{url}/ascend-graph/{layout.name(path)}", chunksize=part)
        read, real = [], remote.read
        monkeypatch.setattr(remote, "read", lambda name: read.append(name) or real(name))
        assert transfer.send(layout, remote, b"key", None).present == 1
        assert {name.partition("/")[0] for name in read} == {"entries"}


def test_a_cache_given_as_a_remote_loses_nothing(cache, tmp_path, caplog):
    caches.publish(cache, "a")
    caches.publish(root := tmp_path / "home/ascend-graph", "a")
    before = caches.files(root)
    assert "is a cache folder" in cli("push", root.parent).refusal()
    assert "is a cache folder" in cli("pull", root).refusal()
    assert cli("pull", root.parent).code == 1
    store = GraphStore(tmp_path / "empty", remote=Fallback(str(root), None, None))
    assert store.fetch(GraphKey({"name": "a"}), bool) is None
    assert (caches.files(root), "is a cache folder" in caplog.text) == (before, True)


SMALL_FILES = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))"


def test_a_full_disk_is_named_and_nothing_is_left_half_written(cache, tmp_path):
    caches.publish(cache, "a", pieces=[bytes(6000)])
    cli("export", bundle := tmp_path / "bundle").ok()
    cli("push", remote := tmp_path / "remote").ok()
    (full := tmp_path / "full").mkdir()
    into = ["--cache-dir", full]
    for command in (
        ["export", full / "b"],
        ["push", full],
        ["import", bundle, *into],
        ["pull", remote, *into],
    ):
        line = cli(*command, prelude=SMALL_FILES).refusal()
        assert re.search(rf"cannot write to {full}\S* \(File too large\); make room", line)
        assert set(caches.files(full).values()) <= {b"", b"# a"}
    no_output = "import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 1)"
    assert "standard output (No space left" in cli("list", prelude=no_output).refusal()


@pytest.mark.parametrize(("command", "signal"), [("export", 15), ("export", 9), ("import", 9)])
def test_a_killed_command_leaves_no_temporary_file_for_good(command, signal, bundle, tmp_path):
    root = tmp_path / ("small" if command == "export" else "new")
    dying = f"import os; os.replace = lambda *paths: os.kill(os.getpid(), {signal})"
    assert cli(command, bundle, "--cache-dir", root, prelude=dying).code in (-9, 128 + 15)
    assert len(list(tmp_path.rglob("*.tmp"))) == (signal == 9)
    cli(command, bundle, "--cache-dir", root).ok()
    assert not list(tmp_path.rglob("*.tmp"))


def test_export_replaces_no_link_and_no_pipe(bundle, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (alias := tmp_path / "alias").symlink_to(bundle)
    assert "name a file" in cli("export", pipe, "--cache-dir", tmp_path / "small").refusal()
    cli("export", alias, "--cache-dir", tmp_path / "small").ok()
    assert (pipe.is_fifo(), alias.is_symlink()) == (True, True)


@pytest.mark.parametrize(
    "url",
    [
        "http://me:SECRET@127.0.0.1:{}/x",
        "http://127.0.0.1:{}/x?token=SECRET",
        "http://127.0.0.1:{}/x?token=a@SECRET",
        "s3://me:SECRET/SECRET@graphs/x",
        "unknown://me:SECRET?SECRET,SECRET@127.0.0.1:{}",
    ],
)
def test_credentials_in_a_url_are_never_shown(url, cache, caplog):
    caches.publish(cache, "a")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = url.format(port := closed.getsockname()[1])
        env = s3_settings(port) | {"GRAPH_CACHE_REMOTE_TIMEOUT": 2}
        for command in (["push", url], ["export", url], ["list", "--cache-dir", url]):
            done = cli(*command, env=env)
            assert (done.code != 0, "SECRET" in done.out + done.err) == (True, False)
