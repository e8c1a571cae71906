"""The work that every contender of runner.py does. Imports no torch, since one needs none."""

import argparse
import json
import random
import resource
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measuring import in_turns

PROMPT = "The capital of France is"
START_SIZES = (1, 8)  # the batch sizes that a start makes ready
STEP_SIZES = (1, 8, 32, 64)
PREFILLS = (16, 128, 512)
COMPARED_TOKENS = 8  # of the reply to PROMPT
CONTEXT = 100
STEPS = 24
PREFILL_TURNS = 7


def prompts(count: int, length: int = CONTEXT) -> list[list[int]]:
    generator = random.Random(0)
    return [[generator.randrange(10, 1000) for _ in range(length)] for _ in range(count)]


def median_ms(call: Callable[[int], object], turns: int = STEPS) -> float:
    return in_turns({"call": call}, turns)["call"]["median"]


def run_contender(
    description: str | None, measure: Callable[[argparse.Namespace], dict[str, Any]]
) -> None:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("name")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--kv-cache-memory-bytes")
    parser.add_argument("--no-steps", action="store_true", help="time only the start")
    parser.add_argument("--all-sizes", action="store_true", help="with large steps and prefills")
    figures = measure(parser.parse_args())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"peak_mib": peak} | figures))
