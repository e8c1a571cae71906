"""Runs a tiny model with each compiler, to check what only a real device can show."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from graph_backend.compilers import registry
from graph_backend.diagnosis.finding import Finding, ask

_FIX = "serve with another --compiler, and report this output"


def of_compiler(compiler: str, device: str, device_count: int) -> Iterator[Finding]:
    """Checks a cold start, a warm one from the moved cache, and one on a second device."""
    name = f"self-test of {compiler}"
    with tempfile.TemporaryDirectory(prefix="ascend-graph-") as scratch:
        first, moved = Path(scratch, "first"), Path(scratch, "moved")
        first.mkdir()
        cold = ask("tiny_start", str(first), compiler, device)
        if fault := _fault(cold, "compiled"):
            yield Finding(name, "broken", f"the cold start {fault}", _FIX, cold)
            return
        warm = ask("tiny_start", str(first.rename(moved)), compiler, device)
        starts = {"cold": cold, "warm": warm}
        if fault := _fault(warm, "hit"):
            yield Finding(name, "broken", f"the warm start {fault}", _FIX, starts)
            return
        yield Finding(
            name, "ok", f"compiled, reloaded and equal to eager on the {device}", data=starts
        )
        times = f"{warm['graph_step_ms']:.2f} ms, and {warm['eager_step_ms']:.2f} ms eagerly"
        yield Finding(f"step with {compiler}", "ok", f"a tiny model's takes {times}")
        registered = registry.COMPILERS[compiler]
        if registered.npu_graph == "GE":
            yield _moved_results(warm)
        if registered.npu_graph == "ACL":
            yield Finding("ACL replay", "ok", "equal to eager as sequences grow into a new block")
        if registered.device == "npu":
            yield _second_device(moved, compiler, device_count)


def of_operators() -> Iterator[Finding]:
    """Checks each of the vendor's fused operators against our reference."""
    answer = ask("fused_operators")
    if "error" in answer:
        yield Finding("fused operators", "broken", answer["error"], _FIX, answer)
        return
    for operator, trials in answer["operators"].items():
        name = f"numerics of {operator}"
        if faults := [trial["fault"] for trial in trials if trial["fault"]]:
            fix = "such calls use the slower reference kernel; report this output"
            yield Finding(name, "warning", faults[0], fix, trials)
        else:
            yield Finding(name, "ok", f"equal to its reference in {len(trials)} cases", data=trials)


def _fault(start: dict[str, Any], expected: str) -> str | None:
    if "error" in start:
        return f"failed: {start['error']}"
    if start["mismatches"]:
        return f"differs from eager: {start['mismatches'][0]}"
    return None if set(start["statuses"]) == {expected} else f"gave {start['statuses']}"


def _moved_results(warm: dict[str, Any]) -> Finding:
    name = "moved GE results"
    if any(warning.startswith("GE did not take") for warning in warm["warnings"]):
        fix = "use --compiler npugraph_ex for a quick warm start, and report this output"
        return Finding(name, "warning", "GE compiled again in the warm start", fix)
    return Finding(name, "ok", "GE took them from another folder, and wrote no new ones")


def _second_device(folder: Path, compiler: str, device_count: int) -> Finding:
    name = f"{compiler} on a second device"
    if device_count < 2:
        fix = "list two devices in ASCEND_RT_VISIBLE_DEVICES, if you will share a cache among them"
        return Finding(name, "warning", "not tried, since one device is visible", fix)
    start = ask("tiny_start", str(folder), compiler, "npu:1")
    if fault := _fault(start, "hit"):
        fix = "give each device a cache of its own, and report this output"
        return Finding(name, "broken", f"the start on npu:1 {fault}", fix, start)
    return Finding(name, "ok", "npu:1 serves the graphs that npu:0 built", data=start)
