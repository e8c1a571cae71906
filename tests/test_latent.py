"""Multi-head latent attention on a CPU."""

import importlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.direct import assert_full_then_direct
from support.models import FULL_LATENT, needs_latents, save_family, stock_tokens, token_prompts
from test_families import PROMPTS, assert_stock_tokens_from_graphs, runner
from test_kernels import attention_case
from torch.testing import assert_close
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention

from graph_backend import kernels


def latent_case(lengths, heads=3, rope_size=4, rank=8):
    """The arguments of `latent_attention`, and each sequence's rotary keys and latents."""
    (query_rope, *caches, tables, lengths), rows = attention_case(
        lengths, 1, heads, rope_size, rank
    )
    query = torch.randn(len(lengths), heads, rank)
    return (query, query_rope, *(each[:, :, None] for each in caches), tables, lengths), rows


@settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(0, 20)), min_size=1, max_size=3),
    st.tuples(st.integers(1, 5), st.integers(1, 9), st.integers(1, 9)),
    st.tuples(st.integers(1, 9), st.integers(1, 20)),
    st.integers(0, 12),
    st.sampled_from([1, 64, 2**18]),
)
def test_both_forms_are_attention_on_expanded_keys(sequences, shape, sizes, window, at_once):
    (heads, rope_size, rank), (key_size, value_size) = shape, sizes
    (_, _, *paging), rows = latent_case(list(map(sum, sequences)), *shape)
    key_up, value_up = torch.randn(heads, rank, key_size), torch.randn(heads, value_size, rank)
    ends = torch.tensor([new for new, _ in sequences]).cumsum(0)
    query, rope = (torch.randn(int(ends[-1]), heads, size) for size in (key_size, rope_size))
    expected = []
    for (new, earlier), (ropes, latents), end in zip(sequences, rows, ends.tolist(), strict=True):
        for at in range(new):
            seen, token = slice(0, earlier + at + 1), end - new + at
            keys = latents[seen, 0][-window:] @ key_up
            scores = (
                keys @ query[token, :, :, None] + ropes[seen, 0][-window:] @ rope[token, :, :, None]
            )
            values = latents[seen, 0][-window:] @ value_up.mT
            expected.append(((scores * 0.2).softmax(1) * values).sum(1))
    expected = torch.stack(expected)

    with pytest.MonkeyPatch.context() as patch:
        module = importlib.import_module("graph_backend.kernels.latent_prefill_attention")
        patch.setattr(module, "_EXPANDED_AT_ONCE", at_once)
        given = query, rope, key_up, value_up, *paging, ends, 0.2, window
        assert_close(kernels.latent_prefill_attention(*given), expected, rtol=1e-4, atol=1e-4)
    absorbed = kernels.head_linear(query[ends - 1], key_up)
    mixed = kernels.latent_attention(absorbed, rope[ends - 1], *paging, 0.2, window)
    assert_close(kernels.head_linear(mixed, value_up), expected[ends - 1], rtol=1e-4, atol=1e-4)


@needs_latents
@pytest.mark.parametrize("family", ["deepseek_v2", "deepseek_v3"])
def test_a_token_stores_its_latent_and_a_direct_start_knows(tmp_path, family):
    model = save_family(tmp_path / "model", family, **FULL_LATENT)
    served = assert_full_then_direct(model, block_size=16, max_num_batched_tokens=16)
    assert (
        served.program.value("runner._engine.kv_cache.plan.block_bytes") == 16 * 2 * (512 + 64) * 4
    )
    prompts = token_prompts(40, 7)  # the first in three parts
    assert [each.token_ids for each in served.generate(prompts, 5)] == stock_tokens(
        model, prompts, 5
    )


@needs_latents
@pytest.mark.parametrize("change", ["scaled values", "keys in another order"])
def test_a_layer_that_expands_otherwise_keeps_whole_keys(tmp_path, change, monkeypatch, caplog):
    expand = DeepseekV3Attention.expand_kv

    def otherwise(self, latent, rope):
        keys, values = expand(self, latent, rope)
        return (keys, values * 1.01) if change == "scaled values" else (keys.flip(-1), values)

    monkeypatch.setattr(DeepseekV3Attention, "expand_kv", otherwise)
    model = save_family(tmp_path / "model", "deepseek_v3")
    served = runner(model, batch_sizes=[4], compiler="fx", block_size=16)
    assert served._engine.kv_cache.plan.block_bytes == 16 * 2 * 4 * (24 + 12) * 4
    assert caplog.text.count("caches whole keys and values") == 1
    assert_stock_tokens_from_graphs(served, model, PROMPTS, 6)
