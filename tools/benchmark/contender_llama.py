"""One start of llama.cpp, on the checkpoint's own bfloat16 weights."""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from statistics import median
from typing import Any

from llama_build import PROGRAMS, SOURCE
from measuring import process_seconds
from workload import (
    COMPARED_TOKENS,
    CONTEXT,
    PREFILL_TURNS,
    PREFILLS,
    PROMPT,
    START_SIZES,
    STEP_SIZES,
    STEPS,
    run_contender,
)

CORES = len(os.sched_getaffinity(0))


def convert(given: argparse.Namespace) -> None:
    """Its own converter, which writes the file with the gguf package."""
    from huggingface_hub import snapshot_download

    is_local = os.path.isdir(given.model)
    files = ["*.json", "*.txt", "model*.safetensors"]
    folder = given.model if is_local else snapshot_download(given.model, allow_patterns=files)
    target = ["--outtype", "bf16", "--outfile", given.folder / "model.gguf"]
    command = [sys.executable, SOURCE / "convert_hf_to_gguf.py", folder, *target]
    subprocess.run(command, stdout=sys.stderr, check=True)


def measure(given: argparse.Namespace) -> dict[str, Any]:
    def call(program: str, *options: object) -> str:
        command = [PROGRAMS / program, "-m", given.folder / "model.gguf", *map(str, options)]
        env = os.environ | {"OMP_THREAD_LIMIT": str(CORES)}  # llama-simple has no option for it
        return subprocess.run(
            command, env=env, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def reply(tokens: int) -> str:
        return call("llama-simple", "-n", tokens, PROMPT).partition(PROMPT)[2].removesuffix("\n")

    def times(lengths: list[int], steps: int, rows: int) -> list[list[dict[str, float]]]:
        """With flash attention on, and off."""
        sizes = "-npp", ",".join(map(str, lengths)), "-ntg", steps, "-npl", rows
        options = *sizes, "-c", rows * (256 if steps > 1 else 768), "-t", CORES, "-tb", CORES
        outputs = (
            call("llama-batched-bench", *options, "-fa", choice, "--output-format", "jsonl")
            for choice in ("on", "off")
        )
        return [[json.loads(it) for it in each.splitlines() if it[:1] == "{"] for each in outputs]

    def step_ms(rows: int) -> float:
        runs = times([CONTEXT] * (3 if rows == 1 else 1), STEPS, rows)
        return min(median(each["t_tg"] for each in run) for run in runs) / STEPS * 1000

    def prefill_ms(length: int) -> float:
        runs = times([length] * PREFILL_TURNS, 1, 1)
        return min(median(each["t_pp"] for each in run) for run in runs) * 1000

    if is_cold := not (given.folder / "model.gguf").exists():
        convert(given)
    started = time.monotonic()  # it needs no Python, so this process's own start does not count
    text = reply(1)
    figures = {
        "text": text,
        "process": process_seconds() if is_cold else time.monotonic() - started,
    }
    if given.no_steps:
        return figures
    steps = {size: step_ms(size) for size in START_SIZES}
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    return figures | {
        "peak_mib": peak,
        "reply": reply(COMPARED_TOKENS),
        "steps": steps | {size: step_ms(size) for size in STEP_SIZES if size not in steps},
        "prefills": {length: prefill_ms(length) for length in PREFILLS},
    }


if __name__ == "__main__":
    run_contender(__doc__, measure)
