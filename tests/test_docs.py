"""The manual's examples run as they are written, and its links and names are right.

Every `sh` and `python` block runs here, unless its fence names one of `NEEDS`.
"""

import re
import runpy
import shlex
import shutil
import string

import botocore.session
import pytest
import transformers
import typer
from moto.server import ThreadedMotoServer
from support import manual
from support.manual import PAGES, PROJECT
from support.models import SMOL, save_tiny

from graph_backend.cli.app import app
from graph_backend.settings.schema import ProcessSettings, Settings

NEEDS = {
    "checkout": "It installs the project or runs its tests.",
    "npu": "It needs a device.",
    "obs": "It needs an account with Huawei Cloud.",
    "sentence-transformers": "tests/environments has that library, and the same example.",
    "source": "It changes the package, as tests/test_extending.py does.",
    "vllm": "tests/with_vllm/test_docs.py runs it.",
}
COMMANDS = typer.main.get_command(app).commands


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A folder comes before a name on the hub, so these stand in for the documented models."""
    root = tmp_path_factory.mktemp("checkpoints")
    save_tiny(root / SMOL, num_hidden_layers=1, max_position_embeddings=1024)
    encoder = root / "sentence-transformers/all-MiniLM-L6-v2"
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=128, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(encoder)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
    (encoder / "vocab.txt").write_text("\n".join(words))
    return root


@pytest.fixture
def folder(checkpoints, tmp_path):
    return shutil.copytree(checkpoints, tmp_path / "work")


@pytest.fixture(scope="module")
def s3():
    """The variables that lead to `s3://my-bucket`, on loopback."""
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    address = "http://{}:{}".format(*server.get_host_and_port())
    variables = {
        "AWS_ENDPOINT_URL": address,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        botocore.session.Session().create_client("s3").create_bucket(Bucket="my-bucket")
    yield variables
    server.stop()


@pytest.mark.parametrize("page", manual.pages_that_run("sh"))
def test_the_commands_run(page, folder, s3):
    manual.run_shell(page, folder, env=s3)


@pytest.mark.parametrize("page", manual.pages_that_run("python"))
def test_the_programs_run(page, folder):
    manual.run_python(page, folder)


def test_a_block_is_left_out_only_for_a_known_reason():
    for page in PAGES:
        for block in manual.blocks(page):
            assert block.needs is None or block.needs in NEEDS, page
            assert block.language in ("sh", "python", "text", "dockerfile", "ini", "yaml"), page


def options_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag[:2] == "--"}


def test_each_command_that_is_shown_exists():
    """This also covers the blocks that are left out, and commands inside sentences."""
    targets = " ".join(re.findall(r"(?m)^([\w./ -]+):", (PROJECT / "Makefile").read_text())).split()
    for page in PAGES:
        text = page.read_text(encoding="utf-8").replace("\\\n", "")
        for name, rest in re.findall(r"graph-cache ([a-z]+)([^`#\n]*)", text):
            ours = shlex.split(f"{rest} ".partition(" -- ")[0])
            assert {word for word in ours if word[:2] == "--"} <= options_of(COMMANDS[name]), page
        assert set(re.findall(r"(?m)(?:^|`)make ([\w./-]+)(?:`|  |$)", text)) <= set(targets), page
        for tool in re.findall(r"tools/\w+\.py", text):
            assert (PROJECT / tool).exists(), page
        benchmarks = runpy.run_path(str(PROJECT / "tools/benchmark/__main__.py"))["NAMES"]
        assert set(re.findall(r"tools/benchmark (\w+)", text)) <= set(benchmarks), page


def test_the_reference_has_every_command_and_setting():
    reference = "".join(
        (PROJECT / "docs" / name).read_text(encoding="utf-8")
        for name in ("commands.md", "settings.md")
    )
    names = set(COMMANDS).union(*map(options_of, COMMANDS.values()))
    for source in (*Settings.sources().values(), *ProcessSettings.sources().values()):
        names |= {key.removeprefix("torchair_graph_config") for key in source.keys}
        names |= {source.variable} - {None}
    assert names - set(re.findall(r"[\w.-]+", " ".join(re.findall("`(.+?)`", reference)))) == set()


def anchors(page):
    """As GitHub makes them from the headings."""
    tokens = manual.tokens(page)
    headings = [tokens[at + 1] for at, token in enumerate(tokens) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", each.content.lower()).replace(" ", "-") for each in headings}


def links(page):
    for token in manual.tokens(page):
        for child in token.children or ():
            address = child.attrs.get("href") or child.attrs.get("src")
            if address and "://" not in address:
                path, _, anchor = address.partition("#")
                yield (page.parent / path if path else page).resolve(), anchor


def test_the_links_resolve():
    known = {page.resolve(): anchors(page) for page in PAGES}
    broken = [
        f"{page.name}: {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in known[target])
    ]
    assert broken == []
    assert known.keys() <= {PAGES[0].resolve(), *(target for target, _ in links(PAGES[0]))}


def test_the_tables_have_the_benchmarks_figures():
    tool = runpy.run_path(str(PROJECT / "tools/benchmark/tables.py"))
    for page in tool["PAGES"]:
        text = page.read_text(encoding="utf-8")
        assert "<!-- table: " in text
        assert tool["refreshed"](text) == text, "run tools/benchmark/tables.py"
