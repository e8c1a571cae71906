"""One start of one contender, in a process of its own. Prints its figures as JSON."""

import argparse
import json
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

from graph_backend.runner.engine import Engine
from graph_backend.runner.options import RunnerOptions

CONTEXT = 100
STEPS = 24
STATIC_CACHE = 256


def prompts(size: int) -> torch.Tensor:
    return torch.randint(10, 1000, (size, CONTEXT), generator=torch.Generator().manual_seed(0))


def median_ms(step: Callable[[int], object], repeats: int = STEPS) -> float:
    times = []
    for index in range(repeats):
        started = time.perf_counter()
        step(index)
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


def ours(given: argparse.Namespace) -> dict[str, Any]:
    options = {
        "model": given.model,
        "dtype": given.dtype,
        "batch_sizes": given.sizes,
        "max_model_len": given.max_model_len,
        "cache_dir": given.folder,
    }
    engine = Engine(RunnerOptions.create(options, graphs_by_default=given.name == "ours"))
    engine.load()
    engine.prepare()
    width = -(-(CONTEXT + STEPS) // engine.steps.block_size)

    def step_ms(size: int) -> float:
        tables = [list(range(row * width, (row + 1) * width)) for row in range(size)]
        for prompt, blocks in zip(prompts(size).tolist(), tables, strict=True):
            engine.steps.prefill(prompt, blocks)

        def step(index: int) -> object:
            rows = [(index, CONTEXT + index, blocks) for blocks in tables]
            return engine.decode(*engine.steps.decode_inputs(rows))

        return median_ms(step)

    steps = {size: step_ms(size) for size in given.sizes}
    weights = [weight.view(-1).view(torch.float32) for weight in engine.steps.model.parameters()]
    return {
        "start": engine.seconds["graphs"],
        "statuses": [graph.status for graph in engine.graphs],
        "steps": steps,
        "read_weights": median_ms(lambda _: [weight.sum() for weight in weights], 9),
    }


def peer(given: argparse.Namespace) -> dict[str, Any]:
    dtype = getattr(torch, given.dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=dtype).eval()
    config = model.config

    def forward(tokens: torch.Tensor, positions: torch.Tensor, cache: Any) -> Any:
        return model(input_ids=tokens, position_ids=positions, past_key_values=cache).logits

    def inputs(size: int, position: int) -> tuple[torch.Tensor, torch.Tensor, Any]:
        return torch.full((size, 1), position), torch.full((size, 1), position), caches[size]

    def ready(size: int) -> Callable[..., Any]:
        if given.name == "eager":
            return forward
        compiled = torch.compile(forward, fullgraph=True, dynamic=False)
        if given.name == "stock":
            return compiled
        path = given.folder / f"{size}.aot"
        if not path.exists():
            built = compiled.aot_compile((inputs(size, 0), {}))
            built.save_compiled_function(str(path), external_data={"model": model})
            return built
        with path.open("rb") as file:
            return torch.compiler.load_compiled_function(
                file, f_globals=globals(), external_data={"model": model}
            )

    started = time.perf_counter()
    caches, functions = {}, {}
    for size in given.sizes:
        caches[size] = transformers.StaticCache(config=config, max_cache_len=STATIC_CACHE)
        caches[size].early_initialization(
            size, config.num_key_value_heads, config.head_dim, dtype, model.device
        )
        functions[size] = ready(size)
        functions[size](*inputs(size, 0))
    start = time.perf_counter() - started

    def step_ms(size: int) -> float:
        caches[size].reset()
        model(input_ids=prompts(size), past_key_values=caches[size], logits_to_keep=1)
        return median_ms(lambda index: functions[size](*inputs(size, CONTEXT + index)))

    return {"start": start, "steps": {size: step_ms(size) for size in given.sizes}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["ours", "ours_eager", "stock", "aot_compile", "eager"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--sizes", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--max-model-len", type=int, default=2048)
    given = parser.parse_args()
    with torch.no_grad():
        figures = ours(given) if given.name.startswith("ours") else peer(given)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps(figures | {"peak_mib": peak}))


if __name__ == "__main__":
    main()
