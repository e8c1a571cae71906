"""The families that Ascend users serve, through transformers' own classes."""

import pytest
import torch
import transformers
from support.direct import direct_start, replies, start
from support.models import (
    FAMILIES,
    save_family,
    save_tiny,
    shared_cache,
    stock_tokens,
    token_prompts,
)

from graph_backend import GraphError, ModelRunner

PROMPTS = token_prompts(1, 21, 37)


def runner(model, **options):
    return ModelRunner(model, additional_config={"enable_graph_mode": True}, **options)


def assert_stock_tokens_from_graphs(served, model, prompts, count):
    expected = stock_tokens(model, prompts, count)
    assert [result.token_ids for result in served.generate(prompts, count)] == expected
    assert served._engine.serving.step_counts == {"graph": count - 1, "eager": 0}


@pytest.mark.parametrize("family", FAMILIES)
def test_full_and_direct_starts_from_bfloat16_shards(tmp_path, family):
    model = save_family(tmp_path / "model", family)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    (model / "model.safetensors").unlink()
    loaded.save_pretrained(model, max_shard_size="50KB")
    full, direct = start(model, batch_sizes=[4]), direct_start(model, batch_sizes=[4])
    prompts = [*PROMPTS[:2], PROMPTS[1][-1:], PROMPTS[2], "hello"]
    expected = stock_tokens(model, prompts, 20)
    assert expected[2] != expected[1]  # or tokens would not depend on the context
    for served, traces in ((full, 2), (direct, 0)):  # of a decode step and of a prefill
        assert [result.token_ids for result in served.generate(prompts, 20)] == expected
        assert served.counts("traces", "eager_calls") == (traces, 0)
    assert replies(direct) == replies(full)


@pytest.mark.parametrize("family", ["gpt2", "deepseek_v3"])
def test_native_code(tmp_path, family, counts):
    model = save_family(tmp_path / "model", family)
    served = runner(model, batch_sizes=[4], compiler="inductor", cache_dir=shared_cache())
    assert_stock_tokens_from_graphs(served, model, PROMPTS, 20)
    assert counts("traces") == 2


@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"])
def test_real_models(model):
    served = runner(model, batch_sizes=[2], max_model_len=64, compiler="fx")
    assert_stock_tokens_from_graphs(served, model, ["The capital of France is", "def add(a,"], 6)


@pytest.mark.parametrize("compiler", ["fx", "inductor"])
def test_a_step_reads_only_the_chosen_experts_and_copies_none(tmp_path, compiler):
    model = save_family(tmp_path / "model", "qwen3_moe")
    engine = runner(model, batch_sizes=[1], compiler=compiler, cache_dir=shared_cache())._engine
    layers = [layer.mlp for layer in engine.steps.model.model.layers]
    inputs, chosen = engine.steps.decode_inputs([(5, 0, [0])]), []
    hooks = [
        layer.experts.register_forward_pre_hook(
            lambda _, given: chosen.append(given[1][0].tolist())
        )
        for layer in layers
    ]
    expected = engine.steps(*inputs)
    for layer, hook, used in zip(layers, hooks, chosen, strict=True):
        hook.remove()
        for weights in layer.experts.parameters():
            weights[[expert for expert in range(8) if expert not in used]] = torch.nan
    torch.testing.assert_close(engine.serving.decode(*inputs), expected, rtol=1e-4, atol=1e-4)

    with torch.profiler.profile(profile_memory=True) as profile:
        engine.serving.decode(*inputs)
    sizes = [event.self_cpu_memory_usage for event in profile.events()]
    assert 0 < max(sizes) < layers[0].experts.down_proj[0].nbytes


@pytest.mark.parametrize(
    ("family", "changes", "options", "reason"),
    [
        ("gemma2", {"head_dim": 16}, {}, "its attention takes softcap"),
        ("doge", {}, {}, "an attention mask of its own"),
        ("roberta", {"is_decoder": True, "pad_token_id": 1}, {}, "its result is off"),
        (
            "llama4_text",
            {"floor_scale": 16, "intermediate_size_mlp": 32, "num_local_experts": 2},
            {"max_model_len": 17},
            "temperature changes of 16",
        ),
    ],
)
def test_what_would_be_wrong_is_refused_at_the_start(tmp_path, family, changes, options, reason):
    with pytest.raises(GraphError, match=reason):
        runner(save_tiny(tmp_path / "model", family, **changes), compiler="fx", **options)
