"""The runner's prompts, sampling options and streams."""

import contextlib
import gc
import os
import pty
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.direct import command
from support.models import save_tiny, stock_tokens, token_prompts
from support.processes import cli
from tokenizers import Tokenizer, decoders, models

from graph_backend import GraphError, ModelRunner
from graph_backend.runner.serve.request import Sampling
from graph_backend.runner.serve.sampling import Sampler, sample

TALK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
PROMPTS = token_prompts(5, 17, 9)


@pytest.fixture(scope="module")
def runner(llama):
    return ModelRunner(llama, max_num_seqs=2, max_model_len=64, kv_cache_memory_bytes=4 * 8192)


@pytest.fixture(scope="module")
def stock(llama):
    return transformers.AutoModelForCausalLM.from_pretrained(llama).requires_grad_(False)


def joined(parts):
    *earlier, last = parts = list(parts)
    assert [part.finish_reason for part in earlier] == [None] * len(earlier)
    logprobs = last.logprobs and [place for part in parts for place in part.logprobs]
    tokens = [token for part in parts for token in part.token_ids]
    text = "".join(part.text for part in parts)
    return type(last)(text, tokens, last.finish_reason, last.prompt_tokens, logprobs)


def test_messages_text_and_tokens_in_one_call(runner, llama):
    results = runner.generate([TALK, "raw text", [1, 2, 3]], 6)
    expected = stock_tokens(llama, ["<Be brief.><Hi>", "raw text", [1, 2, 3]], 6)
    assert [result.token_ids for result in results] == expected
    assert [result.prompt_tokens for result in results] == [15, 8, 3]
    in_parts = [TALK[0], {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert runner.generate(TALK, 6) == runner.generate([in_parts], 6, chat=True) == results[:1]


@pytest.mark.parametrize(
    "talk",
    [[{"role": "user"}], [{"content": "x"}], [TALK[0], "x"], [{"role": "u", "content": [{}]}]],
)
def test_bad_messages(runner, talk):
    with pytest.raises(GraphError, match="is no message"):
        runner.generate([talk])


@pytest.mark.parametrize(
    "options",
    [
        {"top_k": -2},
        {"repetition_penalty": 0},
        {"stop": [""]},
        {"stop": 5},
        {"logprobs": 1.5},
        {"max_tokens": [1, 2]},
        {"seed": [1, 2]},
        {"max_tokens": [0]},
    ],
)
def test_bad_options_are_refused_before_a_stream_starts(runner, options):
    for call in (runner.generate, runner.stream):
        with pytest.raises(GraphError, match=next(iter(options))):
            call("Hello", **options)


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ({}, [16, 34, 32, 21, 0, 46, 33, 14]),
        ({"top_k": 9, "top_p": 0.8, "repetition_penalty": 1.3}, [14, 46, 8, 26, 14, 39, 20, 33]),
    ],
)
def test_a_seed_keeps_the_tokens_that_it_was_released_with(options, tokens):
    [sampling] = Sampling.for_prompts(1, 1, temperature=0.9, seed=7, **options)
    sampler = Sampler(sampling, [1, 2], torch.device("cpu"))
    assert [sample([sampler], torch.arange(50.0).sin()[None])[0].token for _ in tokens] == tokens


def test_each_prompt_has_its_own_length_and_seed(runner):
    together = runner.generate(PROMPTS, [3, 9, 1], temperature=2, seed=[7, 8, 9])
    pairs = zip(PROMPTS, (3, 9, 1), (7, 8, 9), strict=True)
    assert together == [runner.generate([p], n, temperature=2, seed=s)[0] for p, n, s in pairs]
    assert [len(result.token_ids) for result in together] == [3, 9, 1]


@pytest.mark.parametrize("penalty", [0.5, 3.0])
def test_repetition_penalty_is_transformers(runner, stock, penalty):
    [result] = runner.generate(PROMPTS[1:2], 30, repetition_penalty=penalty)
    expected = stock.generate(
        torch.tensor(PROMPTS[1:2]), max_new_tokens=30, repetition_penalty=penalty
    )
    assert result.token_ids == expected[0, 17:].tolist()
    assert result != runner.generate(PROMPTS[1:2], 30)[0]


def test_top_k_and_logprobs_follow_the_models_own_logits(runner, stock):
    how = {"temperature": 50, "top_k": 4, "seed": 0}
    [result] = runner.generate(PROMPTS[:1], 40, logprobs=2, **how)
    logprobs = stock(torch.tensor([PROMPTS[0] + result.token_ids])).logits[0, 4:-1].log_softmax(1)
    for token, place, row in zip(result.token_ids, result.logprobs, logprobs, strict=True):
        ranking = row.argsort(descending=True).tolist()
        assert place.keys() == {token, *ranking[:2]}
        for each, found in place.items():
            assert found.logprob == pytest.approx(row[each].item(), abs=1e-3)
            assert found.rank == ranking.index(each) + 1
    chosen = [place[token] for token, place in zip(result.token_ids, result.logprobs, strict=True)]
    assert {each.rank for each in chosen} == {1, 2, 3, 4}
    assert "".join(each.decoded_token for each in chosen) == result.text
    assert runner.generate(PROMPTS[:1], 40, **how)[0].logprobs is None


@pytest.fixture(scope="module")
def whole(runner):
    return runner.generate(PROMPTS[:1], 24)[0]


@settings(max_examples=40)
@given(start=st.integers(0, 12), length=st.integers(1, 5), ends_otherwise=st.booleans())
def test_a_stop_string_cuts_the_text_in_a_stream_too(runner, whole, start, length, ends_otherwise):
    stop = whole.text[start : start + length] + "§" * ends_otherwise
    how = {"stop": ["never", stop], "logprobs": 0}
    [result] = runner.generate(PROMPTS[:1], 24, **how)
    assert result.text == whole.text.partition(stop)[0]
    assert result.finish_reason == ("length" if ends_otherwise else "stop")
    assert result.token_ids == whole.token_ids[: len(result.token_ids)]
    assert joined(runner.stream(PROMPTS[0], 24, **how)) == result


@pytest.mark.parametrize("kind", ["byte fallback", "byte level", "cleaned up"])
def test_a_stream_adds_up_although_later_tokens_change_earlier_text(kind, tmp_path):
    pieces, decoder = {
        "byte fallback": (["<0xC3>", "<0xA9>", "<0xC3>", "a", "<s>"], decoders.ByteFallback()),
        "byte level": (["Ã", "©", "â", "a", "<s>"], decoders.ByteLevel()),
        "cleaned up": ([" ", "n", "'", "t", ".", "<s>"], decoders.Fuse()),
    }[kind]
    pieces = list(dict.fromkeys(pieces))
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.decoder = decoder
    model = save_tiny(tmp_path, vocab_size=len(pieces))
    served = ModelRunner(model)
    served._engine.text.tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        clean_up_tokenization_spaces=kind == "cleaned up",
        clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output=True,
    )
    for seed in range(6):
        how = {"max_tokens": 60, "temperature": 100, "seed": seed}
        parts = list(served.stream([1], **how))
        assert joined(parts) == served.generate([[1]], **how)[0]
        assert sum(bool(part.text) for part in parts) > 5


def test_a_stream_that_is_dropped_frees_its_blocks(runner):
    scheduler = runner._engine.serving.scheduler
    runner.stream("never started")
    stream = runner.stream(PROMPTS[0], 59)
    assert len(next(stream).token_ids) == 1
    assert scheduler.free_blocks == 0
    del stream
    gc.collect()
    assert scheduler.free_blocks == 4


def test_an_open_stream_blocks_no_other_call(runner):
    expected = runner.generate(PROMPTS, 40)
    streams = [runner.stream(prompt, 40) for prompt in PROMPTS]
    firsts = list(map(next, streams))
    assert runner.generate(PROMPTS, 40) == expected
    assert [joined([first, *rest]) for first, rest in zip(firsts, streams, strict=True)] == expected
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda each: joined(runner.stream(each, 40)), PROMPTS)) == expected


def test_revisions(tmp_path, llama, monkeypatch):
    """As the hub's cache on disk keeps them."""
    home = tmp_path / "models--me--tiny"
    (home / "refs").mkdir(parents=True)
    folders = {}
    for seed, name in enumerate(("main", "other")):
        (home / "refs" / name).write_text(commit := str(seed) * 40)
        folders[name] = save_tiny(home / "snapshots" / commit, seed=seed)
    given = "generate", "--model", "me/tiny", "--enforce-eager", "--json", "--prompt", "Hi"
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = command(*given, "--revision", "other")
    assert done.tokens == stock_tokens(folders["other"], ["Hi"], 16)
    with pytest.raises(GraphError, match="has no revisions"):
        ModelRunner(llama, revision="other")


def test_the_command_line_has_the_same_options(runner, tiny):
    flags = ["--system", "Be brief.", "--prompt", "Hi", "--prompt", "Ho", "--max-tokens", "9,4"]
    flags += ["--temperature", "2", "--top-k", "5", "--repetition-penalty", "1.5", "--seed", "1,2"]
    talks = [TALK, [TALK[0], {"role": "user", "content": "Ho"}]]
    how = {"temperature": 2, "top_k": 5, "repetition_penalty": 1.5, "seed": [1, 2], "logprobs": 1}
    stop = runner.generate(talks, [9, 4], **how)[0].text[3:5]
    outputs = cli("generate", *tiny, *flags, "--logprobs", "1", "--stop", stop).json["outputs"]
    for output, result in zip(
        outputs, runner.generate(talks, [9, 4], stop=stop, **how), strict=True
    ):
        assert (output["text"], output["prompt_tokens"]) == (result.text, 15)
        assert [[*map(int, place)] for place in output["logprobs"]] == [*map(list, result.logprobs)]


def test_a_terminal_gets_text_while_steps_are_still_to_come(llama):
    ours, theirs = pty.openpty()
    flags = "--model", llama, "--enforce-eager", "--prompt", "Hi", "--max-tokens", "8"
    to_terminal = f"""
        import os
        for stream in (1, 2):
            os.dup2(os.open({os.ttyname(theirs)!r}, os.O_WRONLY | os.O_NOCTTY), stream)
    """
    env = {"VLLM_ASCEND_MODEL_EXECUTE_TIME_OBSERVE": "1"}
    cli("generate", *flags, env=env, prelude=to_terminal).ok()
    os.set_blocking(ours, False)
    shown = b""
    with contextlib.suppress(BlockingIOError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    os.close(theirs)
    assert len(re.findall(rb"ms\r\n[^d]+decode step", shown)) >= 3
