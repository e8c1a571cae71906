"""Latent attention and mixtures of experts, through the vendor's real compilers."""

import pytest
import torch
import transformers
from mock_cann import counting
from support.models import FULL_LATENT, needs_latents, save_family, stock_tokens, token_prompts
from support.npu_runner import (
    PROMPTS,
    assert_stock_tokens,
    both_compilers,
    decode_graph,
    fallbacks,
    runner,
)
from torch.testing import assert_close

from graph_backend.kernels import head_linear
from graph_backend.runner.model.steps import Chunk

MODELS = {
    "deepseek_v2": FULL_LATENT | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
    "deepseek_v3": FULL_LATENT,
    "qwen3_moe": {"head_dim": 64, "initializer_range": 0.1, "norm_topk_prob": True},
}
ONE_LAYER = FULL_LATENT | {"num_hidden_layers": 1, "first_k_dense_replace": 0}  # with experts
ROUTING = {"MoeInitRoutingV3": 1, "GroupedMatmul": 2, "MoeFinalizeRoutingV2": 1}
LATENT = {"KvRmsNormRopeCache": 2, "InterleaveRope": 2, "TransposeBatchMatMul": 4}


@needs_latents
@both_compilers
@pytest.mark.parametrize("family", MODELS)
@torch.no_grad()
def test_a_step_is_one_graph_of_the_vendors_operators(family, compiler, tmp_path, caplog):
    model = save_family(tmp_path / "model", family, **MODELS[family])
    served = runner(model, compiler=compiler, block_size=128, max_model_len=128)
    engine = served._engine
    assert len(engine.loaded.graphs[4].pieces) == 1
    if compiler == "torchair":
        found = counting.operators(decode_graph()[0])
        wanted = {"MoeGatingTopK": 1, **ROUTING, **LATENT}
        if family == "qwen3_moe":
            wanted = {"MoeGatingTopKSoftmax": 2} | {name: 2 * n for name, n in ROUTING.items()}
        assert {name: found[name] for name in wanted} == wanted
        assert found["FusedInferAttentionScore"] == 2
        assert not {"Sort", "TopKV2", "Transpose", "TensorMove", "Assign"} & set(found)

    # A prompt in two parts, and then a step that is padded from two rows to four.
    stock = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    first, second = PROMPTS[1], PROMPTS[2]
    passes = [Chunk(first[:9], 0, [3])], [Chunk(first[9:-1], 9, [3]), Chunk(second[:-1], 0, [1])]
    for chunks in passes:
        prefilled = engine.serving.prefill(*engine.steps.prefill_inputs(chunks))
    rows = [(first[-1], len(first) - 1, [3]), (second[-1], len(second) - 1, [1])]
    decoded = engine.serving.decode(*engine.steps.decode_inputs(rows))
    expected = torch.stack([stock(torch.tensor([each])).logits[0, -2:] for each in (first, second)])
    got = torch.stack([prefilled, decoded], 1).cpu().float()
    assert_close(got, expected, rtol=0, atol=0.01 * expected.abs().max().item())
    assert_stock_tokens(served, model, count=5)  # DeepSeek V2's sixth token is a tie in float16
    assert "slower" not in caplog.text


@needs_latents
def test_a_steps_bytes_follow_its_context_and_not_max_model_len(tmp_path):
    model = save_family(tmp_path, "deepseek_v3", **FULL_LATENT, max_position_embeddings=4096)
    engine = runner(model, batch_sizes=[1], block_size=128, max_model_len=4096)._engine

    def moved(length):
        with counting.traffic(decode_graph()[0]) as traffic:
            engine.serving.decode(*engine.steps.decode_inputs([(5, length - 1, range(32))]))
        return traffic.bytes.total()

    token_bytes = 2 * (512 + 64) * 2
    weight_bytes = sum(each.nbytes for each in engine.steps.model.parameters())
    assert engine.kv_cache.plan.block_bytes == 128 * token_bytes
    assert moved(1010) - moved(10) == 1000 * token_bytes
    assert moved(10) < 1.1 * weight_bytes


@needs_latents
@pytest.mark.parametrize(
    ("compiler", "changes", "missing", "slower"),
    [
        ("torchair", {"num_attention_heads": 1, "n_group": 4}, "", ["sigmoid_gating"]),
        ("npugraph_ex", {"hidden_size": 96, "num_attention_heads": 3}, "", ["latent_attention"]),
        ("torchair", {"v_head_dim": 120}, "", ["head_linear", "latent_prefill_attention"]),
        (
            "torchair",
            {},
            "npu_kv_rmsnorm_rope_cache_v2 npu_moe_init_routing_v2 npu_moe_finalize_routing "
            "npu_grouped_matmul",
            ["finalize_routing", "grouped_matmul", "init_routing", "latent_kv_write"],
        ),
    ],
)
def test_outside_an_operators_limits_there_is_one_message(
    tmp_path, compiler, changes, missing, slower, monkeypatch, caplog
):
    monkeypatch.setenv("MOCK_NPU_MISSING", missing)
    heads = {"num_key_value_heads": changes.get("num_attention_heads", 4)}
    model = save_family(tmp_path / "model", "deepseek_v3", **ONE_LAYER | changes | heads)
    assert_stock_tokens(runner(model, compiler=compiler), model, count=4)
    assert sorted(fallbacks(caplog)) == slower


def test_a_router_that_no_operator_fits_says_so_once(tmp_path, caplog):
    model = save_family(tmp_path / "model", "deepseek_v3", norm_topk_prob=False, **ONE_LAYER)
    served = runner(model, batch_sizes=[1, 2])
    assert caplog.text.count("plain operators for the router") == 1
    [result] = served.generate(token_prompts(9), 4)
    assert [result.token_ids] == stock_tokens(model, token_prompts(9), 4)


def test_deepseek_v3s_128_heads_are_too_long_for_the_matmul_to_transpose():
    x, weights = torch.randn(2, 128, 512).half(), torch.randn(128, 16, 512).half()
    assert_close(head_linear(x.npu(), weights.npu()).cpu(), head_linear(x, weights))
