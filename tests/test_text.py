"""A reply's text and its end, with a tokenizer like Llama 2's. They are as in vLLM."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import direct
from support.models import save_tiny
from tokenizers import decoders

WORDS = ["▁", "a", "b", "c", "d", "▁a", "▁b", "▁c", "▁d", "▁▁"]
PIECES = ["<unk>", "<s>", "<|end|>", "</s>", *WORDS, *(f"<0x{byte:02X}>" for byte in range(256))]
IDS = {piece: at for at, piece in enumerate(PIECES)}


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.LlamaTokenizer(vocab=IDS, merges=[("▁", letter) for letter in "abcd"])


@pytest.fixture(scope="module")
def starts(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_tiny(folder, vocab_size=len(PIECES), eos_token_id=IDS["<|end|>"], num_hidden_layers=1)
    tokenizer.save_pretrained(folder)
    cache = tmp_path_factory.mktemp("cache")
    full, again = (
        direct.start(folder, cache_dir=cache),
        direct.direct_start(folder, cache_dir=cache),
    )
    assert not again.has_imported_transformers
    return {"full": full, "direct": again}


@pytest.fixture(scope="module", params=["full", "direct"])
def answer(starts, request):
    """The result when the model says these tokens, which a stream must add up to."""
    program = starts[request.param].program.run(f"""
        def said(call, prompt):
            rows = iter(torch.eye({len(PIECES)})[tokens, None])
            runner._engine.serving.prefill = runner._engine.serving.decode = lambda *_: next(rows)
            return list(call(prompt, len(tokens), **how))
    """)

    def answer(prompt, reply, **how):
        given = {"prompt": prompt, "tokens": [IDS.get(each, each) for each in reply], "how": how}
        both = "said(runner.generate, [prompt]), said(runner.stream, prompt)"
        [result], parts = program.value(both, **given)
        assert "".join(part.text for part in parts) == result.text
        assert [token for part in parts for token in part.token_ids] == result.token_ids
        return result

    return answer


def in_bytes(text):
    return [IDS[f"<0x{byte:02X}>"] for byte in text.encode()]


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        ("a b", " c d"),
        ("a ", " c d"),
        ("a\n", " c d"),
        ("世界世界世界世界", " c d"),
        ([IDS["▁a"], *[IDS["</s>"]] * 40], " c d"),
        ([IDS["<s>"]], "c d"),
    ],
)
def test_the_space_before_the_first_word(answer, prompt, text):
    result = answer(prompt, ["▁c", "▁d"], logprobs=0)
    assert result.text == text
    assert [each.decoded_token for at in result.logprobs for each in at.values()] == [" c", " d"]


def test_a_stop_string_sees_that_space_and_none_of_the_prompt(answer):
    result = answer("a b", ["▁c", "▁d"], stop=" c")
    assert (result.text, result.token_ids, result.finish_reason) == ("", [IDS["▁c"]], "stop")
    assert answer("a b", ["▁c", "▁d"], stop=["b", "b c"]).text == " c d"


@pytest.mark.parametrize("before", ["世" * 20, "世" * 20 + "é", "世" * 20 + "\n"])
def test_a_stop_string_in_a_long_run_of_bytes_stops_at_once(answer, before):
    result = answer("a", in_bytes(before + "界世世"), stop="界")
    assert (result.text, result.token_ids) == (before, in_bytes(before + "界"))


def test_bytes_at_the_end_of_the_prompt(answer):
    first, *rest = in_bytes("世")
    assert answer([IDS["▁a"], first], [*rest, "▁c"]).text == "世 c"
    assert answer("a\n", [first, "▁c"]).text == "\ufffd c"


RUNS = st.sampled_from([*([IDS[each]] for each in (*WORDS, "<s>")), in_bytes("世"), in_bytes("\n")])
TOKENS = st.lists(RUNS, min_size=1, max_size=8).map(lambda runs: [t for run in runs for t in run])


@given(prompt=TOKENS, reply=TOKENS)
def test_the_text_is_that_of_the_decoder_that_vllm_uses(answer, tokenizer, prompt, reply):
    stream = decoders.DecodeStream(ids=prompt, skip_special_tokens=True)
    parts = [stream.step(tokenizer.backend_tokenizer, token) for token in reply]
    assert answer(prompt, reply).text == "".join(filter(None, parts))


@pytest.mark.parametrize("end", ["</s>", "<|end|>"])
def test_the_end_tokens_of_the_tokenizer_and_of_the_model(answer, end):
    result = answer("a", ["▁c", end, "▁d"])
    assert (result.text, len(result.token_ids), result.finish_reason) == (" c", 2, "stop")
    assert len(answer("a", ["▁c", end, "▁d"], ignore_eos=True).token_ids) == 3
