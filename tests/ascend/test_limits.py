"""Each call of a vendor's operator lies within its documented limits, or uses the reference."""

import pytest
import torch
from support.models import stock_tokens
from support.npu_runner import PROMPTS, assert_stock_tokens, both_compilers, fallbacks, runner
from support.processes import script, write
from torch.testing import assert_close

from graph_backend import capture, kernels

LONGEST = 262144


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(shape).half()


def assert_as_on_the_cpu(kernel, *arguments):
    moved = [each.npu() if isinstance(each, torch.Tensor) else each for each in arguments]
    assert_close(kernel(*moved).cpu(), kernel(*arguments), rtol=0.01, atol=0.01)


def attention_call(name, lengths, blocks, size=64, width=None):
    """With one new token a sequence. All sequences begin in the same block."""
    rows, width = len(lengths), width or -(-max(lengths) // 128)
    tables = (torch.arange(width, dtype=torch.int32) % blocks).repeat(rows, 1)
    sequences = [tables, torch.tensor(lengths)]
    sequences += [torch.arange(1, rows + 1)] * ("prefill" in name)
    if name == "latent_attention":
        tensors = random(rows, 1, 512), random(rows, 1, 64)
        tensors += random(blocks, 128, 1, 64), random(blocks, 128, 1, 512)
    elif name == "latent_prefill_attention":
        tensors = random(rows, 1, 128), random(rows, 1, 64), random(1, 8, 128), random(1, 128, 8)
        tensors += random(blocks, 128, 1, 64), random(blocks, 128, 1, 8)
    else:
        tensors = random(rows, 2, size), *(random(blocks, 128, size) for _ in range(2))
    return getattr(kernels, name), *tensors, *sequences, 0.1


@pytest.mark.parametrize("name", ["paged_attention", "prefill_attention", "latent_attention"])
def test_rows_that_name_more_blocks_than_the_cache_has_take_several_calls(name, caplog):
    assert_as_on_the_cpu(*attention_call(name, [200, 5, 300, 129, 1], blocks=3))
    assert not fallbacks(caplog)


@pytest.mark.parametrize(
    ("name", "is_slower"), [("prefill_attention", False), ("latent_prefill_attention", True)]
)
def test_over_4096_sequences(name, is_slower, caplog):
    blocks = 1 if is_slower else 4100
    assert_as_on_the_cpu(*attention_call(name, [2, 3] * 2050, blocks))
    assert fallbacks(caplog) == [name] * is_slower


@pytest.mark.parametrize("size", [32, 64, 96, 128, 192, 256])
def test_a_prefill_takes_three_head_sizes(size, caplog):
    for _ in range(2):
        assert_as_on_the_cpu(*attention_call("prefill_attention", [7, 3], 2, size))
    assert fallbacks(caplog) == ["prefill_attention"] * (size not in (64, 128, 192))


@pytest.mark.parametrize(
    "name", ["paged_attention", "prefill_attention", "latent_prefill_attention"]
)
def test_a_long_context(name, caplog):
    assert_as_on_the_cpu(*attention_call(name, [LONGEST + 1], blocks=2))
    assert fallbacks(caplog) == [name]
    assert f"a context of at most {LONGEST}" in caplog.text


@pytest.mark.parametrize(
    ("name", "is_slower"), [("latent_attention", True), ("prefill_attention", False)]
)
def test_a_table_that_could_hold_a_long_context(name, is_slower, caplog):
    assert_as_on_the_cpu(*attention_call(name, [9], blocks=2, width=LONGEST // 128 + 1))
    assert fallbacks(caplog) == [name] * is_slower


@both_compilers
def test_a_batch_size_with_more_rows_than_the_cache_has_blocks(one_layer, compiler, caplog):
    block_bytes = 2 * 64 * 128 * 2
    served = runner(
        one_layer,
        compiler=compiler,
        batch_sizes=[1, 2],
        block_size=64,
        kv_cache_memory_bytes=block_bytes,
    )
    assert served._engine.kv_cache.plan.num_blocks == 1
    assert_stock_tokens(served, one_layer)
    assert "paged_attention" not in fallbacks(caplog)


@pytest.mark.parametrize(
    ("x", "cos", "is_slower"),
    [
        ((1, 1200, 2), (1, 1200, 1), False),
        ((1200, 2, 1), (1200, 1, 1), False),
        ((1, 1200, 2), (1, 1, 2), True),
        ((1200, 2, 3), (1200, 1, 3), True),
    ],
)
def test_only_the_sequence_may_be_long_in_a_rotary_embedding(x, cos, is_slower, caplog):
    assert_as_on_the_cpu(kernels.rotary, random(*x, 8), random(*cos, 8), random(*cos, 8))
    assert fallbacks(caplog) == ["rotary"] * is_slower


@both_compilers
@torch.no_grad()
def test_a_dynamic_graph_does_not_carry_an_operator_past_its_limits(compiler, caplog):
    def rotate(x, cos):
        return x * cos + torch.cat([-x[..., 32:], x[..., :32]], -1) * cos

    def inputs(batch, length):
        return random(batch, 2, length, 64).npu(), random(batch, 1, length, 64).npu()

    graphs = capture(rotate, inputs, compiler=compiler, max_length=8)
    for batch, slower in ((3, []), (1001, ["rotary"])):
        given = inputs(batch, 5)
        assert_close(graphs(*given), rotate(*given), rtol=0.01, atol=0.01)
        assert fallbacks(caplog) == slower


def test_strided_empty_and_mixed_arguments():
    gate_up, x, weights = random(16, 4).npu().t(), random(16, 5).npu().t(), random(2, 16, 16)
    assert_close(kernels.swiglu(gate_up).cpu(), kernels.swiglu(gate_up.cpu()), rtol=0.01, atol=0.01)
    counts = torch.tensor([2, 3])
    product = kernels.grouped_matmul(x, weights.npu(), counts.npu())
    assert_close(product.cpu(), kernels.grouped_matmul(x.cpu(), weights, counts))
    assert_as_on_the_cpu(kernels.swiglu, random(0, 16))
    assert_as_on_the_cpu(kernels.swiglu, random(*[1] * 8, 16))
    logits = torch.randn(4, 16)
    assert_as_on_the_cpu(
        lambda *a: kernels.sigmoid_gating(*a)[0], logits, random(16), 2, 1, 1, 1e-20, 1.0
    )


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it would compile single operators")
@pytest.mark.parametrize(
    ("chip", "usable"),
    [
        ("Ascend310P3", ["add_rms_norm", "paged_kv_write", "rms_norm", "rotary"]),
        ("Ascend310B1", []),
    ],
)
def test_a_chip_before_a2_is_given_only_the_operators_that_it_has(chip, usable, llama, tmp_path):
    program = """
        import json, sys, graph_backend
        from graph_backend.kernels.library import KERNELS, absence
        served = graph_backend.ModelRunner(sys.argv[1], dtype="float16")
        [result] = served.generate([json.loads(sys.argv[2])], 3)
        reasons = {each.name: absence(each) for each in KERNELS.values() if each.npu}
        print(json.dumps([result.token_ids, reasons]))
    """
    path, env = write(tmp_path / "program.py", program), {"MOCK_NPU_CHIP": chip}
    done = script(path, llama, PROMPTS[0], env=env)
    tokens, reasons = done.json
    assert [tokens] == stock_tokens(llama, PROMPTS[:1], 3)
    assert sorted(name for name, reason in reasons.items() if not reason) == usable
    assert all("takes an A2 or later chip" in reason for reason in reasons.values() if reason)
    assert done.err.count("slower reference kernel for paged_attention") == 1
