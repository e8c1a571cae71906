"""Tiny random models, and transformers' own tokens for them."""

import functools
import string
import tempfile

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Wide weights make each token depend on its whole context.
TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.3,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}


def shared_cache():
    """A cache for all tests that count no builds, so that each graph and kernel is built once."""
    return _shared_folder().name


_shared_folder = functools.cache(tempfile.TemporaryDirectory)


def save_tiny(folder, model_type="llama", seed=0, **changes):
    config = transformers.AutoConfig.for_model(model_type, **TINY | changes)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms start as ones and biases as zeros, which hide faults
                parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder)
    vocabulary = {character: index for index, character in enumerate(string.printable + "é")}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="?"))
    tokenizer.decoder = decoders.Fuse()
    template = "{% for m in messages %}<{{ m.content }}>{% endfor %}"
    # Or the class for Qwen2 adds an end token, at which the runner stops and `generate` does not.
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=None)
    wrapped.chat_template = template
    wrapped.save_pretrained(folder)
    return folder


def stock_tokens(model, prompts, max_tokens, dtype=torch.float32, kind=None):
    loaded = (kind or transformers.AutoModelForCausalLM).from_pretrained(model, dtype=dtype)
    results = []
    for prompt in prompts:
        if isinstance(prompt, str):
            prompt = transformers.AutoTokenizer.from_pretrained(model)(prompt)["input_ids"]
        ids = torch.tensor([prompt])
        output = loaded.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False
        )
        results.append(output[0, len(prompt) :].tolist())
    return results


def token_prompts(*lengths):
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(3, 100, (length,), generator=generator).tolist() for length in lengths]


_MOE = {"moe_intermediate_size": 48, "num_experts_per_tok": 2}
_DEEPSEEK = _MOE | {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 2,
    "topk_group": 1,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 12,
}
_STRETCHED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 32}
FAMILIES = {
    "llama": {
        "rope_parameters": _STRETCHED
        | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    },
    "qwen2": {"rope_parameters": _STRETCHED | {"rope_type": "yarn"}},
    "qwen3": {"head_dim": 32},
    "mistral": {"sliding_window": 7},
    "gpt2": {},
    "qwen3_moe": _MOE | {"head_dim": 16, "num_experts": 8},
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
}


# The only sizes that the vendor's operators for latent attention take.
FULL_LATENT = {
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "initializer_range": 0.1,
}


needs_latents = pytest.mark.skipif(
    transformers.__version__.startswith("5.5."), reason="its MLA layers have no expand_kv"
)


def save_family(folder, family, **changes):
    return save_tiny(folder, family, **FAMILIES[family] | changes)


def tiny_bert():
    sizes = {name: TINY[name] for name in ("vocab_size", "hidden_size", "intermediate_size")}
    config = transformers.BertConfig(
        num_hidden_layers=2, num_attention_heads=4, max_position_embeddings=64, **sizes
    )
    torch.manual_seed(0)
    return transformers.BertModel(config).eval()


def sentences(batch, length, device="cpu"):
    """Each ends somewhere else, as a tokenizer pads them."""
    ends = torch.randint(1, length + 1, (batch, 1))
    return {
        "input_ids": torch.randint(100, (batch, length)).to(device),
        "attention_mask": (torch.arange(length) < ends).long().to(device),
    }
