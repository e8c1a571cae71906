"""Reads the manual's code blocks, and runs them as they are written.

A fence such as `sh needs=npu` says what a block needs. A `text output` block shows lines that the
last command before it prints.
"""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

from support import processes

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted(PROJECT.glob("docs/*.md"))]
BUCKET = "s3://my-bucket"
# With no C++ compiler, `auto` takes `fx`, which is much quicker to build.
QUICK = {"CXX_COMPILER": "none", "HF_HUB_OFFLINE": "1"}
ACTIVATED = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
# A forked start has read that variable already.
OFFLINE = "import huggingface_hub; huggingface_hub.constants.HF_HUB_OFFLINE = True"

# A new interpreter would spend seconds on imports for each command. So the shell expands a command,
# sends it to the test, and waits while the test runs it in a forked process.
_SHELL = """
set -euo pipefail
exec 3>&1 1>&2
to_the_test() {
  "$0" -IS -c 'import json, os, sys; print(json.dumps([sys.argv[1:], {**os.environ}]))' "$@" >&3
  read -r
}
graph-cache() { to_the_test graph-cache "$@"; }
vllm() { to_the_test vllm "$@"; }
"""


@dataclass
class Block:
    language: str
    needs: str | None
    text: str
    is_output: bool


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page):
    found = []
    for token in tokens(page):
        if token.type == "fence":
            language, _, rest = token.info.partition(" ")
            needs = None if rest in ("", "output") else rest.removeprefix("needs=")
            found.append(Block(language, needs, token.content, rest == "output"))
    return found


def pages_that_run(language, needs=None):
    return [
        page.relative_to(PROJECT).as_posix()
        for page in PAGES
        if any((block.language, block.needs) == (language, needs) for block in blocks(page))
    ]


def run_python(page, folder, needs=None, env=None):
    """Runs a page's Python blocks as one program."""
    chosen = [b for b in blocks(PROJECT / page) if (b.language, b.needs) == ("python", needs)]
    program = processes.write(folder / "example.py", "\n".join(block.text for block in chosen))
    return processes.script(program, env=QUICK | (env or {}), cwd=folder, prelude=OFFLINE).ok()


def run_shell(page, folder, needs=None, env=None, vllm=None, bucket=BUCKET, is_fresh=False):
    """Runs a page's shell blocks in one shell. `vllm(arguments, env)` stands for that command."""
    script, is_run = _SHELL, False
    for block in blocks(PROJECT / page):
        if not block.is_output and (is_run := (block.language, block.needs) == ("sh", needs)):
            script += block.text.replace(BUCKET, bucket)
        elif block.is_output and is_run:
            script += f"to_the_test output \"$(cat <<'END'\n{block.text}END\n)\"\n"
    with subprocess.Popen(
        ["bash", "-c", script, sys.executable],
        cwd=folder,
        env=os.environ | QUICK | ACTIVATED | (env or {}),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as shell:
        printed = ""
        for request in shell.stdout:
            (program, *arguments), variables = json.loads(request)
            if program == "graph-cache":
                how = {"env": variables, "cwd": folder}
                if is_fresh:
                    done = processes.fresh(*processes.CLI, *arguments, **how).ok()
                else:
                    done = processes.cli(*arguments, **how, prelude=OFFLINE).ok()
                printed = done.out + done.err
            elif program == "vllm":
                vllm(arguments, variables)
            else:
                for line in arguments[0].splitlines():
                    assert _masked(line) in _masked(printed), printed
            print(file=shell.stdin, flush=True)
    assert shell.returncode == 0


def _masked(text):
    """Ids and the widths of columns differ from run to run, and `...` cuts a line short."""
    return " ".join(re.sub(r"\b[0-9a-f]{12}\b", "*", text.removesuffix("...")).split())
