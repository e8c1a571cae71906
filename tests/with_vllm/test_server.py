"""`warm`, then `vllm serve` on loopback, through the official client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers
from support import caches, server
from support.models import save_tiny, stock_tokens
from support.processes import cli


def test_a_warmed_server(tmp_path, cache):
    model = save_tiny(tmp_path / "model", "qwen3", head_dim=16)
    flags = ["--max-num-seqs", "8", "--dtype", "float32"]
    warm = ["warm", "--engine", "vllm", "--model", model, *flags, "--json"]
    assert cli(*warm, "--check").statuses == ["miss"] * 4
    assert cli(*warm).ok().statuses == ["compiled"] * 4
    stored = caches.files(cache, "entries", "objects")

    ours = '{"enable_graph_mode": true, "graph_no_compile": true}'
    with server.serving(
        model, *flags, "--additional-config", ours, env={"CXX_COMPILER": "none"}
    ) as address:
        client = openai.OpenAI(base_url=f"{address}/v1", api_key="none", max_retries=0)
        check_chat(client, model)
        check_sampling(client, model)
        check_load(client, model)
        check_metrics(address)
    assert caches.files(cache, "entries", "objects") == stored


def complete(client, prompt="Hello", extra=None, **how):
    how = {"temperature": 0, "max_tokens": 12, **how}
    extra = {"return_token_ids": True, **(extra or {})}
    return client.completions.create(model="tiny", prompt=prompt, extra_body=extra, **how).choices[
        0
    ]


def check_chat(client, model):
    asked = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    whole = client.chat.completions.create(**asked, max_tokens=12).choices[0].message.content
    [tokens] = stock_tokens(model, ["<Hi>"], 12)
    assert whole == transformers.AutoTokenizer.from_pretrained(model).decode(tokens)
    chunks = list(client.chat.completions.create(**asked, max_tokens=12, stream=True))
    assert len(chunks) > 2
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole


def check_sampling(client, model):
    greedy = complete(client, [5, 6, 7], logprobs=1, echo=True)
    ids = torch.tensor([5, 6, 7, *greedy.token_ids])
    stock = transformers.AutoModelForCausalLM.from_pretrained(model)(ids[None]).logits[0, :-1]
    expected = stock.log_softmax(-1)[range(len(stock)), ids[1:]].tolist()
    assert greedy.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-3)

    seeded = [complete(client, temperature=1.5, seed=seed).token_ids for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]
    assert complete(client, logit_bias={"9": 100}).token_ids == [9] * 12
    assert set(complete(client, extra={"allowed_token_ids": [4, 8]}).token_ids) <= {4, 8}
    penalised = complete(client, logit_bias={"9": 20}, frequency_penalty=2, max_tokens=40)
    assert 0 < penalised.token_ids.count(9) < 40
    plain = complete(client)
    stopped = complete(client, stop=[stop := plain.text[4:6]])
    assert (stopped.text, stopped.finish_reason) == (plain.text.partition(stop)[0], "stop")
    delayed = complete(client, extra={"stop_token_ids": plain.token_ids[:1], "min_tokens": 5})
    assert len(delayed.token_ids) > 5
    assert len(complete(client, [5] * 120, max_tokens=8).token_ids) == 8  # to max_model_len


def check_load(client, model):
    prompts = [f"request {'x' * number}" for number in range(32)]
    with ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(lambda prompt: complete(client, prompt).token_ids, prompts))
    assert replies == stock_tokens(model, prompts, 12)
    complete(client, prompts[:3], max_tokens=100, extra={"ignore_eos": True})  # padded to four


def check_metrics(address):
    counted = server.counters(address)
    assert [counted[f"{name}_total", None] for name in ("hits", "misses")] == [4, 0]
    assert counted["eager_decode_steps_total", None] == 0
    assert min(counted["steps_total", "1"], counted["steps_total", "8"]) > 0
    assert counted["padded_rows_total", None] > 0
