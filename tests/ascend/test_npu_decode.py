"""Decode steps that padding or a long context would take past attention's limits."""

import pytest
import torch
from support.models import save_tiny, stock_tokens, token_prompts
from support.npu_runner import both_compilers, fallbacks, runner
from torch.testing import assert_close

from graph_backend import ModelRunner

BLOCK_BYTES = 2 * 2 * 16 * 32 * 2  # of the tiny Llama, in float16
SLOWER = "use the slower prefill graph"


@both_compilers
def test_padding_names_no_more_blocks_than_the_cache_has(llama, compiler, caplog):
    served = runner(
        llama, compiler=compiler, kv_cache_memory_bytes=7 * BLOCK_BYTES, max_num_batched_tokens=64
    )

    def assert_stock(*lengths):
        prompts = token_prompts(*lengths)
        results = served.generate(prompts, 6)
        assert [each.token_ids for each in results] == stock_tokens(llama, prompts, 6)

    assert_stock(50), assert_stock(5, 40)  # with room for short rows
    assert SLOWER not in caplog.text
    assert_stock(45)  # one step ends its block
    assert_stock(50, 40)  # the cache is full
    assert caplog.text.count(SLOWER) == 1
    assert "paged_attention" not in fallbacks(caplog)


def test_a_step_has_more_rows_than_a_prefill_has_tokens(llama, caplog):
    served = runner(
        llama, compiler="fx", kv_cache_memory_bytes=7 * BLOCK_BYTES, max_num_batched_tokens=2
    )
    prompts = token_prompts(17, 1, 1)
    results = served.generate(prompts, 20)
    assert [each.token_ids for each in results] == stock_tokens(llama, prompts, 20)
    assert SLOWER in caplog.text


@pytest.mark.parametrize("compiler", ["torchair", None])
@torch.no_grad()
def test_only_steps_with_a_long_context_leave_the_vendors_attention(compiler, tmp_path, caplog):
    length = 262144 + 128
    sizes = {"head_dim": 64, "num_key_value_heads": 1, "num_hidden_layers": 1}
    model = save_tiny(tmp_path, max_position_embeddings=length, **sizes)
    options = {"batch_sizes": [1], "max_model_len": length, "block_size": 128}
    graphs = {"enabled": bool(compiler)}
    on_npu = runner(model, graphs, compiler=compiler or "auto", **options)._engine
    on_cpu = ModelRunner(model, device="cpu", dtype="float32", **options)._engine
    for position, slower in ((262143, []), (262144, ["prefill" if compiler else "paged"])):
        rows = [(5, position, range(length // 128))]
        for engine in (on_npu, on_cpu):
            [cache] = engine.steps.caches
            cache.keys.zero_(), cache.values.fill_(1), cache.values[1024:].fill_(-2)
        got, expected = (e.serving.decode(*e.steps.decode_inputs(rows)) for e in (on_npu, on_cpu))
        assert_close(got.cpu().float(), expected, rtol=0, atol=0.02 * expected.abs().max().item())
        assert fallbacks(caplog) == [f"{name}_attention" for name in slower]
    assert (SLOWER in caplog.text) == bool(compiler)
