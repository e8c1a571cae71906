"""Draws the JSON of runner.py as one SVG."""

import json
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from tables import at_size, number

NAMES = {
    "ours": "ascend-graph",
    "llama": "llama.cpp",
    "onnx": "ONNX Runtime GenAI",
    "compile": "torch.compile",
    "aot_compile": "aot_compile",
    "eager": "eager",
}


def draw(figures: dict[str, Any], path: Path) -> None:
    steps = figures["step_ms"]
    panels = {
        "Cold start to first token, s": figures["cold_process_seconds"],
        "Warm start to first token, s": figures["warm_process_seconds"],
        "Decode step of 1, ms": at_size(steps, "1"),
        "Decode step of 32, ms": at_size(steps, "32"),
        "Prefill of 128 tokens, ms": at_size(figures["prefill_ms"], "128"),
        "Peak memory, MiB": figures["peak_mib"],
    }
    chart = Figure(figsize=(12, 4.4), layout="constrained")
    for axes, (title, results) in zip(chart.subplots(2, 3).flat, panels.items(), strict=True):
        shown = {NAMES[name]: results[name]["median"] for name in NAMES if name in results}
        colours = ["#0b6bcb"] + ["#a9b1ba"] * (len(shown) - 1)
        bars = axes.barh(*zip(*shown.items(), strict=True), color=colours)
        axes.bar_label(bars, [f" {number(value)}" for value in shown.values()])
        axes.set_title(title, loc="left", fontweight="bold", fontsize=10)
        axes.set(xticks=[], xlim=(0, max(shown.values()) * 1.2), frame_on=False)
        axes.tick_params(length=0)
        axes.invert_yaxis()
    where = f"{figures['machine']['cores']} CPU cores"
    chart.suptitle(
        f"{figures['model']}, {figures['dtype']}, {where}. Whole processes; lower is better.",
        size=10,
    )
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "0"}):
        chart.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
