"""The runner's cold and warm starts and their peak memory, up to the first token.

With --against, it takes turns with another checkout of this project. Run it on a quiet machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from measuring import PROJECT, SMOL, Target, arguments, report, run, spread
from workload import PROMPT

WARM_TURNS = 3  # in each round


def generate_seconds(model: str, dtype: str, folder: Path, checkout: Path) -> float:
    """Until the command, with its default batch sizes and an empty cache, has printed a token."""
    options = "--model", model, "--dtype", dtype, "--prompt", PROMPT, "--max-tokens", "1"
    command = [Path(sys.executable).with_name("graph-cache"), "generate", *options]
    variables = {"PYTHONPATH": checkout, "GRAPH_CACHE_DIR": folder, "PYTHONUNBUFFERED": 1}
    env = os.environ | {name: str(value) for name, value in variables.items()}
    started = time.monotonic()
    with subprocess.Popen(command, env=env, cwd=folder.parent, stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline()
        seconds = time.monotonic() - started
        process.communicate()
    assert process.returncode == 0
    return seconds


def one_round(given: argparse.Namespace, checkout: Path, scratch: Path) -> dict[str, list[Any]]:
    def start(name: str = "ours", model: str = given.model) -> Any:
        options = "--model", model, "--dtype", given.dtype, "--no-steps"
        return run("contender.py", name, scratch / "cache", *options, env={"PYTHONPATH": checkout})

    starts = {"eager": [start("ours_eager")], "cold": [start()]}
    starts["warm"] = [start() for _ in range(WARM_TURNS)]
    assert all(each["direct"] for each in starts["warm"])
    assert len({each["text"] for runs in starts.values() for each in runs}) == 1
    if given.second_model:
        starts["second_model"] = [start(model=given.second_model)]
    seconds = generate_seconds(given.model, given.dtype, scratch / "empty", checkout)
    return starts | {"cold_generate": [{"process": seconds}]}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--second-model", help="is started on the cache that the first has filled")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--against", type=Path, help="the root of the other checkout")
    given = parser.parse_args()
    checkouts = {"this": PROJECT} | ({"other": given.against.resolve()} if given.against else {})
    starts: dict[str, list[Any]] = defaultdict(list)
    for _ in range(given.rounds):
        for name, checkout in checkouts.items():
            with tempfile.TemporaryDirectory() as scratch:
                for kind, runs in one_round(given, checkout, Path(scratch)).items():
                    starts[f"{name}_{kind}"] += runs
    seconds, peak = (
        {
            name: spread(it[field] for it in runs)
            for name, runs in starts.items()
            if field in runs[0]
        }
        for field in ("process", "peak_mib")
    )

    def ratio(figures: dict[str, Any], kind: str, other: str = "") -> float:
        return float(
            figures[f"this_{kind}"]["median"] / figures[other or f"other_{kind}"]["median"]
        )

    targets = [
        Target("peak memory, of our eager's", ratio(peak, "warm", "this_eager"), at_most=1.1)
    ]
    if given.against:
        kinds = ("cold", "warm", "cold_generate", *["second_model"] * bool(given.second_model))
        targets += [Target(f"{k}, of the other's", ratio(seconds, k), at_most=1.05) for k in kinds]
        targets.append(Target("peak memory, of the other's", ratio(peak, "warm"), at_most=1.05))
    figures = {"model": given.model, "dtype": given.dtype}
    report(figures | {"process_seconds": seconds, "peak_mib": peak}, targets, given.output)


if __name__ == "__main__":
    main()
