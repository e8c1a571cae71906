"""One start of ONNX Runtime GenAI, on a model that its own builder has converted."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from measuring import process_seconds
from workload import (
    CONTEXT,
    PREFILL_TURNS,
    PREFILLS,
    PROMPT,
    STEP_SIZES,
    STEPS,
    median_ms,
    prompts,
    run_contender,
)

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
LARGEST_BATCH = 32  # a larger step is several of these


def convert(given: argparse.Namespace) -> None:
    source = ["-i" if os.path.isdir(given.model) else "-m", given.model]
    # As we do, it then runs the output head on a prompt's last token only.
    options = ["--extra_options", "hf_token=false", "prune_lm_head=true"]
    hub = os.environ.get("HF_HUB_CACHE") or os.path.expanduser("~/.cache/huggingface/hub")
    target = ["-o", str(given.folder / "model"), "-p", "fp32", "-e", "cpu", "-c", hub]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
    subprocess.run([*builder, *source, *target, *options], stdout=sys.stderr, check=True)


def measure(given: argparse.Namespace) -> dict[str, Any]:
    if not (given.folder / "model").exists():
        convert(given)
    import numpy
    import onnxruntime_genai as genai

    config = genai.Config(str(given.folder / "model"))
    cores = len(os.sched_getaffinity(0))
    session = f'{{"session_options": {{"intra_op_num_threads": {cores}}}}}'
    config.overlay(f'{{"model": {{"decoder": {session}}}}}')
    model = genai.Model(config)

    def generator(rows: int, length: int) -> Any:
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(batch_size=rows, min_length=length, max_length=length)
        return genai.Generator(model, parameters)

    def prefill(started: Any, tokens: Any) -> Any:
        started.append_tokens(numpy.array(tokens, dtype=numpy.int32))
        started.generate_next_token()
        return started

    tokenizer = genai.Tokenizer(model)
    first = prefill(generator(1, 256), [tokenizer.encode(PROMPT)])
    figures = {"text": tokenizer.decode(first.get_next_tokens()), "process": process_seconds()}
    if given.no_steps:
        return figures

    def prefill_ms(length: int) -> float:
        started, tokens = generator(1, length + 2), prompts(1, length)
        clock = time.perf_counter()
        prefill(started, tokens)
        return (time.perf_counter() - clock) * 1000

    def stepper(size: int) -> Callable[[int], object]:
        rows = min(size, LARGEST_BATCH)
        parts = [
            prefill(generator(rows, CONTEXT + STEPS + 2), prompts(rows))
            for _ in range(size // rows)
        ]
        return lambda _: [part.generate_next_token() for part in parts]

    return figures | {
        "prefills": {n: median(prefill_ms(n) for _ in range(PREFILL_TURNS)) for n in PREFILLS},
        "steps": {size: median_ms(stepper(size)) for size in STEP_SIZES},
    }


if __name__ == "__main__":
    run_contender(__doc__, measure)
