import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from graph_backend import kernels
from graph_backend.kernels import paged_attention, paged_kv_write

CAUSAL_GQA = (None, True, None, True)


def attention_case(lengths, kv_heads=2, group=2, key_size=8, value_size=8, block_size=4):
    """Sequences scattered over a cache whose other slots hold NaN."""
    torch.manual_seed(0)
    width = -(-max(lengths) // block_size) + 1
    tables = torch.randperm(width * len(lengths)).view(-1, width).int()
    caches = [
        torch.full((tables.numel(), block_size, kv_heads * size), torch.nan)
        for size in (key_size, value_size)
    ]
    sequences = []
    for table, length in zip(tables, lengths, strict=True):
        positions = torch.arange(length)
        slots = table[positions // block_size] * block_size + positions % block_size
        sequences.append([torch.randn(length, kv_heads, size) for size in (key_size, value_size)])
        paged_kv_write(*sequences[-1], *caches, slots)
    query = torch.randn(len(lengths), kv_heads * group, key_size)
    return (query, *caches, tables, torch.tensor(lengths)), sequences


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 40), min_size=1, max_size=5),
    st.tuples(*[st.integers(1, 3)] * 2, *[st.integers(1, 19)] * 3),
    st.integers(0, 12),
)
def test_paged_attention_is_plain_attention(lengths, shape, window):
    arguments, sequences = attention_case(lengths, *shape)
    output = paged_attention(*arguments, 0.3, window)
    for query, got, rows in zip(arguments[0], output, sequences, strict=True):
        keys, values = (each[-window:].repeat_interleave(shape[1], 1) for each in rows)
        weights = (torch.einsum("hd,thd->ht", query, keys) * 0.3).softmax(-1)
        assert_close(got, torch.einsum("ht,thd->hd", weights, values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_opcheck(dtype):
    (query, keys, values, tables, lengths), _ = attention_case([5, 9])
    query, keys, values = (tensor.nan_to_num().to(dtype) for tensor in (query, keys, values))
    rows = torch.randn(2, 2, 8, dtype=dtype)
    x, places = rows[0], torch.tensor([1, 0], dtype=torch.int32)
    latents = keys[:, :, None, :8].contiguous(), values[:, :, None, :8].contiguous()
    ups = (torch.randn(4, 8, 8, dtype=dtype) for _ in range(2))
    prefill = query, query + 1, *ups, *latents, tables, lengths, torch.tensor([1, 2]), 0.5
    angles = torch.randn(2, 1, 1, 4, dtype=dtype)
    write = rows.view(2, 1, 1, 16), x[0], 1e-6, angles, angles + 1, *latents, torch.tensor([3, 7])
    for operator, arguments in (
        (kernels.rms_norm, (rows, x[0], 1e-6)),
        (kernels.add_rms_norm, (rows, rows + 1, x[0], 1e-6)),
        (kernels.rotary, (rows, x.cos(), x.sin())),
        (kernels.swiglu, (rows,)),
        (kernels.attention, (rows[None], rows[None, :1], rows[None, :1], *CAUSAL_GQA)),
        (kernels.linear, (x, [x + 1, x + 2], [None, x[0, :2]])),
        (kernels.expert_linear, (x, rows + 1, torch.tensor([1, 0]))),
        (kernels.head_linear, (rows, rows + 1)),
        (kernels.interleaved_rotary, (rows, x[:, :4].cos(), x[:, :4].sin())),
        (kernels.latent_attention, (query, query + 1, *latents, tables, lengths, 0.5)),
        (kernels.latent_prefill_attention, prefill),
        (kernels.latent_kv_write, write),
        (kernels.softmax_gating, (x.float(), 2)),
        (kernels.grouped_softmax_gating, (x.float(), 2, 2, 1)),
        (kernels.sigmoid_gating, (x.float(), x[0].float(), 2, 2, 1, 1e-20, 2.5)),
        (kernels.init_routing, (x, places[:, None], 2)),
        (kernels.grouped_matmul, (x, rows.mT, torch.tensor([1, 1]))),
        (kernels.finalize_routing, (x, places, x[:, :1], x + 1)),
        (kernels.top_k_top_p, (x.float(), 3, 0.9)),
        (paged_attention, (query, keys, values, tables, lengths, 0.5)),
        (paged_kv_write, (rows, rows + 1, keys, values, torch.tensor([3, 7]))),
    ):
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_slot_minus_one_is_no_slot():
    rows, cache = torch.ones(1, 1, 2), torch.zeros(2, 2, 2)
    with pytest.raises(IndexError):
        paged_kv_write(rows, rows, cache, cache.clone(), torch.tensor([-1]))
    assert not cache.any()
