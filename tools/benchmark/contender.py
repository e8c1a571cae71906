"""One start of our runner: `ours` in graph mode, or `ours_eager`."""

import argparse
from collections.abc import Callable
from typing import Any

from measuring import SMOL, in_turns, process_seconds
from workload import (
    COMPARED_TOKENS,
    CONTEXT,
    PREFILL_TURNS,
    PREFILLS,
    PROMPT,
    START_SIZES,
    STEP_SIZES,
    STEPS,
    median_ms,
    prompts,
    run_contender,
)

import graph_backend


def open_engine(**options: Any) -> Any:
    """Makes a full start, for the tools that need the model."""
    from graph_backend.runner.start.start import start
    from graph_backend.settings import load, parse_options

    return start(load(parse_options({"model": SMOL} | options)), direct=False)


def engine_without_graphs(**options: Any) -> Any:
    """Has its model's weights and its KV cache, for the tools that load graphs themselves."""
    from graph_backend.runner.engine import Engine
    from graph_backend.runner.start.full import FullSource
    from graph_backend.runner.start.source import Setup
    from graph_backend.settings import load, parse_options

    return Engine(FullSource(Setup.of(load(parse_options(options)))))


def stepper(engine: Any, size: int) -> Callable[[int], object]:
    """Prefills `size` sequences, and returns their n-th decode step, up to the chosen tokens."""
    from graph_backend.runner.model.steps import Chunk
    from graph_backend.runner.serve.request import Sampling
    from graph_backend.runner.serve.sampling import Sampler, sample

    width = -(-(CONTEXT + STEPS) // engine.steps.block_size)
    tables = [list(range(row * width, (row + 1) * width)) for row in range(size)]
    for prompt, blocks in zip(prompts(size), tables, strict=True):
        engine.serving.prefill(*engine.steps.prefill_inputs([Chunk(prompt, 0, blocks)]))
    samplers = [Sampler(Sampling.for_prompts(1, 1)[0], (), engine.steps.device)] * size

    def step(index: int) -> object:
        rows = [(index, CONTEXT + index, blocks) for blocks in tables]
        return sample(samplers, engine.serving.decode(*engine.steps.decode_inputs(rows)))

    return step


def measure(given: argparse.Namespace) -> dict[str, Any]:
    runner = graph_backend.ModelRunner(
        given.model,
        additional_config={"enable_graph_mode": given.name == "ours"},
        dtype=given.dtype,
        batch_sizes=STEP_SIZES if given.all_sizes else START_SIZES,
        max_model_len=2048,
        kv_cache_memory_bytes=given.kv_cache_memory_bytes,
        cache_dir=given.folder,
    )
    [first] = runner.generate([PROMPT], 1)
    engine = runner._engine
    figures = {
        "process": process_seconds(),
        "text": first.text,
        "start": engine.seconds["graphs"],
        "direct": not engine.why_not_direct,
        "statuses": [graph.status for graph in engine.graphs],
        "pieces_compiled": graph_backend.stats()["pieces_compiled"],
    }
    if given.no_steps:
        return figures

    def prefill_ms(length: int) -> float:
        return median_ms(lambda _: runner.generate(prompts(1, length), 1), PREFILL_TURNS)

    figures["reply"] = runner.generate([PROMPT], COMPARED_TOKENS)[0].text
    figures["prefills"] = {length: prefill_ms(length) for length in PREFILLS if given.all_sizes}
    figures["steps"] = {size: median_ms(stepper(engine, size)) for size in engine.batch_sizes}
    if given.name == "ours":
        # In turns with the step, since the memory's speed drifts.
        times = in_turns({"step": stepper(engine, 1), "read": _reader(engine)}, STEPS)
        figures["steps"][1], figures["read_weights"] = (each["median"] for each in times.values())
    return figures


def _reader(engine: Any) -> Callable[[int], object]:
    import torch

    used = (engine.loaded.tensors[path] for path in engine.loaded.graphs[1].calling.weights)
    weights = {id(each): each for each in used if isinstance(each, torch.nn.Parameter)}
    words = [weight.view(-1).view(torch.float32) for weight in weights.values()]
    return lambda _: [each.sum() for each in words]


if __name__ == "__main__":
    run_contender(__doc__, measure)
