"""Start-up and decode beside stock torch.compile and eager. Run it on a quiet machine."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from measuring import SMOL, Target, arguments, report, run, spread

PEERS = ("stock", "aot_compile")


def measure(given: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    def start(name: str, folder: str, *more: str) -> Any:
        (home := scratch / folder).mkdir(exist_ok=True)
        # Inductor keeps precompiled headers in the temporary folder, so a cold start gets its own.
        env = {"TORCHINDUCTOR_CACHE_DIR": home / "inductor", "TMPDIR": home}
        options = ["--model", given.model, "--dtype", given.dtype, *more]
        return run("contender.py", name, home, *options, env=env)

    # The peers share Inductor's cache, so only stock's first start is a cold one.
    peers = [name for name in PEERS if name in given.peers]
    homes = {"ours": "ours", **dict.fromkeys(peers, "peers")}
    cold = {name: [start(name, home, "--no-steps")] for name, home in homes.items()}
    cold.pop("aot_compile", None)
    warm: dict[str, list[Any]] = {name: [] for name in (*homes, "eager", "ours_eager")}
    # In turns, so that a noisy minute falls on all alike.
    for turn in range(given.rounds):
        for name, starts in warm.items():
            more = ["--no-steps"] * (name == "aot_compile")  # its kernels are stock's
            starts.append(start(name, homes.get(name, name), *more))
        if turn:
            cold["ours"].append(start("ours", f"ours {turn}", "--no-steps"))
    assert all(set(each["statuses"]) == {"hit"} for each in warm["ours"])
    stepped = {name: starts for name, starts in warm.items() if "steps" in starts[0]}
    return {
        "model": given.model,
        "dtype": given.dtype,
        "cold_seconds": {name: spread(each["start"] for each in cold[name]) for name in cold},
        "warm_seconds": {name: spread(each["start"] for each in warm[name]) for name in homes},
        "cold_process_seconds": {n: spread(each["process"] for each in cold[n]) for n in cold},
        "warm_process_seconds": {n: spread(each["process"] for each in warm[n]) for n in warm},
        "step_ms": {
            name: {size: spread(s["steps"][size] for s in starts) for size in starts[0]["steps"]}
            for name, starts in stepped.items()
        },
        "read_weights_ms": spread(each["read_weights"] for each in warm["ours"]),
        "peak_mib": {name: spread(each["peak_mib"] for each in warm[name]) for name in stepped},
    }


def targets(figures: dict[str, Any]) -> Iterator[Target]:
    steps = figures["step_ms"]

    def over_ours(section: str, peer: str) -> float:
        return float(figures[section][peer]["median"] / figures[section]["ours"]["median"])

    def step_gains(peer: str) -> list[float]:
        return [steps[peer][n]["median"] / ours["median"] for n, ours in steps["ours"].items()]

    if "stock" in steps:
        gains = step_gains("stock")
        yield Target("cold start, against stock", over_ours("cold_seconds", "stock"), 4)
        yield Target("warm start, against stock", over_ours("warm_seconds", "stock"), 75)
        yield Target("step at size 1, against stock", gains[0], 1.5)
        yield Target("step, geometric mean, against stock", geometric_mean(gains), 1.8)
    if "aot_compile" in figures["warm_seconds"]:
        gain = over_ours("warm_seconds", "aot_compile")
        yield Target("warm start, against aot_compile", gain, 10)
    reads = steps["ours"]["1"]["median"] / figures["read_weights_ms"]["median"]
    yield Target("step at size 1, of reading the weights", reads, at_most=1.4)
    yield Target("step, worst size, against eager", min(step_gains("eager")), 1)
    yield Target("step, worst size, against our eager", min(step_gains("ours_eager")), 1)
    memory = 1 / over_ours("peak_mib", "ours_eager")
    yield Target("peak memory, of our eager's", memory, at_most=1.15)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(given, Path(scratch))
    report(figures, targets(figures), given.output)


if __name__ == "__main__":
    main()
