"""Tiny checkpoints of kinds that transformers does not write."""

import json

import torch
from safetensors.torch import load_file, save_file

from support.models import save_tiny


def save_with_mtp(folder):
    """GLM-4.5: its last layer becomes the draft model."""
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
    save_tiny(folder, "glm4_moe", num_hidden_layers=3, head_dim=32, **experts)
    weights = load_file(folder / "model.safetensors")
    hidden = weights["model.norm.weight"]
    draft = {
        "embed_tokens": weights["model.embed_tokens.weight"],
        "enorm": hidden,
        "hnorm": hidden,
        "eh_proj": torch.randn(len(hidden), 2 * len(hidden)) * 0.1,
        "shared_head.norm": hidden,
        "shared_head.head": weights["lm_head.weight"],
    }
    weights |= {f"model.layers.2.{name}.weight": value.clone() for name, value in draft.items()}
    save_file(weights, folder / "model.safetensors")
    edit_config(folder, num_hidden_layers=2, num_nextn_predict_layers=1)
    return folder


def save_w8a8(folder):
    """As ModelSlim writes it: int8 weights with a scale for each channel."""
    save_tiny(folder, "qwen3", head_dim=32)
    weights = load_file(folder / "model.safetensors")
    description = dict.fromkeys(weights, "FLOAT")
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        scale = weights[name].abs().amax(1, keepdim=True) / 127
        quantised = {
            name: (weights[name] / scale).round().to(torch.int8),
            f"{name}_scale": scale,
            f"{name}_offset": torch.zeros_like(scale),
        }
        weights |= quantised
        description |= dict.fromkeys(quantised, "W8A8_DYNAMIC")
    save_file(weights, folder / "model.safetensors")
    (folder / "quant_model_description.json").write_text(json.dumps(description))
    return folder


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
