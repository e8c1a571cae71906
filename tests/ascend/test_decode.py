"""The runner on the mock NPU, through the vendor's real compilers."""

import collections
import functools
import json
import operator
import shutil
import signal

import pytest
import torch
import transformers
from mock_cann import graph_engine
from support import caches
from support.models import SMOL, save_family, save_tiny
from support.npu_runner import (
    PROMPTS,
    assert_stock_tokens,
    both_compilers,
    decode_graph,
    fallbacks,
    runner,
)
from support.processes import CLI, NO_BUILDING, cli, fresh
from torch.testing import assert_close

from graph_backend import GraphError, ModelRunner
from graph_backend.graphs.graph import Graph
from graph_backend.runner.model.steps import Chunk

ATTENTION = ["paged_attention", "prefill_attention"]
FUSED = {"FusedInferAttentionScore", "RmsNorm", "SwiGlu", "RotaryMul"}


def operators():
    return collections.Counter(op.type for op in decode_graph()[0].op)


def assert_step_is_the_stock_models(engine, model, tolerance):
    """Logits and KV contents, against transformers in float32 on the CPU."""
    stock = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    expected = stock(torch.tensor(PROMPTS[1:2]), use_cache=True)
    engine.serving.prefill(*engine.steps.prefill_inputs([Chunk(PROMPTS[1][:-1], 0, [3, 1])]))
    logits = engine.serving.decode(*engine.steps.decode_inputs([(PROMPTS[1][-1], 29, [3, 1])]))
    pairs = [(logits[0], expected.logits[0, -1])]
    for ours, layer in zip(engine.steps.caches, expected.past_key_values.layers, strict=True):
        pairs += [(ours.keys[1, 13], layer.keys[0, :, -1].flatten())]
        pairs += [(ours.values[1, 13], layer.values[0, :, -1].flatten())]
    for got, wanted in pairs:
        assert_close(got.cpu().float(), wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


def saved(family, folder):
    if family == SMOL:
        return SMOL
    if family != "two layers of SmolLM2":
        return save_tiny(folder, family, head_dim=64)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=2)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen2", "two layers of SmolLM2", pytest.param(SMOL, marks=pytest.mark.long)],
)
@torch.no_grad()
def test_a_step_is_one_ge_graph_of_fused_operators(family, tmp_path, caplog):
    model = saved(family, tmp_path / "model")
    engine = runner(model, batch_sizes=[2])._engine
    layers, found = len(engine.steps.caches), operators()
    assert [graph.compiler for graph in engine.graphs] == ["torchair"]
    assert len(engine.loaded.graphs[2].pieces) == 1
    assert found["FusedInferAttentionScore"] == found["SwiGlu"] == layers
    assert found["RotaryMul"] == found["ScatterNdUpdate"] == found["AddRmsNorm"] == 2 * layers
    assert (found["RmsNorm"], found["TensorMove"], found["Assign"]) == (1, 0, 0)
    graph, _ = decode_graph()
    kinds = {f"{op.name}:0": op.type for op in graph.op}
    assert {kinds[op.input[0]] for op in graph.op if op.type == "ScatterNdUpdate"} == {"Data"}
    assert_step_is_the_stock_models(engine, model, 0.02)
    assert fallbacks(caplog) == ["prefill_attention"]  # which takes no blocks as small as these


def assert_growing_sequences_neither_compile_nor_capture(served, model, captures):
    before = graph_engine.events.copy(), len(captures)
    assert_stock_tokens(served, model)
    assert (graph_engine.events, len(captures)) == before


def test_ge_graphs_serve_growing_sequences(llama, captures):
    served = runner(llama, compiler="torchair", batch_sizes=[1, 4])
    assert_growing_sequences_neither_compile_nor_capture(served, llama, captures)


@pytest.mark.parametrize(
    ("compiler", "group"), [("npugraph_ex", {}), ("auto", {"mode": "reduce-overhead"})]
)
def test_acl_graphs_are_captured_at_load_largest_first_on_one_stream_in_one_pool(
    llama, compiler, group, captures, monkeypatch
):
    runner(llama, group, compiler=compiler, batch_sizes=[1, 2, 4])
    captures.clear()
    captured_sizes, run = [], Graph.run

    def noted(graph, *inputs, **sizes):
        before, outputs = len(captures), run(graph, *inputs, **sizes)
        if len(captures) > before:
            captured_sizes.append(graph.record.batch_size)
        return outputs

    monkeypatch.setattr(Graph, "run", noted)
    served = runner(llama, group, compiler=compiler, batch_sizes=[1, 2, 4])
    assert captured_sizes == [4, 2, 1]
    # The vendor makes an empty capture before each graph, to set the pool up.
    assert (len(captures), len(set(captures))) == (2 * 3, 1)
    assert_growing_sequences_neither_compile_nor_capture(served, llama, captures)


@both_compilers
def test_a_second_process_loads_a_moved_cache_without_converting(
    one_layer, compiler, cache, tmp_path
):
    options = ["--model", one_layer, "--batch-sizes", 4, "--compiler", compiler, "--json"]
    options += ["--dtype", "float16", "--prompt", "Hello"]
    cold = cli("generate", *options)
    moved = shutil.move(cache, tmp_path / "moved")
    stored = caches.files(moved, "entries", "objects")
    has_ge_graph = ['/graph.pb"' in each.read_text() for each in moved.glob("entries/*/*.json")]
    assert has_ge_graph == [compiler == "torchair"] * 2
    prelude = """
import sys, npugraph_ex, torchair, mock_cann.graph_engine
torchair.get_compiler = npugraph_ex.get_compiler = None
class Counter(type(mock_cann.graph_engine.events)):
    def __setitem__(self, event, times):
        print("GE", event, file=sys.stderr)
mock_cann.graph_engine.events = Counter()
"""
    env = {"ASCEND_RT_VISIBLE_DEVICES": 3, "HCCN_PATH": "/other", "PROMPT_DEVICE_ID": 2}
    options += ["--cache-dir", moved, "--device", "npu:1"]
    warm = cli("generate", *options, env=env, prelude=prelude + NO_BUILDING)
    assert (cold.statuses, warm.statuses, warm.tokens) == (["compiled"], ["hit"], cold.tokens)
    assert ("GE reused" in warm.err, "GE compiled" in warm.err) == (compiler == "torchair", False)
    assert caches.files(moved, "entries", "objects") == stored


def test_another_toolkit_or_chip_misses(one_layer):
    def warm(start=cli, **how):
        options = ["--model", one_layer, "--batch-sizes", 1, "--compiler", "fx", "--json"]
        done = start("warm", *options, **how)
        assert done.statuses == ["compiled"]
        return done.err

    warm()
    upgrade = {"MOCK_NPU_CANN": "9.2.0", "MOCK_NPU_DRIVER": "26.0.0"}  # read at import
    told = warm(functools.partial(fresh, *CLI), env=upgrade)
    assert "cann 9.1.0 -> 9.2.0" in told
    assert "driver 25.5.0 -> 26.0.0" in told
    assert "Ascend910B3 -> Ascend910B4" in warm(env={"MOCK_NPU_CHIP": "Ascend910B4"})
    assert "-> 2.13.9" in warm(prelude="import torch_npu; torch_npu.__version__ = '2.13.9'")


def test_soc_version_names_a_chip_that_the_device_does_not(monkeypatch):
    from graph_backend.devices import npu

    monkeypatch.setenv("SOC_VERSION", "Ascend310P3")
    assert npu.chip() == "Ascend910B3"
    monkeypatch.setattr(torch.npu, "get_device_name", str)
    assert npu.chip() == "Ascend310P3"


@both_compilers
@pytest.mark.parametrize(
    ("missing", "options", "reason", "kernels"),
    [
        (
            "npu_rotary_mul npu_scatter_nd_update_",
            {},
            "2.10 and 2.13 have it",
            ["paged_kv_write", "rotary"],
        ),
        ("", {"dtype": "float32"}, "takes float16 or bfloat16", ATTENTION),
        ("", {"block_size": 10}, "a multiple of 16", ATTENTION),
    ],
)
def test_an_unusable_operator_gives_way_with_one_message(
    one_layer, compiler, missing, options, reason, kernels, monkeypatch, caplog
):
    from graph_backend._log import _unsaid

    monkeypatch.setenv("MOCK_NPU_MISSING", missing)
    for _ in ("cold", "warm"):
        caplog.clear(), _unsaid.cache_clear()
        served = runner(one_layer, compiler=compiler, **{"block_size": 128} | options)
        assert (sorted(fallbacks(caplog)), caplog.text.count(reason)) == (kernels, len(kernels))
        assert all(f"{name} fails in torch-npu" in caplog.text for name in missing.split())
    assert_stock_tokens(served, one_layer)


@pytest.mark.parametrize(
    ("compiler", "wrong", "slower", "reasons"),
    [
        # SwiGLU's fault is for another dtype here, and for another kind of graph below.
        (
            "torchair",
            "npu_rotary_mul:ge npu_fused_infer_attention_score:ge:float16 npu_swiglu:ge:bfloat16",
            ["paged_attention", "rotary"],
            [
                "npu_rotary_mul fails in a GE graph",
                "score fails in a GE graph for float16 of size 64",
            ],
        ),
        # What is wrong eagerly is also wrong in the prefill, which runs uncaptured.
        (
            "npugraph_ex",
            "npu_rotary_mul:eager:float16:64 npu_swiglu:ge",
            ["rotary", "rotary"],
            ["npu_rotary_mul fails in an ACL graph"],
        ),
    ],
)
def test_a_fused_operator_is_probed_as_it_will_run(
    one_layer, compiler, wrong, slower, reasons, monkeypatch, caplog
):
    monkeypatch.setenv("MOCK_NPU_WRONG", wrong)
    assert_stock_tokens(runner(one_layer, compiler=compiler, block_size=128), one_layer)
    assert sorted(fallbacks(caplog)) == slower
    assert [reason for reason in reasons if reason not in caplog.text] == []


@pytest.mark.parametrize(("compiler", "is_fused"), [("torchair", False), ("npugraph_ex", True)])
def test_rotary_has_narrower_limits_in_ge(tmp_path, compiler, is_fused, caplog):
    model = save_tiny(tmp_path / "model", head_dim=96, num_hidden_layers=1)
    assert_stock_tokens(runner(model, compiler=compiler), model)
    assert ("a multiple of 64 in GE" not in caplog.text) == is_fused


def test_frozen_parameters_and_the_vendors_kernels_can_be_turned_off(
    one_layer, monkeypatch, counts
):
    runner(one_layer, {"enable_frozen_parameter": False})
    assert decode_graph()[1].get("frozen_parameter") != "1"
    assert operators().keys() >= FUSED
    monkeypatch.setenv("COMPILE_CUSTOM_KERNELS", "0")
    assert_stock_tokens(runner(one_layer, {"enable_frozen_parameter": False}), one_layer)
    assert not FUSED & operators().keys()
    assert counts("hits") == 0


@both_compilers
def test_a_sliding_window(tmp_path, compiler):
    model = save_tiny(tmp_path / "model", "mistral", sliding_window=7, num_hidden_layers=1)
    assert_stock_tokens(runner(model, compiler=compiler), model)


@pytest.mark.parametrize(("family", "routed"), [("qwen3", 0), ("qwen3_moe", 2), ("deepseek_v3", 1)])
def test_other_families_are_one_ge_graph(tmp_path, family, routed):
    model = save_family(tmp_path / "model", family)
    served = runner(model)
    assert len(served._engine.loaded.graphs[4].pieces) == 1
    assert operators()["GroupedMatmul"] == 2 * routed
    # At a fifth token DeepSeek's router has a tie that float16 may break either way.
    assert_stock_tokens(served, model, count=4)


def test_experts_in_an_acl_graph(tmp_path):
    model = save_family(tmp_path / "model", "qwen3_moe", num_hidden_layers=1)
    assert_stock_tokens(runner(model, compiler="npugraph_ex"), model)


def test_torchair_options_reach_its_config(one_layer):
    served = runner(one_layer, {"enable_frozen_parameter": True, "enable_view_optimize": False})
    _, options = decode_graph()
    assert options["frozen_parameter"] == options["ge.tiling_schedule_optimize"] == "1"
    assert set(options["frozenInput"].split(",")) == {"0", "1"}
    weight = served._engine.steps.model.model.norm.weight
    weight.data = weight.data.clone()
    with pytest.raises(GraphError, match="a weight has moved"):
        served.generate(PROMPTS, 2)


def test_defaults_are_what_the_device_accepts(llama):
    keys = ModelRunner(llama)._engine.steps.caches[0].keys
    assert (keys.device.type, keys.dtype, keys.shape[1:]) == ("npu", torch.bfloat16, (128, 32))
    with pytest.raises(GraphError, match="last NPU is npu:1"):
        ModelRunner(llama, device="npu:5")
    with pytest.raises(GraphError, match="does not build for the device 'npu'"):
        runner(llama, compiler="inductor")


@pytest.mark.parametrize("chip", ["Ascend310P3", "Ascend310B1", "Ascend910B"])
def test_an_older_chip_has_no_bfloat16(llama, chip):
    options = ["--model", llama, "--dtype", "bfloat16"]
    assert "has no bfloat16" in cli("warm", *options, env={"MOCK_NPU_CHIP": chip}).err


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it would compile single operators")
@pytest.mark.parametrize("chip", ["Ascend310P3", "Ascend310B1"])
def test_an_older_chip_takes_float16(one_layer, cache, chip):
    options = ["--model", one_layer, "--batch-sizes", 1, "--compiler", "fx"]
    cli("warm", *options, env={"MOCK_NPU_CHIP": chip}).ok()
    manifests = [json.loads(path.read_text()) for path in cache.glob("entries/*/*.json")]
    assert [manifest["settings"]["dtype"] for manifest in manifests] == ["float16"] * 2


def test_the_kv_budget_is_measured_and_floats_within_the_tolerance(tmp_path):
    wide = save_tiny(tmp_path / "wide", head_dim=512, num_key_value_heads=4, num_hidden_layers=4)

    def start(mebibytes):
        options = ["--batch-sizes", 16, "--gpu-memory-utilization", 0.5, "--compiler", "fx"]
        options += ["--max-num-batched-tokens", 128]
        env = {"MOCK_NPU_MEMORY": mebibytes * 2**20}
        return cli("warm", "--model", wide, *options, "--json", env=env).json["kv_cache"]

    first = start(1280)
    # Half the memory, less the graphs' room and the tolerance, less what profiling has found.
    assert 10 < first["bytes"] / 2**20 < 640 - 512 - 64 - 1
    assert start(1240) == start(1340) == first | {"reused": True}


def test_the_vendor_does_not_keep_the_signals():
    program = (
        "import signal; from graph_backend.compilers.ascend import vendor; "
        "vendor.package('npugraph_ex'); print(int(signal.getsignal(signal.SIGTERM)))"
    )
    assert fresh("-c", program).json == signal.SIG_DFL


@pytest.mark.parametrize("name", ["npugraph_ex", "torchair"])
def test_the_vendor_still_has_each_option_that_we_set_where_it_exists(name):
    from graph_backend.compilers.ascend import acl, vendor

    paths = [*acl._SETTINGS[name], acl._FROZEN[name]]
    paths += acl._INSIDE_A_CAPTURE if name == "npugraph_ex" else ()
    settings, lacking = vendor.package(name).CompilerConfig(), []
    for path in paths:
        try:
            operator.attrgetter(path)(settings)
        except AttributeError:
            lacking.append(path)
    assert not lacking or torch.__version__ < "2.13"
