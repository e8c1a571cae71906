"""A program that runs a tiny transformers model through graphs, and compares it with eager."""

import json
import sys

import torch
import transformers
from support.models import TINY

import graph_backend

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
SMALL |= {"num_hidden_layers": 1}
CONFIGS = {
    "bert": SMALL | {"vocab_size": 128},
    "llama": TINY | {"initializer_range": 0.1, "head_dim": 64, "num_hidden_layers": 1},
    # T5's second layer differs from its first, whose position bias it takes over.
    "t5": {"vocab_size": 128, "d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2}
    | {"num_decoder_layers": 1},
    "vit": SMALL | {"image_size": 16, "patch_size": 4},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
}


class LastHiddenState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, first, mask=None):
        given = {} if mask is None else {"attention_mask": mask, "use_cache": False}
        if self.model.config.is_encoder_decoder:
            given["decoder_input_ids"] = first[:, :5]
        return self.model(first, **given).last_hidden_state


def inputs(family, size, device):
    if family in ("vit", "resnet"):
        return (torch.randn(size, 3, 16, 16).to(device, torch.bfloat16),)
    mask = torch.arange(9) < torch.randint(4, 10, (size, 1))
    return torch.randint(128, (size, 9)).to(device), mask.long().to(device)


def assert_close(got, expected):
    assert got.device == expected.device
    got, expected = got.cpu().float(), expected.cpu().float()
    torch.testing.assert_close(got, expected, rtol=0, atol=0.03 * expected.abs().max().item())


def forward(family, route, compiler, device):
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    stock = transformers.AutoModel.from_config(config, dtype=torch.bfloat16)
    model = LastHiddenState(stock).eval().to(device)
    if route == "capture":
        sizes = 4, 3
        graphs = graph_backend.capture(
            model, lambda size: inputs(family, size, device), [4], compiler=compiler
        )
    else:
        sizes = 4, 4
        graphs = torch.compile(model, backend="ascend_graph", options={"compiler": compiler})
    for given in (inputs(family, size, device) for size in sizes):
        assert_close(graphs(*given), model(*given))


def generate(family, compiler, device):
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.eval().to(device)
    prompts = torch.randint(128, (2, 7)).to(device)
    how = {"max_new_tokens": 5, "cache_implementation": "static", "disable_compile": True}
    how |= {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    eager = model.forward
    model.forward = torch.compile(eager, backend="ascend_graph", options={"compiler": compiler})
    got = model.generate(prompts, attention_mask=torch.ones_like(prompts), **how)
    assert_close(torch.stack(got.logits, 1), eager(got.sequences[:, :-1]).logits[:, 6:])


if __name__ == "__main__":
    family, route, compiler, device = sys.argv[1:]
    torch.manual_seed(0)
    with torch.no_grad():
        if route == "generate":
            generate(family, compiler, device)
        else:
            forward(family, route, compiler, device)
    print(json.dumps(graph_backend.stats()))
