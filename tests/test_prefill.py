"""Prompts that are packed into one pass, and cut into chunks."""

import pytest
from support.models import save_family, shared_cache, stock_tokens, token_prompts

from graph_backend import ModelRunner

PROMPTS = token_prompts(1, 45, 17, 2, 33)


def runner(model, **options):
    given = {"compiler": "fx", "batch_sizes": [4], "cache_dir": shared_cache()} | options
    return ModelRunner(model, additional_config={"enable_graph_mode": True}, **given)


def passes(served):
    """From now on: the tokens and sequences of each prefill, and "decode" for each step."""
    serving, seen = served._engine.serving, []
    prefill, decode = serving.prefill, serving.decode

    def noted_prefill(*inputs):
        logits = prefill(*inputs)
        seen.append((len(inputs[0]), len(logits)))
        return logits

    serving.prefill = noted_prefill
    serving.decode = lambda *inputs: seen.append("decode") or decode(*inputs)
    return seen


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "deepseek_v3"])
def test_tokens_do_not_depend_on_how_prompts_are_cut_or_packed(family, tmp_path, cache, counts):
    model = save_family(tmp_path / "model", family)
    expected = stock_tokens(model, PROMPTS, 6)
    for most in (1, 5, 16, 512):
        served = runner(model, max_num_batched_tokens=most, block_size=4, cache_dir=cache)
        assert [result.token_ids for result in served.generate(PROMPTS, 6)] == expected
    assert (counts("compiles"), counts("eager_calls")) == (2, 0)


def test_waiting_prompts_share_a_pass(llama):
    seen = passes(served := runner(llama))
    served.generate(PROMPTS[:4], 2)
    assert seen == [(65, 4), "decode"]


def test_a_running_request_decodes_between_the_chunks_of_a_long_prompt(llama):
    seen = passes(served := runner(llama, max_num_batched_tokens=16))
    served.generate(PROMPTS[:2], [4, 1])
    assert seen == [(16, 2), (16, 1), "decode", (14, 1), "decode", "decode"]


def test_the_output_layer_gets_one_row_for_each_sequence(llama):
    served, rows = ModelRunner(llama), []
    head = served._engine.steps.model.lm_head
    head.register_forward_pre_hook(lambda _, given: rows.append(given[0].shape[1]))
    served.generate(PROMPTS, 1)
    assert rows == [5]


@pytest.mark.parametrize("limits", [{"max_model_len": 2}, {"max_model_len": 5, "block_size": 1}])
def test_the_smallest_limits(llama, limits):
    [result] = runner(llama, batch_sizes=[1], **limits).generate(PROMPTS[:1], 1)
    assert [result.token_ids] == stock_tokens(llama, PROMPTS[:1], 1)
