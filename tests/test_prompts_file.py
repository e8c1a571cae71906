"""JSON lines as a prompts file."""

import json

import pytest
from support.models import stock_tokens
from support.processes import cli

from graph_backend import GraphError
from graph_backend.cli.prompts import read_prompts

HI = {"role": "user", "content": "Hi"}
LINES = [
    {"id": "a\x1b\n", "prompt": "two\nlines", "messages": None},
    {"id": 0, "messages": [{"role": "system", "content": "Own"}, HI], "answer": 1},
    {"messages": [HI], "answer": 2},
]


def save(path, lines=LINES):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def generate(model, file, *flags):
    return cli("generate", "--model", model, "--enforce-eager", "--prompts-file", file, *flags)


@pytest.mark.parametrize(
    ("flags", "prompts"),
    [
        ([], ["x", "two\nlines", "<Own><Hi>", "<Hi>"]),
        (["--chat"], ["<x>", "<two\nlines>", "<Own><Hi>", "<Hi>"]),
        (["--system", "S"], ["<S><x>", "<S><two\nlines>", "<Own><Hi>", "<S><Hi>"]),
    ],
)
def test_prompts_messages_and_ids(llama, tmp_path, flags, prompts):
    file = save(tmp_path / "chats.JSONL")
    done = generate(llama, file, "--prompt", "x", "--max-tokens", 4, "--json", *flags)
    assert done.tokens == stock_tokens(llama, prompts, 4)
    assert [output["id"] for output in done.json["outputs"]] == [None, "a\x1b\n", 0, None]
    [warning] = done.warnings
    assert "ignoring 'answer' in" in warning
    assert done.err.count("--max-tokens cut 4 of 4 replies short") == 1


def test_plain_output_has_the_ids_and_says_which_limit_cut_a_reply(llama, tmp_path):
    file = save(tmp_path / "chats.jsonl")
    done = generate(llama, file, "--max-tokens", "1,99,1", "--max-model-len", 12).ok()
    labels = [line.split()[0] for line in done.out.split("\n") if line.startswith("[")]
    assert labels == [r"[a\x1b\n]", "[0]", "[3]"]
    assert done.err.splitlines()[-2:] == [
        "--max-tokens cut 2 of 3 replies short.",
        "--max-model-len cut 1 of 3 replies short.",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\n \n\n", "\n\ufeff"])
def test_as_people_save_it(tmp_path, encoding, end):
    texts = ["a\u2028b\x85c\u2029", "é\r\n", "🙂"]
    lines = (json.dumps({"prompt": text}, ensure_ascii=False) for text in texts)
    (tmp_path / "p.jsonl").write_bytes(end.join(lines).encode(encoding))
    assert [each.content for each in read_prompts(str(tmp_path / "p.jsonl"))] == texts


def test_another_encoding_is_refused_with_the_fix(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a"}', encoding="utf-16")
    with pytest.raises(GraphError, match=r"line 1 of .* is not UTF-8; save the file as UTF-8"):
        read_prompts(str(tmp_path / "p.jsonl"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("Hello", "column 1 is not JSON"),
        ('{"prompt": "a"} {"prompt": "b"}', "column 17 is not JSON"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        ('"Hello"', "no object"),
        ('{"text": "a"}', "neither"),
        ('{"prompt": "a", "messages": []}', "both"),
        ('{"prompt": ""}', "not empty"),
        ('{"prompt": ["a"]}', "give a text"),
        ('{"messages": []}', "one message or more"),
        ('{"messages": "Hi"}', "give a list"),
        ('{"messages": [1, 2]}', "is no message"),
        ('{"messages": [{"role": "user"}]}', "is no message"),
        (r'{"prompt": "\ud83d"}', "half of a character"),
        (r'{"messages": [{"role": "user", "content": "\udc00"}]}', "half of a character"),
        ('{"prompt": "a", "id": NaN}', "a text or a number"),
    ],
)
def test_a_bad_line_is_refused_by_its_number(tmp_path, line, cause):
    (tmp_path / "p.jsonl").write_text(f'{{"prompt": "a"}}\n\n{line}\n')
    with pytest.raises(GraphError, match=f"line 3 of .*p.jsonl: .*{cause}"):
        read_prompts(str(tmp_path / "p.jsonl"))


def test_a_bad_line_is_refused_before_any_weight_is_read(llama, tmp_path):
    file = save(tmp_path / "p.jsonl", [{"prompt": "a"}, {}])
    assert "line 2 of" in generate(tmp_path / "no model", file).refusal(2)
    for small in llama.glob("*.json"):
        (tmp_path / small.name).write_bytes(small.read_bytes())
    for line, cause in (({"prompt": "x" * 200}, "has 200 tokens"), (LINES[2], "no chat template")):
        save(file, [{"prompt": "a"}, line | {"answer": None}])
        refusal = generate(tmp_path, file, "--prompt", "a").refusal()
        assert ("line 2 of" in refusal, cause in refusal) == (True, True)


def test_json_lines_under_another_name_are_text_with_a_warning(tmp_path, caplog):
    assert read_prompts(str(save(tmp_path / "chats.txt")))[2].content == json.dumps(LINES[2])
    assert "name it *.jsonl" in caplog.text
