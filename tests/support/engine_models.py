"""Tiny checkpoints of kinds that transformers does not write."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.models import TINY, save_tiny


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


def save_hybrid(folder):
    """Qwen3.5, with a layer of linear attention and a full one, and its smallest vision tower."""
    text = TINY | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 64}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
    text["rope_parameters"] |= {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    vision |= {"out_hidden_size": TINY["hidden_size"], "num_position_embeddings": 16}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    save_tiny(folder)  # for its tokenizer
    torch.manual_seed(0)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    return folder


def save_adapter(folder, base, merged):
    """A LoRA adapter as peft writes it. `merged` gets the model that it makes of `base`."""
    weights, adapter, rank = load_file(base / "model.safetensors"), {}, 8
    generator = torch.Generator().manual_seed(2)
    for name in [name for name in weights if name.endswith(("q_proj.weight", "down_proj.weight"))]:
        outputs, inputs = weights[name].shape
        a, b = (
            torch.randn(size, generator=generator) / 4 for size in [(rank, inputs), (outputs, rank)]
        )
        module = f"base_model.model.{name.removesuffix('.weight')}"
        adapter |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        weights[name] += b @ a
    folder.mkdir()
    save_file(adapter, folder / "adapter_model.safetensors")
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["q_proj", "down_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"peft_type": "LORA"}))
    save_file(weights, shutil.copytree(base, merged) / "model.safetensors")
    return folder


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


class WorkerExtension:
    """vLLM adds a trainer's class such as this one to the bases of its worker."""
