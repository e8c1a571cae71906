"""A tiny random model of any family, from the family's default configuration."""

from typing import Any

import torch
import transformers

LAYERS = 3
MAX_PARAMETERS = 60_000_000
_SMALL = {
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    128: "vocab_size vocab_size_per_layer_input max_position_embeddings n_positions",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim",
    96: "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size prefix_dense_intermediate_size",
    48: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size",
    16: "head_dim global_head_dim swa_head_dim v_head_dim kv_lora_rank q_lora_rank kv_channels "
    "qk_head_dim hidden_size_per_layer_input",
    8: "sliding_window qk_rope_head_dim qk_nope_head_dim num_experts num_local_experts "
    "n_routed_experts moe_num_experts",
    4: "num_attention_heads n_head n_heads decoder_attention_heads encoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk n_group zero_expert_num",
    1: "topk_group first_k_dense_replace n_shared_experts",
    0: "num_kv_shared_layers",
    0.3: "initializer_range init_std",
}
_SIZES = {name: value for value, names in _SMALL.items() for name in names.split()}
_NEEDED = "head_dim num_experts_per_tok n_routed_experts n_shared_experts n_group topk_group"
_DERIVED = ("per_layer_config", "_name_or_path", "output_attentions")
_TEXT_ONLY = ("gemma3n", "gemma4", "gemma4_unified")
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# What a family's defaults leave open, and a checkpoint would give.
_COMPLETIONS: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "hrm_text": {"num_layers_per_stack": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "nemotron": {"num_key_value_heads": 2},
    "xmod": {"default_language": "en_XX"},
}


def save_tiny_model(family: str, folder: str) -> None:
    default = transformers.CONFIG_MAPPING[family]()
    default = default.get_text_config() if family in _TEXT_ONLY else default
    config = type(default)(**_shrunk(default.to_dict()) | _COMPLETIONS.get(family, {}))
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    own = config if isinstance(config, kind.config_class) else config.get_text_config()
    with torch.device("meta"):
        size = kind._from_config(own).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = kind._from_config(own, dtype=torch.float32)
    for parameter in model.requires_grad_(False).parameters():
        # Wide weights make tokens depend on the context, whatever the family's own start is.
        if parameter.ndim < 2 or parameter.std() < 0.1:
            parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder)
    config.save_pretrained(folder)


def _shrunk(fields: dict[str, Any]) -> dict[str, Any]:
    layers = next((fields[name] for name in _SMALL[LAYERS].split() if fields.get(name)), None)
    small = {}
    for name, value in fields.items():
        if name in _DERIVED:
            continue
        if isinstance(value, dict) and name.endswith("config"):
            value = _shrunk(value)
        elif name in _SIZES and (isinstance(value, int | float) or name in _NEEDED.split()):
            value = _SIZES[name]
        elif isinstance(value, list) and len(value) == layers:
            # One layer of each kind.
            kinds = [kind for at, kind in enumerate(value) if kind not in value[:at]]
            value = [_SIZES.get(name, kind) for kind in (kinds[:1] * LAYERS + kinds)[-LAYERS:]]
        elif name.endswith("token_id") and value is not None:
            value = 1 if name == "pad_token_id" else 2
        small[name] = value
    if "kv_lora_rank" in fields:
        small["num_key_value_heads"] = small["num_attention_heads"]
        small |= {"head_dim": small["qk_rope_head_dim"]} if "head_dim" in fields else {}
    return small | ({"is_decoder": True} if "is_decoder" in fields else {})
