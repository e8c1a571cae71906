"""A program that starts a tiny model from the cache in a folder, and compares it with eager."""

import functools
import json
import sys
from pathlib import Path

import torch
import transformers

from graph_backend._errors import CompileError
from graph_backend.graphs.rounding import mismatch_with
from graph_backend.runner.engine import Engine
from graph_backend.settings import load, parse_options

_LENGTH = 256


@torch.no_grad()
def start(folder: Path, compiler: str, device: str) -> list[str]:
    if not (model := folder / "model").exists():
        sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(
            num_hidden_layers=2, initializer_range=0.1, **sizes, **heads
        )
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(model)
    given = {"model": model, "cache_dir": folder / "cache", "compiler": compiler, "device": device}
    given |= {"batch_sizes": "1,4", "max_model_len": _LENGTH, "no_compile": False}
    engine = Engine(load(parse_options(given)))
    engine.load()
    engine.prepare()
    steps, width = engine.steps, engine.steps.table_width
    # Three padded rows that grow across the end of a block, which the start's own check does not.
    rows = [
        (start, list(range(row * width, (row + 1) * width)))
        for row, start in enumerate((3, 60, 126))
    ]
    for start, blocks in rows:
        steps.prefill(range(start), blocks)
    for step in range(4):
        inputs = steps.decode_inputs([(step, start + step, blocks) for start, blocks in rows])
        if mismatch := mismatch_with(engine.decode(*inputs), functools.partial(steps, *inputs)):
            raise CompileError(f"the result of decode step {step} {mismatch}")
    return [graph.status for graph in engine.graphs]


if __name__ == "__main__":
    print(json.dumps({"statuses": start(Path(sys.argv[1]), *sys.argv[2:])}))
