"""Bundles, remotes, layers and signatures."""

import json
import os
import re
import shutil
import socket
import zipfile

import pytest
from support import caches, s3
from support.processes import NO_BUILDING, cli

from graph_backend.cache.signing import SignedDocument

KEY = {"GRAPH_CACHE_SIGNING_KEY": "one secret"}
NOTHING_RUNS = """
import sys
def refuse(event, given):
    if event == "pickle.find_class" or (event == "compile" and "EVIL" in str(given[0])):
        raise SystemExit("stored content was run")
sys.addaudithook(refuse)
"""


@pytest.fixture(scope="module")
def built(llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    options = ["--model", llama, "--compiler", "fx", "--batch-sizes", "2,64", "--json"]
    cli("warm", *options, "--kv-budget", "66MiB", "--cache-dir", root).ok()
    return root, options


@pytest.fixture
def warmed(built, tmp_path):
    """Another machine's cache, with a KV size that a slightly smaller budget reuses."""
    root, options = built
    shutil.copytree(root, tmp_path / "builder")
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


def test_an_interrupted_push_and_pull_move_only_the_rest(bundle, tmp_path):
    small, remote = ["--cache-dir", tmp_path / "small"], tmp_path / "remote"
    dying = """
        import os
        real, calls = os.replace, iter(range(4))
        def replace(source, target):
            if os.path.isdir(os.path.dirname(target)) and next(calls, None) is None:
                os._exit(9)
            real(source, target)
        os.replace = replace
        """
    assert cli("push", remote, *small, prelude=dying).code == 9
    pushed = cli("push", f"file://{remote}", *small, "--json").json
    assert (pushed["entries"], pushed["present"]) == (1, 1)
    assert cli("pull", remote, prelude=dying.replace("4", "6")).code == 9
    pulled = cli("pull", remote, "--json").json
    assert (pulled["entries"], pulled["present"], pulled["bytes"]) == (1, 1, len("# a") + 1)
    assert not list(tmp_path.rglob("*.tmp"))
    assert cli("verify", "--json").json["sound"] == 2


def test_a_remote_carries_entries_and_their_kv_plan(warmed, tmp_path):
    (builder, options), remote = warmed, tmp_path / "remote"
    cli("push", remote, *builder).ok()
    assert cli("pull", remote, "--json").json["plans"] == 1
    assert_hits(options)
    on_demand = [*options, "--cache-dir", tmp_path / "replica"]
    assert_hits(on_demand, env={"GRAPH_CACHE_REMOTE": remote})
    assert_hits(on_demand)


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
        env = s3.settings(port) | {"GRAPH_CACHE_REMOTE_TIMEOUT": 2}
        for command in (["push", url], ["export", url], ["list", "--cache-dir", url]):
            done = cli(*command, env=env)
            assert (done.code != 0, "SECRET" in done.out + done.err) == (True, False)
