"""A program that starts a tiny model from the cache in a folder, and compares it with eager."""

import functools
import logging.handlers
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from graph_backend._log import logger
from graph_backend.diagnosis.finding import answer
from graph_backend.graphs.build.rounding import mismatch_with
from graph_backend.runner.engine import Engine
from graph_backend.runner.model.steps import Chunk
from graph_backend.runner.model_runner import ModelRunner

_LENGTH = 256
_TIMED_STEPS = 15


@torch.no_grad()
def start(folder: Path, compiler: str, device: str) -> dict[str, Any]:
    warnings = logging.handlers.BufferingHandler(capacity=1000)
    warnings.setLevel(logging.WARNING)
    logger.addHandler(warnings)
    if not (model := folder / "model").exists():
        sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 512}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = transformers.LlamaConfig(
            num_hidden_layers=2, initializer_range=0.1, **sizes, **heads
        )
        torch.manual_seed(0)
        transformers.LlamaForCausalLM(config).save_pretrained(model)
    given: dict[str, Any] = {"cache_dir": folder / "cache", "compiler": compiler, "device": device}
    given |= {"batch_sizes": "1,4", "max_model_len": _LENGTH, "no_compile": False}
    engine = ModelRunner(model, additional_config={"enable_graph_mode": True}, **given)._engine
    serving, steps, width = engine.serving, engine.steps, engine.steps.table_width
    # Three padded rows that grow across the end of a block, which the start's own check does not.
    rows = [
        (start, list(range(row * width, (row + 1) * width)))
        for row, start in enumerate((3, 60, 126))
    ]
    mismatches = []
    inputs = steps.prefill_inputs([Chunk(range(start), 0, blocks) for start, blocks in rows])
    if mismatch := mismatch_with(serving.prefill(*inputs), functools.partial(steps, *inputs)):
        mismatches.append(f"the result of a prefill {mismatch}")
    for step in range(4):
        inputs = steps.decode_inputs([(step, start + step, blocks) for start, blocks in rows])
        if mismatch := mismatch_with(serving.decode(*inputs), functools.partial(steps, *inputs)):
            mismatches.append(f"the result of decode step {step} {mismatch}")
    return {
        "statuses": [graph.status for graph in (*engine.graphs, *engine.prefill_graphs)],
        "mismatches": mismatches,
        "warnings": [record.getMessage() for record in warnings.buffer],
        "graphs_ready_seconds": round(engine.seconds["graphs"], 3),
        "graph_step_ms": _milliseconds(engine, functools.partial(serving.decode, *inputs)),
        "eager_step_ms": _milliseconds(engine, functools.partial(steps, *inputs)),
    }


def _milliseconds(engine: Engine, step: Callable[[], object]) -> float:
    times = []
    for _ in range(_TIMED_STEPS):
        engine.device.synchronize()
        started = time.perf_counter()
        step()
        engine.device.synchronize()
        times.append(time.perf_counter() - started)
    return round(statistics.median(times) * 1000, 3)


if __name__ == "__main__":
    answer(start(Path(sys.argv[1]), *sys.argv[2:]))
