import functools
import platform
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_kernels import attention_case
from test_latent import latent_case
from torch.testing import assert_close

from graph_backend import kernels
from graph_backend.compilers.cpu import pieces, toolchain
from graph_backend.devices import cpu
from graph_backend.kernels.cpu import CPU_KERNELS, DTYPES, MATMUL_DTYPES

# On x86 also AVX2, and the 128-bit vectors, and so the tiles, of an Arm processor.
NARROWER = [("-mno-avx512f",), ("-mno-avx",)] if platform.machine() == "x86_64" else []
builds = pytest.mark.parametrize("flags", [(), *NARROWER])
of_input_and_weights = st.sampled_from(list(MATMUL_DTYPES))
dtypes = st.sampled_from(DTYPES)


@pytest.fixture(autouse=True, scope="module")
def without_matrix_instructions():
    """With them, some of these calls would go to torch."""
    with mock.patch.object(cpu, "has_bfloat16_matrices", lambda: False):
        yield


@functools.cache
def library(source, flags):
    return toolchain.build_library(source, ["-ffp-contract=fast", *flags])


def tuned(operator, *arguments, flags=()):
    kernel = CPU_KERNELS[operator]
    assert kernel.takes(*arguments)
    native = pieces.bind(library(kernel.source(), flags), kernel.symbol, IndexError)
    return kernel.bind(native, operator)(*arguments)


def assert_like_reference(operator, *arguments, flags):
    """The reference runs in float32, so only our own rounding of the result is allowed."""
    wide = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, arguments
    )
    got, expected = tuned(operator, *arguments, flags=flags), operator(*wide)
    rtol = 1e-5 if arguments[0].dtype == torch.float32 else 2**-8
    assert_close(got, expected, rtol=rtol, atol=1e-4, check_dtype=False)


@builds
@given(
    of_input_and_weights,
    st.integers(1, 13) | st.integers(1, 400),
    st.integers(1, 200) | st.integers(2000, 4200),  # which is multiplied in slices
    st.lists(st.tuples(st.integers(1, 300), st.booleans()), min_size=1, max_size=3),
)
def test_linear(flags, both, rows, depth, layers):
    torch.manual_seed(0)
    dtype, of_weights = both
    weights = [(torch.randn(columns, depth) / depth**0.5).to(of_weights) for columns, _ in layers]
    biases = [torch.randn(columns).to(dtype) if biased else None for columns, biased in layers]
    x = torch.randn(depth, rows).to(dtype).T
    assert_like_reference(kernels.linear, x, weights, biases, flags=flags)


@builds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 20])
def test_every_narrow_value_is_widened_exactly(flags, dtype, rows):
    weights = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    [got] = tuned(kernels.linear, torch.ones(rows, 1), [weights], [None], flags=flags)
    assert_close(got, weights.float().T.expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@builds
@given(
    of_input_and_weights,
    st.lists(st.integers(0, 4), min_size=1),
    st.sampled_from([1, 7]),
    st.integers(1, 150),
    st.integers(1, 150),
)
def test_expert_linear(flags, both, experts, repeats, columns, depth):
    torch.manual_seed(0)
    experts = experts * repeats  # so that some experts get many rows, and others few
    x, weights = torch.randn(len(experts), depth), torch.randn(5, columns, depth)
    given = x.to(both[0]), weights.to(both[1]), torch.tensor(experts)
    assert_like_reference(kernels.expert_linear, *given, flags=flags)


@builds
@settings(max_examples=60)
@given(
    dtypes,
    st.lists(st.integers(1, 70), min_size=1, max_size=5),
    st.tuples(*[st.integers(1, 3)] * 2, *[st.integers(1, 40)] * 3)
    | st.tuples(*[st.integers(1, 3)] * 2, *[st.sampled_from([16, 64, 80])] * 3),  # whole vectors
    st.integers(0, 20),
)
def test_attention(flags, dtype, lengths, shape, window):
    (*floats, tables, lengths), _ = attention_case(lengths, *shape)
    given = *(tensor.to(dtype) for tensor in floats), tables, lengths, 0.3, window
    assert_like_reference(kernels.paged_attention, *given, flags=flags)


@builds
@settings(max_examples=60)
@given(
    dtypes,
    st.lists(st.tuples(st.integers(1, 50), st.integers(0, 50)), min_size=1, max_size=4),
    st.tuples(*[st.integers(1, 3)] * 2, *[st.integers(1, 40)] * 3),
    st.integers(0, 40),
    st.sampled_from([0.3, 3.0]),
)
def test_prefill_attention(flags, dtype, sequences, shape, window, scale):
    (query, keys, values, *paging), _ = attention_case(list(map(sum, sequences)), *shape)
    ends = torch.tensor([new for new, _ in sequences]).cumsum(0)
    floats = torch.randn(int(ends[-1]), *query.shape[1:]), keys, values
    given = *(tensor.to(dtype) for tensor in floats), *paging, ends, scale, window
    assert_like_reference(kernels.prefill_attention, *given, flags=flags)


@builds
@settings(max_examples=40)
@given(
    dtypes,
    # A few long sequences are split among the threads.
    st.lists(st.integers(1, 70) | st.integers(500, 1100), min_size=1, max_size=3),
    st.tuples(st.integers(1, 20), st.integers(1, 20), st.integers(1, 40)),
    st.sampled_from([0, 0, 9, 600]),
)
def test_latent_attention(flags, dtype, lengths, shape, window):
    (*floats, tables, lengths), _ = latent_case(lengths, *shape)
    given = *(tensor.to(dtype) for tensor in floats), tables, lengths, 0.3, window
    assert_like_reference(kernels.latent_attention, *given, flags=flags)


@builds
@settings(max_examples=40)
@given(dtypes, st.integers(1, 30), st.integers(1, 5), st.integers(1, 150), st.integers(1, 150))
def test_head_linear(flags, dtype, rows, heads, columns, depth):
    torch.manual_seed(0)
    x, weights = torch.randn(rows, heads, depth), torch.randn(heads, columns, depth)
    assert_like_reference(kernels.head_linear, x.to(dtype), weights.to(dtype), flags=flags)


@pytest.mark.parametrize("size", [7, 16])
def test_attention_passes_an_overflow_on(size):
    (query, keys, values, *paging), _ = attention_case([40, 3], 2, 2, size, size)
    query[0, 0, 0], query[0, 1, 0] = torch.nan, torch.inf
    output = tuned(kernels.paged_attention, query, keys, values, *paging, 1.0)
    assert output[0, :2].isnan().all() and output[1].isfinite().all()


@given(dtypes, st.permutations(range(15)), st.integers(1, 15), st.integers(1, 9), st.integers(1, 9))
def test_kv_write(dtype, slots, tokens, key_size, value_size):
    rows = [
        torch.randn(2, tokens, size).to(dtype).transpose(0, 1) for size in (key_size, value_size)
    ]
    ours = [torch.randn(3, 5, 2 * size).to(dtype) for size in (key_size, value_size)]
    theirs = [cache.clone() for cache in ours]
    tuned(kernels.paged_kv_write, *rows, *ours, torch.tensor(slots[:tokens]))
    kernels.paged_kv_write(*rows, *theirs, torch.tensor(slots[:tokens]))
    assert_close(ours, theirs, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [-1, 10**6])
def test_a_bad_index_raises_and_touches_no_memory(bad):
    (query, keys, values, tables, lengths), _ = attention_case([5])
    rows, index = torch.ones(1, 2, 8), torch.tensor([bad])
    for call in (
        (kernels.paged_attention, query, keys, values, tables, index, 1.0),
        (kernels.paged_attention, query, keys, values, tables * 0 + bad, lengths, 1.0),
        (kernels.prefill_attention, query, keys, values, tables, lengths, index, 1.0),
        (kernels.paged_kv_write, rows, rows, keys, values, index),
        (kernels.expert_linear, torch.ones(1, 2), torch.ones(3, 2, 2), index),
    ):
        with pytest.raises(IndexError, match="out of range"):
            tuned(*call)
