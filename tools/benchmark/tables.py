"""Writes the figures of docs/benchmark.json into the README and docs/benchmarks.md.

Each table stands between the comments `<!-- table: NAME -->` and `<!-- end of table -->`.
"""

import json
import re
from pathlib import Path
from typing import Any

PROJECT = Path(__file__).parents[2]
PAGES = (PROJECT / "README.md", PROJECT / "docs/benchmarks.md")
NAMES = {
    "ours": "ascend-graph",
    "llama": "llama.cpp",
    "onnx": "ONNX Runtime GenAI",
    "compile": "`torch.compile`",
    "aot_compile": "`aot_compile`",
    "eager": "transformers, eager",
    "ours_eager": "The runner, eager",
}
Spread = dict[str, float]


def number(value: float) -> str:
    return f"{value:.{2 if value < 1 else 1 if value < 10 else 0}f}"


def with_range(spread: Spread | None) -> str:
    if spread is None:
        return ""
    median, low, high = (number(spread[name]) for name in ("median", "min", "max"))
    return median if spread["min"] == spread["max"] else f"{median} ({low}\N{EN DASH}{high})"


def table(heading: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (heading, *rows)]
    return "\n".join([lines[0], "|---" * len(heading) + "|", *lines[1:]])


def at_size(by_contender: dict[str, Any], size: str) -> dict[str, Spread]:
    return {name: sizes[size] for name, sizes in by_contender.items() if size in sizes}


def headline(figures: dict[str, Any]) -> str:
    def row(title: str, results: dict[str, Spread], unit: str) -> list[str]:
        medians = {name: spread["median"] for name, spread in results.items()}
        best_of_torch = min(medians[name] for name in ("compile", "aot_compile") if name in medians)
        shown = medians["ours"], medians["llama"], medians["onnx"], best_of_torch
        return [title, *(f"{number(value)} {unit}" for value in shown)]

    return table(
        ["", NAMES["ours"], NAMES["llama"], NAMES["onnx"], "torch's compiler, at its best"],
        [
            row("Cold start, to the first token", figures["cold_process_seconds"], "s"),
            row("Warm start, to the first token", figures["warm_process_seconds"], "s"),
            row("Decode step at batch size 1", at_size(figures["step_ms"], "1"), "ms"),
        ],
    )


def runner(figures: dict[str, Any]) -> str:
    steps, prefills, machine = figures["step_ms"], figures["prefill_ms"], figures["machine"]
    results = {
        "Cold start, s": figures["cold_process_seconds"],
        "Warm start, s": figures["warm_process_seconds"],
        **{f"Prefill of {size} tokens, ms": at_size(prefills, size) for size in prefills["ours"]},
        **{f"Step at batch size {size}, ms": at_size(steps, size) for size in steps["ours"]},
        "Peak memory, MiB": figures["peak_mib"],
    }
    rows = [
        [title, *(with_range(each.get(name)) for name in NAMES)] for title, each in results.items()
    ]
    return (
        f"{table(['', *NAMES.values()], rows)}\n\n"
        f"The machine has {machine['cores']} cores of an {machine['cpu']}, with torch "
        f"{machine['torch']} and transformers {machine['transformers']}.\n"
        f"In the same run, `import torch` alone takes {with_range(figures['import_torch_seconds'])}"
        f" s, and reading the weights once takes {with_range(figures['read_weights_ms'])} ms."
    )


def refreshed(page: str) -> str:
    figures = json.loads((PROJECT / "docs/benchmark.json").read_text())
    tables = {"headline": headline(figures), "runner": runner(figures)}
    return re.sub(
        r"(?s)(<!-- table: (\w+) -->).*?(<!-- end of table -->)",
        lambda found: f"{found[1]}\n{tables[found[2]]}\n\n{found[3]}",
        page,
    )


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
