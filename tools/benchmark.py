"""Start-up and decode beside stock torch.compile and eager. Run it on a quiet machine."""

import argparse
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from measuring import SMOL, Target, report, run, spread


def measure(given: argparse.Namespace, scratch: Path) -> dict[str, Any]:
    def start(name: str, folder: str) -> Any:
        (home := scratch / folder).mkdir(exist_ok=True)
        # Inductor keeps precompiled headers in the temporary folder, so a cold start gets its own.
        env = {"TORCHINDUCTOR_CACHE_DIR": home / "inductor", "TMPDIR": home}
        options = ["--model", given.model, "--dtype", given.dtype]
        return run("contender.py", name, home, *options, env=env)

    compiling = ["ours", *given.peers]
    cold = {name: [start(name, name)] for name in compiling}
    warm: dict[str, list[Any]] = {name: [] for name in (*compiling, "eager", "ours_eager")}
    # In turns, so that a noisy minute falls on all alike.
    for turn in range(given.rounds):
        for name, starts in warm.items():
            starts.append(start(name, name))
        if turn:
            cold["ours"].append(start("ours", f"ours {turn}"))
    assert all(set(each["statuses"]) == {"hit"} for each in warm["ours"])
    return {
        "model": given.model,
        "dtype": given.dtype,
        "cold_seconds": {name: spread(each["start"] for each in cold[name]) for name in compiling},
        "warm_seconds": {name: spread(each["start"] for each in warm[name]) for name in compiling},
        "step_ms": {
            name: {size: spread(s["steps"][size] for s in starts) for size in starts[0]["steps"]}
            for name, starts in warm.items()
        },
        "read_weights_ms": spread(each["read_weights"] for each in warm["ours"]),
        "peak_mib": {name: spread(each["peak_mib"] for each in warm[name]) for name in warm},
    }


def targets(figures: dict[str, Any]) -> list[Target]:
    def over_ours(section: str, peer: str) -> float:
        return float(figures[section][peer]["median"] / figures[section]["ours"]["median"])

    def step_gains(peer: str) -> list[float]:
        steps = figures["step_ms"]
        return [steps[peer][n]["median"] / ours["median"] for n, ours in steps["ours"].items()]

    return [
        Target("cold start, against stock", over_ours("cold_seconds", "stock"), 2),
        Target("warm start, against stock", over_ours("warm_seconds", "stock"), 30),
        Target("step, geometric mean, against stock", geometric_mean(step_gains("stock")), 1),
        Target("step, worst size, against eager", min(step_gains("eager")), 1),
        Target("step, worst size, against our eager", min(step_gains("ours_eager")), 1),
        Target("peak memory, of our eager's", 1 / over_ours("peak_mib", "ours_eager"), 0, 1.15),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--peers", nargs="+", default=["stock"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--output", type=Path, help="write the JSON here too")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        figures = measure(given, Path(scratch))
    report(figures, targets(figures), given.output)


if __name__ == "__main__":
    main()
