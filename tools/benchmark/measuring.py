"""What the benchmarks share: separate processes, spread, and targets as ratios."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def arguments(description: str | None, rounds: int | None = 3) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--output", type=Path, help="write the figures here too")
    if rounds:
        parser.add_argument("--rounds", type=int, default=rounds)
    return parser


def arguments_or_start(
    description: str | None, start: Callable[..., Any], model: str = SMOL, rounds: int | None = 3
) -> argparse.Namespace:
    """For a tool that `run`s itself: given positional arguments, it makes one start and exits."""
    parser = arguments(description, rounds)
    parser.add_argument("start", nargs="*", help=argparse.SUPPRESS)
    parser.add_argument("--model", default=model)
    given = parser.parse_args()
    if given.start:
        print("\n" + json.dumps(start(*given.start)))  # a peer may have left a line unfinished
        raise SystemExit
    return given


def run(tool: str, *given: object, env: Mapping[str, object] | None = None) -> Any:
    """Run a tool in a new process, and return the JSON on the last line that it prints."""
    command = [sys.executable, str(Path(__file__).with_name(tool)), *map(str, given)]
    variables = os.environ | {name: str(value) for name, value in (env or {}).items()}
    variables["BENCHMARK_STARTED"] = str(time.monotonic())
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    print(tool, *given[:1], done.stdout.splitlines()[-1], file=sys.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def process_seconds() -> float:
    """Since `run` started this process, so with Python, the imports and the weights."""
    return time.monotonic() - float(os.environ["BENCHMARK_STARTED"])


def spread(values: Iterable[float]) -> dict[str, float]:
    listed = list(values)
    figures = {"median": statistics.median(listed), "min": min(listed), "max": max(listed)}
    return {name: float(f"{value:.4g}") for name, value in figures.items()}


def in_turns(calls: Mapping[Any, Callable[[int], object]], turns: int = 24) -> dict[Any, Any]:
    """Milliseconds for each. In turns, so that a noisy moment falls on all alike."""
    times: dict[Any, list[float]] = {name: [] for name in calls}
    for turn in range(turns):
        for name, call in calls.items():
            started = time.perf_counter()
            call(turn)
            times[name].append((time.perf_counter() - started) * 1000)
    return {name: spread(taken) for name, taken in times.items()}


def machine() -> dict[str, object]:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": name[1] if name else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "torch": version("torch"),
        "transformers": version("transformers"),
    }


@dataclass(frozen=True)
class Target:
    what: str
    ratio: float
    at_least: float = 0
    at_most: float = float("inf")

    def __str__(self) -> str:
        bound = f"at least {self.at_least}" if self.at_least else f"at most {self.at_most}"
        verdict = "met" if self.at_least <= self.ratio <= self.at_most else "MISSED"
        return f"{self.what}: {self.ratio:.2f}x ({bound}x: {verdict})"


def report(figures: Mapping[str, Any], targets: Iterable[Target], path: Path | None) -> None:
    result = {"machine": machine(), **figures}
    print(json.dumps(result | {"targets": list(map(str, targets))}, indent=1))
    if path:
        path.write_text(json.dumps(result, indent=1) + "\n")
