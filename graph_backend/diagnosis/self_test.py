"""Compiling a tiny model with one compiler, and reloading it in a new process."""

import tempfile

from graph_backend.diagnosis.finding import Finding, ask


def run(compiler: str, device: str) -> Finding:
    name = f"self-test of {compiler}"
    fix = "serve with another --compiler, and report this output"
    with tempfile.TemporaryDirectory(prefix="ascend-graph-") as folder:
        for start, expected in (("cold", "compiled"), ("warm", "hit")):
            answer = ask("tiny_start", folder, compiler, device)
            if "error" in answer:
                return Finding(name, "broken", f"the {start} start failed: {answer['error']}", fix)
            if set(answer["statuses"]) != {expected}:
                return Finding(name, "broken", f"the {start} start gave {answer['statuses']}", fix)
    return Finding(name, "ok", f"compiled, reloaded and equal to eager on the {device}")
