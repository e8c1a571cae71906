"""The runner's warm start and its peak memory, up to the first token. Run it on a quiet machine.

With --against, it takes turns with another checkout of this project.
"""

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from measuring import PROJECT, SMOL, Target, arguments, report, run, spread


def main() -> None:
    parser = arguments(__doc__, rounds=9)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--against", type=Path, help="the root of the other checkout")
    given = parser.parse_args()
    checkouts = {"this": PROJECT} | ({"other": given.against} if given.against else {})
    starts: dict[str, list[Any]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:

        def start(checkout: str, name: str) -> Any:
            options = "--model", given.model, "--dtype", given.dtype, "--no-steps"
            env = {"PYTHONPATH": checkouts[checkout].resolve()}
            return run("contender.py", name, Path(scratch, checkout), *options, env=env)

        for checkout in checkouts:
            start(checkout, "ours")  # fills the cache
        for _ in range(given.rounds):
            for checkout in checkouts:
                starts[checkout].append(start(checkout, "ours"))
                starts[f"{checkout}_eager"].append(start(checkout, "ours_eager"))
    assert all(each["direct"] for checkout in checkouts for each in starts[checkout])
    assert len({each["text"] for runs in starts.values() for each in runs}) == 1
    seconds, peak = (
        {name: spread(each[field] for each in runs) for name, runs in starts.items()}
        for field in ("process", "peak_mib")
    )

    def ratio(figures: dict[str, Any], other: str) -> float:
        return float(figures["this"]["median"] / figures[other]["median"])

    targets = [Target("peak memory, of our eager's", ratio(peak, "this_eager"), at_most=1.1)]
    if given.against:
        targets.append(Target("warm start, of the other's", ratio(seconds, "other"), at_most=1.05))
    figures = {"model": given.model, "dtype": given.dtype}
    report(figures | {"warm_process_seconds": seconds, "peak_mib": peak}, targets, given.output)


if __name__ == "__main__":
    main()
