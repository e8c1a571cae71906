"""Hybrid models, adapters and training loops: the same tokens without the switch, cold and warm."""

import socket

import pytest
import transformers
from support.engine import NEW_TOKENS, ON, PROMPTS, RELEASE, generate
from support.engine_models import save_adapter, save_hybrid
from support.models import save_family, save_tiny, stock_tokens
from support.processes import cli

pytestmark = pytest.mark.long


def cold_and_warm(model, expected, **options):
    without, cold = generate(model, **options), generate(model, ON, **options)
    entries = {each["id"] for each in cli("list", "--json").json}
    warm = generate(model, ON | {"graph_no_compile": True}, **options)
    assert without.tokens == cold.tokens == warm.tokens == expected
    assert sorted(cold.compiles) == sorted(without.compiles)
    assert {each["id"] for each in cli("list", "--json").json} == entries
    return cold, warm


def tokens_of(*models):
    return [tokens for model in models for tokens in stock_tokens(model, PROMPTS, NEW_TOKENS)]


def test_a_hybrid_model(tmp_path):
    model = save_hybrid(tmp_path / "model")
    kind = transformers.Qwen3_5ForConditionalGeneration  # vLLM changes what the Auto classes find
    expected = stock_tokens(model, PROMPTS, NEW_TOKENS, kind=kind)
    _, warm = cold_and_warm(model, expected, dtype="bfloat16", language_model_only=True)
    # Before 0.35 the graph holds a Triton kernel, with which the engine cannot load its trace.
    assert warm.kinds == (set() if RELEASE == "0.35" else {"trace", "graph"})
    assert "load failure" not in warm.log


def test_experts_in_bfloat16(tmp_path):
    model = save_family(tmp_path / "model", "qwen3_moe")
    assert cold_and_warm(model, tokens_of(model), dtype="bfloat16")[1].compiles == []


def test_an_adapter(qwen3, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", qwen3, merged := tmp_path / "merged")
    options = {"enable_lora": True, "max_lora_rank": 8, "adapter": str(adapter)}
    if RELEASE != "0.35":  # these update only the first of two graphs of one size
        options["compilation_config"] = {"cudagraph_specialize_lora": False}
    assert cold_and_warm(qwen3, tokens_of(qwen3, merged), **options)[1].compiles == []


def test_an_engine_in_a_trainer_sleeps_and_takes_new_weights(qwen3, tmp_path):
    trained = save_tiny(tmp_path / "trained", "qwen3", seed=3, head_dim=32)
    with socket.create_server(("127.0.0.1", 0)) as free:
        env = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": free.getsockname()[1]}
    cold, warm = cold_and_warm(
        qwen3,
        tokens_of(qwen3, trained),
        env=env,
        trained=str(trained),
        enable_sleep_mode=True,
        distributed_executor_backend="external_launcher",  # as ms-swift has it
        worker_extension_cls="support.engine_models.WorkerExtension",  # as verl has it
        additional_config={"weight_nz_mode": 0},
        seed=0,
    )
    assert len([line for line in cold.compiles if line.startswith("trace")]) == 1
    assert warm.compiles == []
