"""An embedding model on batches of any size and length, beside `torch.compile(dynamic=True)`."""

import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from measuring import Target, arguments_or_start, process_seconds, report, run, spread

import graph_backend

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCHES, MAX_BATCH, MAX_LENGTH = 200, 16, 128
COMPILED = ("ours", "stock")


def make_inputs(batch_size: int, length: int) -> dict[str, torch.Tensor]:
    """As a tokenizer pads them: the first sentence is the longest."""
    lengths = torch.randint(1, length + 1, (batch_size, 1)).index_fill(0, torch.tensor(0), length)
    mask = (torch.arange(length) < lengths).long()
    return {"input_ids": torch.randint(1000, 30000, mask.shape) * mask, "attention_mask": mask}


def ready(name: str, model: Any, folder: str) -> Callable[..., Any]:
    """It has served one sentence and several, after which neither side compiles again."""
    if name == "ours":
        function = graph_backend.capture(model, make_inputs, cache_dir=folder, max_length=512)
    else:
        function = torch.compile(model, dynamic=True)
    for batch_size in (2, 1):
        function(**make_inputs(batch_size, 16))
    return function


def throughput(model: Any, folder: str) -> dict[str, float]:
    """Sentences a second. Each batch goes to all in turn, so that noise falls on all alike."""
    functions = {name: ready(name, model, folder) for name in COMPILED} | {"eager": model}
    choose, seconds, sentences = random.Random(0), dict.fromkeys(functions, 0.0), 0
    before = graph_backend.stats()
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(BATCHES):
            inputs = make_inputs(choose.randint(1, MAX_BATCH), choose.randint(4, MAX_LENGTH))
            sentences += len(inputs["input_ids"])
            results = {}
            for name in choose.sample(list(functions), len(functions)):
                started = time.perf_counter()
                results[name] = functions[name](**inputs).last_hidden_state
                seconds[name] += time.perf_counter() - started
            torch.testing.assert_close(results["ours"], results["eager"], rtol=0, atol=1e-3)
    assert graph_backend.stats() == before  # nothing was compiled, and no call was eager
    return {name: sentences / taken for name, taken in seconds.items()}


@torch.no_grad()
def start(name: str, folder: str, checkpoint: str) -> dict[str, float]:
    torch.manual_seed(0)
    model = transformers.AutoModel.from_pretrained(checkpoint).eval()
    if name == "throughput":
        return throughput(model, folder)
    started = time.perf_counter()
    ready(name, model, folder)
    return {"graphs": time.perf_counter() - started, "process": process_seconds()}


def main() -> None:
    given = arguments_or_start(__doc__, start, MINILM)
    cold: dict[str, list[Any]] = {name: [] for name in COMPILED}
    warm: dict[str, list[Any]] = {name: [] for name in COMPILED}
    rates = []
    for _ in range(given.rounds):
        with tempfile.TemporaryDirectory() as home:
            # Inductor keeps precompiled headers in the temporary folder, so a round gets its own.
            env = {"TORCHINDUCTOR_CACHE_DIR": f"{home}/inductor", "TMPDIR": home}
            place = f"{home}/ours", given.model
            for starts in (cold, warm):
                for name in COMPILED:
                    starts[name].append(run(Path(__file__).name, name, *place, env=env))
            rates.append(run(Path(__file__).name, "throughput", *place, env=env))

    figures: dict[str, Any] = {
        f"{kind}_{part}_seconds": {n: spread(each[part] for each in starts[n]) for n in starts}
        for kind, starts in (("cold", cold), ("warm", warm))
        for part in ("graphs", "process")
    }
    figures["sentences_a_second"] = {n: spread(each[n] for each in rates) for n in rates[0]}

    def stock_over_ours(section: str) -> float:
        return float(figures[section]["stock"]["median"] / figures[section]["ours"]["median"])

    targets = [
        Target("ready when cold, against stock", stock_over_ours("cold_graphs_seconds"), 3),
        Target("ready when warm, against stock", stock_over_ours("warm_graphs_seconds"), 20),
        Target("throughput, against stock", 1 / stock_over_ours("sentences_a_second"), 1),
    ]
    report({"model": given.model, **figures}, targets, given.output)


if __name__ == "__main__":
    main()
