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


def tiny_model(family: str) -> Any:
    default = transformers.CONFIG_MAPPING[family]()
    config = type(default)(**_shrunk(default.to_dict()))
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MAX_PARAMETERS:
        raise ValueError(f"it still has {size} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.requires_grad_(False).parameters():
        # Wide weights make tokens depend on the context, whatever the family's own start is.
        if parameter.ndim < 2 or parameter.std() < 0.1:
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def _shrunk(fields: dict[str, Any]) -> dict[str, Any]:
    layers = next((fields[name] for name in _SMALL[LAYERS].split() if fields.get(name)), None)
    small = {}
    for name, value in fields.items():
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
