"""One result of a check, and checks that run in a process of their own."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from typing import Any, Literal

PATIENCE = 1800


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "broken"]
    detail: str
    fix: str | None = None

    def report(self) -> dict[str, str | None]:
        # Scripts read the fix under the name that it was first released with.
        return {"name": self.name, "status": self.status, "detail": self.detail, "mend": self.fix}


def ask(program: str, *arguments: str) -> dict[str, Any]:
    """The JSON that one of this package's programs prints last, or else its `error`."""
    command = [sys.executable, "-P", "-m", f"{__package__}.{program}", *arguments]
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=PATIENCE, check=False
        )
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {PATIENCE} s"}
    answers = [line for line in done.stdout.splitlines() if line.startswith('{"')]
    if answers and not done.returncode:
        return dict(json.loads(answers[-1]))
    errors = re.findall(r"(?m)^[\w.]*Error: .*", done.stderr)
    return {"error": " ".join(dict.fromkeys(errors[:1] + errors[-1:])) or f"exit {done.returncode}"}
