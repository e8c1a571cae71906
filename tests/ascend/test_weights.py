"""The runner's weights on an NPU: merged, in NZ format, frozen, and held once."""

import gc

import pytest
import torch
from mock_cann import counting
from support.direct import start
from support.models import FULL_LATENT, save_family, save_tiny
from support.npu_runner import assert_stock_tokens, both_compilers, decode_graph, runner

from graph_backend import GraphError
from graph_backend.devices import npu
from graph_backend.runner.engine import Engine
from graph_backend.runner.start.full import FullSource
from graph_backend.runner.start.source import Setup
from graph_backend.settings import load, parse_options


def in_nz(served):
    parameters = served._engine.steps.model.named_parameters()
    return {name.split(".", 3)[-1] for name, each in parameters if npu.internal_format(each) == 29}


def requested_bytes():
    torch.zeros(1, device="npu")  # a device that has not been used has no statistics
    return torch.npu.memory_stats()["requested_bytes.all.current"]


def test_a_layer_has_four_matmuls_with_frozen_weights_in_nz(tmp_path):
    model = save_tiny(tmp_path / "model", "qwen2", tie_word_embeddings=True)
    served = runner(model)
    graph, options = decode_graph()
    found = counting.operators(graph)
    assert found["MatMul"] + found["MatMulV2"] == 2 * 4 + 1
    merged = {"self_attn.q_proj.merged.weight", "mlp.gate_proj.merged.weight"}
    assert in_nz(served) == {*merged, "self_attn.o_proj.weight", "mlp.down_proj.weight"}
    assert options["frozen_parameter"] == "1"
    assert_stock_tokens(served, model)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_no_weight_is_held_twice(tmp_path, family):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "intermediate_size": 1024}
    sizes |= FULL_LATENT if "deepseek" in family else {"head_dim": 128}
    model = save_family(tmp_path, family, **sizes)
    gc.collect()
    before = requested_bytes()
    given = {"model": model, "kv_budget": "100MB", "max_model_len": 64, "batch_sizes": [1]}
    source = FullSource(Setup.of(load(parse_options(given))))
    gc.disable()  # the KV cache is sized before any collection
    try:
        engine = Engine(source)
        taken = requested_bytes() - before - engine.kv_cache.plan.bytes
    finally:
        gc.enable()
    assert 1 <= taken / ((model / "model.safetensors").stat().st_size / 2) < 1.03


def test_formats_are_in_the_key(llama, monkeypatch):
    options = {"device": "npu", "compiler": "torchair"}
    formats = "set(map(torch.ops.npu.get_npu_format, runner._engine.loaded.tensors.values()))"
    assert 29 in start(llama, **options).program.value(formats)
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_NZ", "0")
    plain = start(llama, **options)
    assert 29 not in plain.program.value(formats)
    assert "nz_level 2 -> 0" in plain.why_full
    assert plain.counts("hits", "pieces_reused") == (0, 0)


def test_a_bad_choice_of_formats_is_refused_by_name(llama, monkeypatch):
    monkeypatch.setenv("VLLM_ASCEND_ENABLE_NZ", "always")
    with pytest.raises(GraphError, match=r"^VLLM_ASCEND_ENABLE_NZ"):
        runner(llama)


def test_without_nz_kernels_weights_stay_plain(llama, monkeypatch, caplog):
    monkeypatch.setenv("MOCK_NPU_MISSING", "npu_format_cast")
    served = runner(llama, compiler="npugraph_ex")
    assert (in_nz(served), caplog.text.count("slower ND format")) == (set(), 1)
    assert_stock_tokens(served, llama)


def test_the_process_keeps_its_own_choice_of_formats():
    x = torch.ones(16, 16, dtype=torch.float16, device="npu")
    assert npu.internal_format(npu.as_nz(x)) == 29
    assert npu.internal_format(torch.ops.npu.npu_format_cast(x, 29)) is None


@both_compilers
def test_layers_that_share_a_piece_keep_their_own_weights(tmp_path, compiler, monkeypatch):
    from graph_backend.compilers.ascend.vendor import VendorCompiler

    refusal = VendorCompiler.refusal
    monkeypatch.setattr(
        VendorCompiler,
        "refusal",
        lambda self, node: (
            "" if node.target is torch.ops.aten.silu.default else refusal(self, node)
        ),
    )
    model = save_tiny(tmp_path / "model", num_hidden_layers=4, initializer_range=0.1)
    served = runner(model, compiler=compiler)
    keys = [piece.key for piece in served._engine.loaded.graphs[4].record.parts()]
    assert (len(keys), len(set(keys))) == (5, 3)
    assert_stock_tokens(served, model)
