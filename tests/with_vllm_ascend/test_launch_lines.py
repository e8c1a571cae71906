"""The switch changes nothing of what vllm-ascend decides.

`launch_lines.jsonl` has the settings of launch lines in vllm-ascend's documents and nightly tests.
Here each gets a model of its kind with no weights, since no worker starts.
"""

import copy
import json
import os
from pathlib import Path
from unittest.mock import patch

import pytest
import transformers
from support.engine import ON, RELEASE
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext
from vllm_ascend.ascend_config import clear_ascend_config

from graph_backend.vllm_plugin import compat, configuring, factors

LINES = list(map(json.loads, Path(__file__).with_name("launch_lines.jsonl").open()))
# The sample names keys without their values. These are not plain switches.
VALUES = {
    "ascend_compilation_config": {"enable_static_kernel": True},
    "ascend_fusion_config": {},
    "eplb_config": {},
    "finegrained_tp_config": {},
    "rl_config": {},
    "torchair_graph_config": {},
    "scheduler_config": {},
    "pa_shape_list": [4],
    "weight_nz_mode": 2,
    "enable_fused_mc2": 1,
}
only_on_the_newest = pytest.mark.skipif(RELEASE != "0.35", reason="it is about 0.35")
# vllm-ascend 0.35 itself refuses these, which are of earlier releases.
OUTDATED = """
    c8_enable_reshape_optim enable_dsa_cp
    algorithm_execution_interval ascend_scheduler_config dump_config dynamic_eplb
    enable_multistream_moe enable_npugraph_ex enable_prefill_optimizations enable_reduce_sample
    enable_static_kernel enable_weight_nz_layout expert_heat_collection_interval fuse_muls_add
    gate_eplb init_redundancy_expert lmhead_tensor_parallel_size num_iterations_eplb_update
    num_wait_worker_iterations weight_prefetch_config
""".split()
MODELS = {
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "deepseek_v3": "DeepseekV3ForCausalLM",
    "deepseek_v32": "DeepseekV32ForCausalLM",
    "qwen3_vl": "Qwen3VLForConditionalGeneration",
    "qwen3_vl_moe": "Qwen3VLMoeForConditionalGeneration",
    "qwen3_5": "Qwen3_5ForConditionalGeneration",
    "qwen3_5_moe": "Qwen3_5MoeForConditionalGeneration",
}
DRAFTS = {
    "eagle": ("llama", "LlamaForCausalLM"),
    "eagle3": ("llama", "LlamaForCausalLM"),
    "dflash": ("qwen3", "DFlashDraftModel"),
    "dspark": ("qwen3", "Qwen3DSparkModel"),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {}
    for name, (kind, architecture) in ({k: (k, a) for k, a in MODELS.items()} | DRAFTS).items():
        known = kind if kind in transformers.CONFIG_MAPPING else "deepseek_v3"
        more = {} if known == kind else {"index_topk": 2048, "index_head_dim": 128}
        config = transformers.AutoConfig.for_model(known, architectures=[architecture], **more)
        text = config.get_text_config()
        text.num_nextn_predict_layers = text.mtp_num_hidden_layers = 1
        text.max_position_embeddings = 4096
        config.save_pretrained(folder := tmp_path_factory.mktemp(name))
        found[name] = str(folder)
        config.save_pretrained(folder := tmp_path_factory.mktemp(name))
        (folder / "quant_model_description.json").write_text('{"lm_head.weight": "FLOAT"}')
        found[name, "quantized"] = str(folder)
    return found


@pytest.fixture(autouse=True)
def in_this_process(monkeypatch, tmp_path, tmp_path_factory):
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.getbasetemp() / "vllm"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):  # the platform sets variables, which later starts would inherit
        yield


def kind_of(line):
    method = line.get("speculative", {}).get("method", "")
    experts = "_moe" * bool(line.get("ep"))
    if line.get("hybrid") or method == "qwen3_5_mtp":
        return f"qwen3_5{experts}"
    if any("dsa" in key or "sparse" in key for key in line.get("additional_keys", ())):
        return "deepseek_v32"
    if "mtp" in method:
        return "deepseek_v3"
    return f"qwen3_vl{experts}" if line.get("multimodal") else f"qwen3{experts}"


def arguments(line, folders):
    keys = [
        key for key in line.get("additional_keys", ()) if key not in OUTDATED or RELEASE == "0.23"
    ]
    compilation = {
        "cudagraph_mode": line.get("cudagraph_mode"),
        "cudagraph_capture_sizes": line.get("capture_sizes"),
    }
    speculative = copy.copy(line.get("speculative"))
    if speculative and speculative["method"] in DRAFTS:
        speculative["model"] = folders[speculative["method"]]
    transfer = {"kv_connector": "ExampleConnector", "kv_role": line.get("kv_role")}
    return {
        "model": folders[(kind_of(line), "quantized") if "quantized" in line else kind_of(line)],
        "skip_tokenizer_init": True,
        "distributed_executor_backend": "mp",
        "tensor_parallel_size": line.get("tp", 1),
        "pipeline_parallel_size": line.get("pp", 1),
        "data_parallel_size": line.get("dp", 1),
        "enable_expert_parallel": line.get("ep", False),
        "enforce_eager": line.get("enforce_eager", False),
        "enable_lora": line.get("lora", False),
        "runner": "pooling" if line.get("pooling") else "auto",
        "quantization": line.get("quantized") and "ascend",
        "max_num_seqs": line.get("max_num_seqs"),
        "speculative_config": speculative,
        "kv_transfer_config": line.get("kv_role") and transfer,
        "compilation_config": {name: value for name, value in compilation.items() if value},
        "additional_config": {key: VALUES.get(key, True) for key in keys},
    }


def configured(given, ours=None):
    from vllm.config import KVTransferConfig

    given = copy.deepcopy(given)
    given["additional_config"] = given.get("additional_config", {}) | (ours or {})
    if transfer := given.get("kv_transfer_config"):
        given["kv_transfer_config"] = KVTransferConfig(**transfer)
    clear_ascend_config()
    return AsyncEngineArgs(**given).create_engine_config(UsageContext.OPENAI_API_SERVER)


@pytest.mark.parametrize("line", LINES)
def test_a_line_is_accepted_with_the_same_graphs_and_the_same_hash(line, folders):
    given = arguments(line, folders)
    try:
        without = configured(given)
    except Exception as error:
        if RELEASE == "0.35":
            raise
        pytest.skip(f"this release refuses the line without the switch too: {error}"[:160])
    ours = configured(given, ON | {"graph_no_compile": True})
    assert compat.config_factors(ours) == compat.config_factors(without)  # sizes and fusions too
    assert factors.named("vllm", factors.of_config(ours))  # so the key can describe it
    assert ours.model_config.enforce_eager == without.model_config.enforce_eager
    theirs = without.parallel_config.worker_cls
    assert ours.parallel_config.worker_cls == configuring.WORKERS + theirs.replace(".", ":")


@pytest.mark.parametrize(
    "line",
    [
        {},
        {"capture_sizes": [1, 8, 64]},
        {"speculative": {"method": "mtp", "num_speculative_tokens": 2}},
    ],
)
def test_our_batch_sizes_become_the_decode_sizes_and_change_no_others(line, folders):
    given = arguments(line | {"max_num_seqs": 24}, folders)
    without = configured(given).compilation_config
    config = configured(given, ON | {"graph_batch_sizes": "3,5"})
    config.__post_init__()  # vLLM does this again for copies
    ours = config.compilation_config
    assert configuring.config_of(config).batch_sizes == compat.decode_sizes(config) == (3, 5, 24)
    for name in ("prefill_cudagraph_capture_token_sizes", "cudagraph_mode", "mode"):
        assert getattr(ours, name, None) == getattr(without, name, None)
    assert max(ours.cudagraph_capture_sizes) >= max(without.cudagraph_capture_sizes)


@only_on_the_newest
@pytest.mark.parametrize(
    ("compilation", "sizes"),
    [
        ({}, (1, 2, 4, *range(8, 257, 8))),
        ({"decode_cudagraph_capture_request_sizes": [2, 6]}, (2, 6)),
        ({"cudagraph_capture_sizes": [4, 12]}, (4, 12)),
    ],
)
def test_our_own_capture_takes_the_engines_or_the_users_sizes(compilation, sizes, folders):
    given = {"model": folders["qwen3"], "max_num_seqs": 256, "compilation_config": compilation}
    config = configured(given, ON | {"graph_compiler": "npugraph_ex"})
    assert configuring.config_of(config).batch_sizes == sizes
    assert config.compilation_config.mode.name == "NONE"


@only_on_the_newest
@pytest.mark.parametrize(
    ("line", "compiler", "cause"),
    [
        ({"dp": 2}, "npugraph_ex", "data parallelism"),
        ({"tp": 2, "model": "qwen3_moe"}, "npugraph_ex", "experts on several ranks"),
        ({"model": "deepseek_v3"}, "fx", "MLA"),
        ({}, "torchair", "GE graphs"),
    ],
)
def test_what_our_own_capture_cannot_serve_names_the_default(line, compiler, cause, folders):
    given = arguments(line, folders) | {"model": folders[line.get("model", "qwen3")]}
    with pytest.raises(ValueError, match=f"does not support {cause}.*the default, auto"):
        configured(given, ON | {"graph_compiler": compiler})


@only_on_the_newest
@pytest.mark.parametrize("key", OUTDATED)
def test_the_keys_that_are_left_out_are_refused_without_the_switch_too(key, folders):
    with pytest.raises(ValueError, match=key):
        configured({"model": folders["qwen3"], "additional_config": {key: True}})


def test_a_prefill_node_shares_the_settings_of_a_decode_node_that_captures(folders):
    given = arguments({"enforce_eager": True, "dp": 2}, folders)
    config = configured(given, ON | {"graph_compiler": "fx", "graph_batch_sizes": [2]})
    decided = configuring.config_of(config)
    assert (decided.own_capture, decided.batch_sizes) == (False, ())
