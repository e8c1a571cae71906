"""One start of one contender, in a process of its own. Prints its figures as JSON."""

import argparse
import json
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from measuring import SMOL, in_turns, process_seconds

import graph_backend

if TYPE_CHECKING:
    from graph_backend.runner.engine import Engine

SIZES = (1, 2, 4, 8)
CONTEXT = 100
STEPS = 24
STATIC_CACHE = 256


def prompts(size: int) -> torch.Tensor:
    return torch.randint(10, 1000, (size, CONTEXT), generator=torch.Generator().manual_seed(0))


def median_ms(step: Callable[[int], object]) -> float:
    return in_turns({"step": step}, STEPS)["step"]["median"]


def open_engine(**options: Any) -> "Engine":
    from graph_backend.runner.engine import Engine  # the peers must not pay for these imports
    from graph_backend.settings import load, parse_options

    engine = Engine(load(parse_options({"model": SMOL} | options)))
    engine.load()
    engine.prepare()
    return engine


def stepper(engine: "Engine", size: int) -> Callable[[int], object]:
    """Prefills `size` sequences, and returns their n-th decode step."""
    from graph_backend.runner.steps import Chunk

    width = -(-(CONTEXT + STEPS) // engine.steps.block_size)
    tables = [list(range(row * width, (row + 1) * width)) for row in range(size)]
    for prompt, blocks in zip(prompts(size).tolist(), tables, strict=True):
        engine.serving.prefill(*engine.steps.prefill_inputs([Chunk(prompt, 0, blocks)]))

    def step(index: int) -> object:
        rows = [(index, CONTEXT + index, blocks) for blocks in tables]
        return engine.serving.decode(*engine.steps.decode_inputs(rows))

    return step


def ours(given: argparse.Namespace) -> dict[str, Any]:
    engine = open_engine(
        model=given.model,
        dtype=given.dtype,
        batch_sizes=SIZES,
        max_model_len=2048,
        kv_cache_memory_bytes=given.kv_cache_memory_bytes,
        cache_dir=given.folder,
        enforce_eager=given.name == "ours_eager",
    )
    figures = {
        "start": engine.seconds["graphs"],
        "process": process_seconds(),
        "statuses": [graph.status for graph in engine.graphs],
        "pieces_compiled": graph_backend.stats()["pieces_compiled"],
    }
    if given.no_steps:
        return figures
    weights = [weight.view(-1).view(torch.float32) for weight in engine.steps.model.parameters()]
    return figures | {
        "read_weights": median_ms(lambda _: [weight.sum() for weight in weights]),
        "steps": {size: median_ms(stepper(engine, size)) for size in SIZES},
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
        if given.name == "stock":
            return torch.compile(forward, fullgraph=True, dynamic=False)
        path = given.folder / f"{size}.aot"
        if not path.exists():
            # Some of this model's guards cannot be saved, so all are dropped.
            options = {"guard_filter_fn": lambda guards: [False] * len(guards)}
            compiled = torch.compile(forward, fullgraph=True, dynamic=False, options=options)
            built = compiled.aot_compile((inputs(size, 0), {}))
            built.save_compiled_function(str(path), external_data={"model": model})
            return built
        with path.open("rb") as file:
            return torch.compiler.load_compiled_function(
                file, f_globals=globals(), external_data={"model": model}
            )

    started = time.perf_counter()
    caches, functions = {}, {}
    for size in SIZES:
        caches[size] = transformers.StaticCache(config=config, max_cache_len=STATIC_CACHE)
        caches[size].early_initialization(
            size, config.num_key_value_heads, config.head_dim, dtype, model.device
        )
        functions[size] = ready(size)
        functions[size](*inputs(size, 0))
    figures = {"start": time.perf_counter() - started, "process": process_seconds()}
    if given.no_steps:
        return figures

    def step_ms(size: int) -> float:
        caches[size].reset()
        model(input_ids=prompts(size), past_key_values=caches[size], logits_to_keep=1)
        return median_ms(lambda index: functions[size](*inputs(size, CONTEXT + index)))

    return figures | {"steps": {size: step_ms(size) for size in SIZES}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["ours", "ours_eager", "stock", "aot_compile", "eager"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--kv-cache-memory-bytes")
    parser.add_argument("--no-steps", action="store_true", help="time only the start")
    given = parser.parse_args()
    with torch.no_grad():
        figures = ours(given) if given.name.startswith("ours") else peer(given)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps(figures | {"peak_mib": peak}))


if __name__ == "__main__":
    main()
