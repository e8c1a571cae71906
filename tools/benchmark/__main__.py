"""Lists the benchmarks, or runs one: `python tools/benchmark [NAME [OPTION...]]`."""

import ast
import os
import sys
from pathlib import Path

NAMES = (
    *("runner", "start", "encoder", "call", "latent", "growth", "large_cache", "large_remote"),
    *("vllm_cpu", "vllm_pod", "job", "ascend_runner", "ascend_operators"),
)


def main(given: list[str]) -> None:
    paths = {name: Path(__file__).with_name(f"{name}.py") for name in NAMES}
    if given and given[0] in paths:
        os.execv(sys.executable, [sys.executable, paths[given[0]], *given[1:]])
    if given and given[0] not in ("-h", "--help"):
        raise SystemExit(f"there is no benchmark {given[0]!r}; choose one of {', '.join(NAMES)}")
    print(__doc__, end="\n\n")
    for name, path in paths.items():
        about = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""
        print(f"  {name:18}{' '.join(about.split(os.linesep * 2)[0].split())}")


if __name__ == "__main__":
    main(sys.argv[1:])
