"""What must not grow with depth, KV size or `max_model_len`, and the cost of one dispatch."""

import functools
import statistics
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from contender import open_engine, stepper
from contender_torch import STATIC_CACHE
from measuring import SMOL, Target, arguments, in_turns, report, run, spread
from workload import CONTEXT

from graph_backend.graphs.dispatch import Dispatcher


def cold_by_depth(scratch: Path, rounds: int) -> dict[int, Any]:
    times: dict[int, list[float]] = {6: [], 60: []}
    for layers in times:
        config = transformers.AutoConfig.from_pretrained(SMOL, num_hidden_layers=layers)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(scratch / str(layers))
    for turn in range(rounds):
        for layers, taken in times.items():
            taken.append(_start(scratch / f"{layers}-{turn}", scratch / str(layers))["start"])
    return {layers: spread(taken) for layers, taken in times.items()}


def _start(folder: Path, model: Path, *more: object) -> Any:
    return run("contender.py", "ours", folder, "--model", model, "--no-steps", *more)


def new_kv_size(scratch: Path) -> dict[str, Any]:
    again = _start(scratch / "6-0", scratch / "6", "--kv-cache-memory-bytes", "200MB")
    assert set(again["statuses"]) == {"compiled"}
    return {"seconds": round(again["start"], 2), "pieces_compiled": again["pieces_compiled"]}


def step_by_limit(scratch: Path) -> dict[str, Any]:
    steps = {}
    for limit in (256, 8192):
        engine = open_engine(batch_sizes=[1, 8], max_model_len=limit, cache_dir=scratch / "limit")
        steps |= {f"{size} at {limit}": stepper(engine, size) for size in (1, 8)}
    return in_turns(steps)


def dispatch_us(scratch: Path) -> dict[str, Any]:
    """Both sides call a graph that returns at once."""
    engine = open_engine(batch_sizes=[8], max_model_len=256, cache_dir=scratch / "limit")
    logits = torch.zeros(8, 1)
    engine.loaded.graphs[8]._forward = lambda *inputs: (logits,)

    def ours(rows: int, watch: Any) -> Callable[[], Any]:
        inputs = engine.steps.decode_inputs([(1, CONTEXT, range(16))] * rows)
        return functools.partial(Dispatcher(engine.loaded, watch), *inputs)

    def idle(module: Any, inputs: Any) -> Callable[..., Any]:
        results = module.graph.output_node().args[0]
        return lambda *inputs: (logits,) * len(results)

    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    config, tokens = model.config, torch.ones(8, 1, dtype=torch.long)
    cache = transformers.StaticCache(config=config, max_cache_len=STATIC_CACHE)
    cache.early_initialization(8, config.num_key_value_heads, config.head_dim, model.dtype, "cpu")
    compiled = torch.compile(model, backend=idle, fullgraph=True, dynamic=False)
    calls = {
        "runner": ours(8, "nothing"),
        "runner, padded": ours(7, "nothing"),
        "vllm": ours(8, "weights"),
        "capture": ours(8, "model"),
        "dynamo": lambda: compiled(input_ids=tokens, position_ids=tokens, past_key_values=cache),
    }
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(9):
        for name, call in calls.items():
            call()
            times[name].append(statistics.median(timeit.repeat(call, number=1, repeat=300)) * 1e6)
    return {name: spread(taken) for name, taken in times.items()}


def main() -> None:
    given = arguments(__doc__, rounds=2).parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        cold, resized = cold_by_depth(scratch := Path(folder), given.rounds), new_kv_size(scratch)
        steps, calls = step_by_limit(scratch), dispatch_us(scratch)

    def ratio(figures: Any, first: object, second: object) -> float:
        return float(figures[first]["median"] / figures[second]["median"])

    by_limit = max(ratio(steps, f"{size} at 8192", f"{size} at 256") for size in (1, 8))
    targets = [
        Target("cold start, 60 layers against 6", ratio(cold, 60, 6), at_most=2),
        Target("pieces compiled for a new KV size", resized["pieces_compiled"], at_most=0),
        Target("step, max_model_len 8192 against 256", by_limit, at_most=1.1),
        *(
            Target(f"dispatch in {name}, against Dynamo", ratio(calls, "dynamo", name), 10)
            for name in calls
            if name != "dynamo"
        ),
    ]
    figures = {"cold_seconds": cold, "new_kv_size": resized, "step_ms": steps, "call_us": calls}
    report(figures, targets, given.output)


if __name__ == "__main__":
    main()
