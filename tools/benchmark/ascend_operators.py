"""A decode step's device operators and memory traffic, at real models' layer sizes.

Run it under `tests/ascend/run`. These are counts from the GE graph, and no time on any device.
A layer's operators are those of two layers, less those of one. The vocabulary is small, since a
real output head would be most of two layers' bytes, and would hide any waste.
"""

import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from measuring import Target, arguments_or_start, report, run

BATCH_SIZES, CONTEXT, MAX_MODEL_LEN = (1, 16), 1024, 32768
_QWEN3 = {"num_attention_heads": 32, "head_dim": 128}
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-8B": {
        **_QWEN3,
        "model_type": "qwen3",
        "hidden_size": 4096,
        "num_key_value_heads": 8,
        "intermediate_size": 12288,
    },
    "Qwen3-30B-A3B": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "num_key_value_heads": 4,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "DeepSeek-V2-Lite": {
        "model_type": "deepseek_v2",
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "first_k_dense_replace": 1,
        "intermediate_size": 10944,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
    },
}
MOST_OPERATORS = {"Qwen3-8B": 16, "Qwen3-30B-A3B": 24, "DeepSeek-V2-Lite": 32}


def random_model(fields: dict[str, Any], layers: int) -> Any:
    import torch
    import transformers

    fields = fields | {"vocab_size": 1024, "max_position_embeddings": MAX_MODEL_LEN}
    config = transformers.AutoConfig.for_model(**fields, num_hidden_layers=layers)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def least_bytes(model: Any, batch_size: int, experts_in_use: int) -> int:
    """The weights in use and the live KV cache, from transformers' model alone."""
    config, values = model.config, 0
    for name, weight in model.named_parameters():
        if ".experts." in name:
            values += weight[0].numel() * experts_in_use // _routed_layers(model)
        else:
            values += batch_size * weight.shape[1] if "embed" in name else weight.numel()
    if hasattr(config, "kv_lora_rank"):
        per_token = config.kv_lora_rank + config.qk_rope_head_dim
    else:
        per_token = 2 * config.num_key_value_heads * config.head_dim
    return int(2 * (values + per_token * config.num_hidden_layers * batch_size * CONTEXT))


def _routed_layers(model: Any) -> int:
    return sum(hasattr(layer.mlp, "experts") for layer in model.model.layers)


def ours(model: Any, folder: str) -> dict[int, dict[str, Any]]:
    import torch
    from contender import engine_without_graphs
    from mock_cann import counting, graph_engine

    from graph_backend.graphs.dispatch import Dispatcher

    model.save_pretrained(f"{folder}/model")
    given = {"model": f"{folder}/model", "batch_sizes": BATCH_SIZES, "cache_dir": f"{folder}/cache"}
    given |= {"max_model_len": MAX_MODEL_LEN, "kv_budget": "512MB", "compiler": "torchair"}
    engine = engine_without_graphs(**given)
    figures, width = {}, CONTEXT // engine.steps.block_size
    for size in BATCH_SIZES:
        spec = replace(engine.spec(), dynamic=None, batch_sizes=(size,))
        engine.source.loaded.clear()  # so that the KV cache is filled again, for the checks
        loaded = engine.source.load_graphs(engine.dummy_runs, spec)
        assert len(loaded.graphs[size].pieces) == 1
        graph, _ = graph_engine.loaded[-1]
        rows = [(row, CONTEXT - 1, range(row * width, (row + 1) * width)) for row in range(size)]
        for cache in (tensor for layer in engine.steps.caches for tensor in layer):
            cache.zero_()  # or all rows would attend alike, and choose the same experts
        with counting.traffic(graph) as traffic, torch.no_grad():
            Dispatcher(loaded, watch="nothing")(*engine.steps.decode_inputs(rows))
        figures[size] = {
            "operators": counting.operators(graph),
            "bytes": traffic.bytes.total(),
            "least_bytes": least_bytes(model, size, sum(traffic.experts[::2])),
        }
    return figures


class _ConvertedError(Exception):
    pass


def stock(model: Any, folder: str) -> dict[int, dict[str, Any]]:
    """With a static cache, eager attention and batched experts, and the help that it needs."""
    import torch
    import torchair
    import transformers
    from mock_cann import counting, graph_engine

    from graph_backend.compilers.ascend.decompositions import DECOMPOSITIONS

    def stop(*given: object) -> None:
        raise _ConvertedError

    graph_engine.TorchNpuGraphBase.run = stop
    model.config._attn_implementation, model.config._experts_implementation = "eager", "batched_mm"
    if model.config.model_type == "deepseek_v2":
        _use_real_rotary(model)
    model.to("npu").requires_grad_(False)
    aten = torch.ops.aten
    without_converters = {
        aten.index_copy.default: DECOMPOSITIONS[aten.index_copy.default],
        aten.repeat_interleave.self_int: lambda rows, times, dim: (
            rows[:, None].expand(-1, times, -1).flatten(0, 1)
        ),
    }
    backend = torchair.get_npu_backend(custom_decompositions=without_converters)
    step, figures = torch.compile(model, backend=backend, dynamic=False, fullgraph=True), {}
    for size in BATCH_SIZES:
        cache = transformers.StaticCache(model.config, max_cache_len=CONTEXT)
        tokens = torch.zeros(size, 1, dtype=torch.long, device="npu")
        graph_engine.loaded.clear()
        with torch.no_grad():
            model(tokens, past_key_values=cache)  # which allocates the cache
            try:
                step(tokens, past_key_values=cache, position_ids=tokens + 1)
            except Exception:  # torchair wraps ours
                if not graph_engine.loaded:
                    raise
        figures[size] = {"operators": counting.operators(graph_engine.loaded[-1][0])}
    return figures


def _use_real_rotary(model: Any) -> None:
    """DeepSeek V3's, since torchair converts no complex numbers."""
    import torch
    from transformers.models.deepseek_v2 import modeling_deepseek_v2 as v2
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as v3

    class Rotary(v3.DeepseekV3RotaryEmbedding):
        def forward(self, x: Any, position_ids: Any) -> Any:
            return torch.stack(super().forward(x, position_ids))

    model.model.rotary_emb = Rotary(model.config)
    v2.apply_rotary_emb = lambda q, k, angles: v3.apply_rotary_pos_emb_interleave(q, k, *angles)


def one_side(side: str, name: str, layers: str) -> dict[int, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        return {"ours": ours, "stock": stock}[side](random_model(MODELS[name], int(layers)), folder)


def measure(name: str) -> dict[str, dict[str, Any]]:
    env = {"MOCK_NPU_MEMORY": 16 * 2**30}
    figures: dict[str, dict[str, Any]] = {str(size): {} for size in BATCH_SIZES}
    for side in ("ours", "stock"):
        one, two = (run(Path(__file__).name, side, name, layers, env=env) for layers in (1, 2))
        for size, step in two.items():
            layer = Counter(step["operators"]) - Counter(one[size]["operators"])
            totals = {"a_layer": layer.total(), "a_step": sum(step["operators"].values())}
            figures[size][side] = step | totals | {"operators": layer}
    return figures


def main() -> None:
    given = arguments_or_start(__doc__, one_side, model="all", rounds=None)
    figures = {name: measure(name) for name in MODELS if given.model in ("all", name)}
    targets = []
    for name, by_size in figures.items():
        for size, found in ((size, sides["ours"]) for size, sides in by_size.items()):
            case, most = f"{name} at batch size {size}", MOST_OPERATORS[name]
            targets += [
                Target(f"{case}, operators a layer to {most}", found["a_layer"] / most, at_most=1),
                Target(
                    f"{case}, bytes to the least",
                    found["bytes"] / found["least_bytes"],
                    at_most=1.1,
                ),
            ]
    report({"models": figures}, targets, given.output)


if __name__ == "__main__":
    main()
