"""One short call of a captured encoder, where the check of each call weighs most.

With --against, it takes turns with another checkout of this project. Each is a process that stays
up, and a turn is short, so that a noisy moment falls on both alike.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import PROJECT, Target, arguments, in_turns, report, spread

CALLS = 12  # in a turn


def serve(folder: str) -> None:
    """Takes a turn for each line that it reads, and prints the milliseconds of a call."""
    import torch
    import transformers
    from benchmark_encoder import MINILM, make_inputs

    import graph_backend

    torch.set_grad_enabled(False)
    model, inputs = transformers.AutoModel.from_pretrained(MINILM).eval(), make_inputs(1, 16)
    graphs = graph_backend.capture(model, make_inputs, cache_dir=folder, max_length=512)
    torch.testing.assert_close(graphs(**inputs), model(**inputs), rtol=0, atol=1e-3)
    for _ in sys.stdin:
        taken = in_turns({"call": lambda _: graphs(**inputs)}, CALLS)["call"]["median"]
        assert graph_backend.stats()["eager_calls"] == 0
        print(taken, flush=True)


def main() -> None:
    parser = arguments(__doc__, rounds=200)
    parser.add_argument("folder", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--against", type=Path, help="the root of the other checkout")
    given = parser.parse_args()
    if given.folder:
        return serve(given.folder)
    checkouts = {"this": PROJECT} | ({"other": given.against} if given.against else {})
    times: dict[str, list[float]] = {name: [] for name in checkouts}
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        servers = {}
        for name, root in checkouts.items():
            command = [sys.executable, __file__, Path(scratch, name)]
            env = os.environ | {"PYTHONPATH": str(root.resolve())}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            servers[name] = stack.enter_context(subprocess.Popen(command, env=env, **pipes))
        for _ in range(1 + given.rounds):  # the first waits for the graphs
            for name, server in servers.items():
                print(file=server.stdin, flush=True)
                times[name].append(float(server.stdout.readline()))
                time.sleep(0.02)  # until its threads have stopped spinning
    targets = []
    if given.against:
        ratios = [ours / theirs for ours, theirs in zip(*times.values(), strict=True)]
        targets.append(Target("a call, of the other's", spread(ratios)["median"], at_most=1.05))
    figures = {name: spread(taken[1:]) for name, taken in times.items()}
    return report({"call_ms": figures}, targets, given.output)


if __name__ == "__main__":
    main()
