"""A check's result, and the way in which `doctor` talks to the programs that it runs."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, Literal

_TIMEOUT_SECONDS = 1800
_LOG_LINES = 200
# As `-P -m`, which Python 3.10 lacks: a file in the working folder must not pass for a module.
_RUN = (
    "import sys; sys.path = [folder for folder in sys.path if folder]; import runpy; "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "broken"]
    detail: str
    fix: str | None = None
    data: Any = None  # for a bug report


def answer(value: dict[str, Any]) -> None:
    """Prints a program's result for `ask`. It starts a new line, since GE leaves one unended."""
    print(f"\n{json.dumps(value)}", flush=True)


def ask(program: str, *arguments: str) -> dict[str, Any]:
    """Runs a module of this package, and returns its answer, or else its `error` and `log`."""
    command = [sys.executable, "-c", _RUN, f"{__package__}.{program}", *arguments]
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {_TIMEOUT_SECONDS} s"}
    answers = [line for line in done.stdout.splitlines() if line.startswith('{"')]
    if answers and not done.returncode:
        return dict(json.loads(answers[-1]))
    errors = re.findall(r"(?m)^[\w.]*Error: .*", done.stderr)
    error = " ".join(dict.fromkeys(errors[:1] + errors[-1:])) or f"exit {done.returncode}"
    return {"error": error, "log": done.stderr.splitlines()[-_LOG_LINES:]}
