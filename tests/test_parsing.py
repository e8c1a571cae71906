"""Input as people write it; and whatever is written, a value or one of our errors."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import caches
from support.processes import cli

from graph_backend import GraphError
from graph_backend.cache import bundle, transfer
from graph_backend.cache.key import digest
from graph_backend.cache.kinds.graph import GraphRecord
from graph_backend.cache.layered import Cache
from graph_backend.settings import additional_config, load, parse_options, parsing, text_file
from graph_backend.settings.sources import OPTIONS

anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.text("019.,[] kGiBd-e"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
SAVED_AS = {
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF and blank lines": lambda text: ("\n" + text.replace("\n", "\r\n \r\n")).encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize(
    ("parse", "spellings", "value"),
    [
        (
            parsing.batch_sizes,
            ["1,2,4", "1, 2, 4", "[1,2,4]", " 4 2 1 1,", [4, "2", 1]],
            (1, 2, 4),
        ),
        (parsing.size, ["10GB", "10 gb", "10g", "10000000000", 1e10], 10**10),
        (parsing.size, ["10 GiB", "10gib", "10G", "10Gi"], 10 * 2**30),
        (parsing.size, ["1.5g", "1500MB"], 1_500_000_000),
        (parsing.age, ["30d", "30 Days", "720H"], 30 * 86400),
        (parsing.switch, ["False", "off", 0, " NO "], False),
        (parsing.mapping, ['{"a": true}', "{'a': True}", {"a": True}], {"a": True}),
        (parsing.length, ["8K", "8192", 8192], 8192),
        (parsing.dtype, ["BF16", "torch.bfloat16"], "bfloat16"),
    ],
)
def test_spellings(parse, spellings, value):
    assert [parse("it", spelling) for spelling in spellings] == [value] * len(spellings)


@given(st.integers(0, 10**12), st.sampled_from(["kB", "MB", "GB"]), st.sampled_from(["", " "]))
def test_sizes_are_exact(count, unit, space):
    assert parsing.size("it", f"{count}{space}{unit}") == count * 1000 ** ("kMG".index(unit[0]) + 1)


@settings(max_examples=600)
@given(st.sampled_from([*OPTIONS, "config"]), anything)
def test_any_option_gives_a_value_or_one_line(name, value):
    try:
        load(parse_options({"model": "m", name: value}))
    except GraphError as error:
        assert len(str(error)) < 2000


@settings(max_examples=400)
@given(st.sampled_from(additional_config.KEYS), anything)
def test_any_setting_or_age_gives_a_value_or_our_error(name, value):
    group, _, key = name.rpartition(".")
    with contextlib.suppress(GraphError):
        assert parsing.age("it", value) >= 0
    with contextlib.suppress(GraphError):
        keys = {group: {key: value}} if group else {key: value}
        assert load({"additional_config": keys, "max_num_seqs": 3}).buckets()[-1] == 3


@given(st.data())
def test_a_changed_record_is_never_taken_for_the_original(data):
    record = caches.entry("a").record
    content = record.encode()
    at = data.draw(st.integers(0, len(content) - 1))
    changed = content[:at] + data.draw(st.binary(max_size=3)) + content[at + 1 :]
    if changed != content:
        with pytest.raises(GraphError):
            GraphRecord.decode(changed)
    # With a checksum to match, only the fields' own rules are left.
    head, fields = content[:32], changed[66:]
    with contextlib.suppress(GraphError):
        assert len(GraphRecord.decode(head + digest(fields).encode() + b'",' + fields).id) == 32


@given(st.text(st.characters(codec="utf-8")).map("/{}".format), st.binary())
def test_any_path_is_stored_as_a_label(text, path):
    label = text + path.decode(errors="surrogateescape")
    assert GraphRecord.decode(caches.entry("a", model=label).record.encode()).model.startswith(text)


@settings(max_examples=300)
@given(st.floats(0, 1, exclude_max=True), st.binary(max_size=4), st.integers(0, 4))
def test_a_changed_bundle_imports_whole_or_not_at_all(where, inserted, removed):
    with tempfile.TemporaryDirectory() as scratch:
        source, target, file = (Path(scratch, name) for name in ("source", "target", "bundle"))
        caches.publish(source, "a")
        with bundle.writing(file, None) as store:
            transfer.copy(Cache(source).root, store, None)
        at = int(where * len(content := file.read_bytes()))
        file.write_bytes(content[:at] + inserted + content[at + removed :])
        try:
            with bundle.reading(file, None) as store:
                transfer.copy(store, Cache(target).root, None)
        except GraphError:
            assert not target.exists()
        else:
            assert caches.files(target) == caches.files(source)


@pytest.mark.parametrize("form", SAVED_AS)
def test_files_as_they_are_saved(form, llama, tmp_path):
    config = f"Model: {llama}\nmax-num-seqs: 2\nDTYPE: Float32\nenforce_eager: TRUE\n"
    results = []
    for save in (str.encode, SAVED_AS[form]):
        (tmp_path / "config").write_bytes(save(config))
        (tmp_path / "prompts").write_bytes(save("café au lait\nthé\n"))
        files = ["--config", tmp_path / "config", "--prompts-file", tmp_path / "prompts"]
        results.append(cli("generate", *files, "--json").json["outputs"])
    assert len(results[0]) == 2
    assert results[0] == results[1]


def test_limits_and_ambiguous_files_are_refused(tiny, tmp_path):
    (tmp_path / "latin").write_bytes("ok\ncafé\n".encode("latin-1"))
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(65 * 2**20)
    for arguments, message in (
        (["--prompts-file", tmp_path / "latin"], "line 2"),
        (["--prompts-file", tmp_path / "huge"], "limit of 64 MiB"),
        (["--config", tmp_path / "huge"], "limit of 1 MiB"),
        (["--batch-sizes", ",".join(map(str, range(1, 600)))], "more than 512 sizes"),
    ):
        assert message in cli("generate", *tiny, *arguments).refusal(2)
    with pytest.raises(GraphError, match="limit of 16 MiB"):
        GraphRecord.decode(bytes(17 * 2**20))


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")))
def test_utf_8_is_never_taken_for_another_encoding(text):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(text.encode())
        assert text_file.read("it", file.name, 10**6) == text


def test_a_huge_prompt_is_refused_without_being_tokenized(tiny, tmp_path):
    (tmp_path / "prompts").write_text("short\n" + "word " * 12_000_000)
    prelude = """
        import transformers
        real = transformers.PreTrainedTokenizerBase.__call__
        def bounded(self, text, **more):
            assert len(text) < 10_000
            return real(self, text, **more)
        transformers.PreTrainedTokenizerBase.__call__ = bounded
        """
    done = cli("generate", *tiny, "--prompts-file", tmp_path / "prompts", prelude=prelude)
    assert "prompt 2 has over 256 tokens, and max_model_len is 128" in done.refusal()
