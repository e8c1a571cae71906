"""The cache at 100, 1,000 and 10,000 entries, and a runner over 5,000 decode steps."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import psutil
import transformers
from contender import open_engine
from measuring import SMOL, Target, arguments, in_turns, report

from graph_backend.cache.key import GraphKey, digest
from graph_backend.cache.kinds.graph import PROGRAM, GraphRecord
from graph_backend.cache.layered import Cache
from graph_backend.cache.record import blobs_of
from graph_backend.cache.store import Stored
from graph_backend.runner.serve.request import Sampling

COUNTS = (100, 1000, 10000)


def filled(root: Path, real: Stored[GraphRecord], count: int) -> str:
    """Copies of a real entry, each with a key and a program of its own. Returns the last key."""
    store = Cache(root).root
    store.copy(real)
    for number in range(count - 1):
        key = GraphKey(real.record.ingredients | {"copy": str(number)}).digest
        own = blobs_of({PROGRAM: (program := f"# {number}\n".encode())})
        changes = {"key": key, "id": digest(key), "files": {**real.record.files, **own}}
        record = real.record.model_copy(update=changes)
        store.write_document(own[PROGRAM].name, program)
        store.write_document(record.name, record.encode())
    return key


def hit(root: Path, key: str) -> object:
    cache = Cache(root)
    return cache.load(next(cache.find(GraphRecord, key)))


def by_count(scratch: Path) -> dict[str, Any]:
    open_engine(batch_sizes=[1], compiler="fx", cache_dir=scratch / "real")
    real = Cache(scratch / "real").root.survey(GraphRecord.folder).records[0]

    def python(*given: object) -> Any:
        command = [sys.executable, *map(str, given)]
        return lambda _: subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    hits, commands = {}, {"bare python": python("-c", "pass")}
    for count in COUNTS:
        key = filled(root := scratch / str(count), real, count)
        hits[f"hit {count}"] = lambda _, r=root, k=key: hit(r, k)
        for name, *more in (["list"], ["prune", "--max-size", "1TB"]):
            given = ["-m", "graph_backend.cli", name, *more, "--cache-dir", root]
            commands[f"{name} {count}"] = python(*given)
    return in_turns(hits, 200) | in_turns(commands, 3)


def over_steps(scratch: Path) -> dict[str, Any]:
    sizes = {"hidden_size": 192, "intermediate_size": 256, "num_attention_heads": 3}
    config = transformers.AutoConfig.from_pretrained(SMOL, vocab_size=2048, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(scratch / "model")
    engine = open_engine(model=scratch / "model", batch_sizes=[2, 4], cache_dir=scratch / "steps")
    process, marks = psutil.Process(), {}
    for turn in range(1, 111):
        count = turn % 4 + 1
        engine.generate([[5, 6, 7]] * count, Sampling.for_prompts(count, 51, ignore_eos=True))
        if turn in (10, 110):
            memory = round(process.memory_info().rss / 2**20, 1)
            marks[engine.serving.step_counts["graph"]] = {"mib": memory, "files": process.num_fds()}
    return marks


def main() -> None:
    given = arguments(__doc__, rounds=None).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        times, marks = by_count(Path(scratch)), over_steps(Path(scratch))
    ms = {name: figures["median"] for name, figures in times.items()}
    before, after = marks.values()
    allowed = 10 * ms["bare python"] + 1000
    targets = [
        Target("hit, 10,000 entries against 100", ms["hit 10000"] / ms["hit 100"], at_most=1.2),
        Target("list, 10,000 against 1,000", ms["list 10000"] / ms["list 1000"], at_most=10),
        Target("prune, 10,000 against 1,000", ms["prune 10000"] / ms["prune 1000"], at_most=10),
        Target("list of 1,000, of 10 bare starts and 1 s", ms["list 1000"] / allowed, at_most=1),
        Target("memory after 5,000 steps", after["mib"] / before["mib"], at_most=1.01),
        Target("open files after 5,000 steps", after["files"] / before["files"], at_most=1),
    ]
    report({"ms": times, "after_steps": marks}, targets, given.output)


if __name__ == "__main__":
    main()
