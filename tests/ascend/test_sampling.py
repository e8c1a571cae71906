"""Sampling on the device, against the host's sampler."""

import collections
import ctypes

import pytest
import torch
from support import interrupts
from support.models import FULL_LATENT, save_family, save_tiny, token_prompts
from support.npu_runner import both_compilers, runner

from graph_backend.runner.serve.request import Sampling
from graph_backend.runner.serve.sampling import Sampler, sample

PROMPT = [0, 1, 2]


def sampler(device="npu", **options):
    [sampling] = Sampling.for_prompts(1, 1, **options)
    return Sampler(sampling, PROMPT, torch.device(device))


def to_host():
    """The copies so far, and their bytes."""
    runtime = ctypes.CDLL("libascendcl.so")
    names = "mock_copies_to_host", "mock_bytes_to_host"
    return torch.tensor([ctypes.c_size_t.in_dll(runtime, name).value for name in names])


@both_compilers
def test_only_tokens_and_logprobs_come_back_once_a_step(tmp_path, compiler):
    model = save_family(tmp_path, "deepseek_v3", **FULL_LATENT)
    served, prompts = runner(model, compiler=compiler), token_prompts(5, 20, 9)
    options = {"temperature": 0.8, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2}
    served.generate(prompts, 2, **options)  # an operator's first call compares it with the host's
    for given, row_bytes in (({}, 8), (options, 8), ({"logprobs": 2}, 4 * 7)):
        before = to_host()
        served.generate(prompts, 5, **given)
        assert (to_host() - before).tolist() == [5, 5 * 3 * row_bytes]


def test_an_interrupt_at_each_line_of_sampling_changes_no_other_reply(tmp_path):
    model = save_tiny(tmp_path, num_hidden_layers=1)
    served = runner(model, compiler="fx", **interrupts.LIMITS)
    files = ["runner/serve/sampling.py"]
    interrupts.assert_no_line_harms_others(served, interrupts.generating, KeyboardInterrupt, files)


def test_a_mixed_batch_gets_the_hosts_tokens_and_logprobs():
    options = [
        {},
        {"logprobs": 3, "repetition_penalty": 5.0},
        {"logprobs": 0, "temperature": 2.0, "top_k": 1},
        {"logprobs": -1, "temperature": 1e-300},
        {"logprobs": 500, "temperature": 1.0, "top_p": 1e-9, "repetition_penalty": 1e-300},
    ]
    ours, theirs = ([sampler(device, **each) for each in options] for device in ("npu", "cpu"))
    torch.manual_seed(0)
    for _ in range(6):
        logits = torch.randn(len(options), 40)
        for got, host, row in zip(sample(ours, logits.npu()), theirs, logits, strict=True):
            [wanted] = sample([host], row[None])
            assert (got.token, got.logprobs is None) == (wanted.token, wanted.logprobs is None)
            assert list(got.logprobs or ()) == list(wanted.logprobs or ())
            for token, pair in (wanted.logprobs or {}).items():
                assert got.logprobs[token] == pytest.approx(pair, abs=1e-5)


@pytest.mark.parametrize("use_vendor_kernels", ["1", "0"])
@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, 5), ({"top_k": 3}, 3), ({"top_p": 0.6}, 2), ({"top_k": 4, "top_p": 0.8}, 3)],
)
def test_tokens_are_drawn_with_their_probabilities(options, kept, use_vendor_kernels, monkeypatch):
    monkeypatch.setenv("COMPILE_CUSTOM_KERNELS", use_vendor_kernels)
    probabilities, rows = torch.tensor([0.4, 0.25, 0.2, 0.1, 0.05]), 2000
    samplers = [sampler(temperature=2.0, seed=seed, **options) for seed in range(rows)]
    logits = (2 * probabilities.log()).repeat(rows, 1).npu()
    drawn = collections.Counter(choice.token for choice in sample(samplers, logits))
    expected = probabilities[:kept] / probabilities[:kept].sum()
    assert sorted(drawn) == list(range(kept))
    assert [drawn[token] / rows for token in range(kept)] == pytest.approx(expected, abs=0.035)


def test_a_top_k_past_the_operators_limit_takes_the_reference(caplog):
    logits = torch.zeros(1, 2000).index_fill(1, torch.arange(1500, 2000), -0.01).npu()
    chosen = sampler(temperature=1.0, top_k=1500, seed=0)
    assert all(sample([chosen], logits)[0].token < 1500 for _ in range(40))
    assert caplog.text.count("a top_k of at most 1024") == 1


def test_a_seed_gives_the_same_tokens_whatever_shares_its_batch():
    logits, state = torch.randn(3, 50).npu(), torch.npu.get_rng_state()
    alone, among = (sampler(temperature=1.0, seed=7) for _ in range(2))
    batch = [sampler(temperature=1.0), among, sampler(temperature=0.5, top_k=3)]
    tokens = [sample([alone], logits[1:2])[0].token for _ in range(8)]
    assert [sample(batch, logits)[1].token for _ in range(8)] == tokens
    assert len(set(tokens)) > 1
    assert torch.npu.get_rng_state().equal(state)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.5, "logprobs": 1}])
def test_an_overflow_ends_only_its_own_row(value, options):
    logits = torch.tensor([[0.0, 90, 0], [0, 90, value]]).npu()
    sound, overflowed = sample([sampler(**options), sampler(**options)], logits)
    assert (sound.token, overflowed) == (1, None)
