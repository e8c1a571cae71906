"""The `run` command, and what `explain` says of it."""

import os
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from graph_backend.cache.layered import Cache
from graph_backend.cli import output
from graph_backend.cli.options import CacheDir
from graph_backend.folders import kernels
from graph_backend.folders.toolchain import Toolchain, pythons_of
from graph_backend.jobs import choosing, process
from graph_backend.settings import cache_root


def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND", hidden=True)],
    cache_dir: CacheDir = None,
) -> None:
    """Run any job with the kernels that its toolchain has compiled before, and store new ones."""
    process.run(command, cache_dir)


def explain(command: Sequence[str], cache_dir: str | None, json: bool) -> None:
    cache = Cache.at(cache_root(cache_dir), writable=False)
    toolchain = Toolchain(os.environ, pythons_of(command, os.environ))
    specs, left_alone = choosing.folders(os.environ)
    found: list[dict[str, Any]] = []
    for each in kernels.sets(cache, toolchain, specs):
        each.look()
        miss = None if each.kernels else kernels.why_missed(cache, each, None).report()
        found.append({"kind": each.spec.kind, "kernels": len(each.kernels), "miss": miss})
    if json:
        return output.as_json({"folders": found, "left_alone": left_alone})
    for folder in found:
        why = folder["miss"] or {}
        if differences := why.get("differences"):
            output.say(f"{folder['kind']}: differs from entry {str(why['nearest'])[:12]}")
            for difference in differences:
                output.say(f"  {difference['text']}")
        else:
            output.say(f"{folder['kind']}: {why.get('reason') or folder['kernels']}")
    for kind, variable in left_alone.items():
        output.say(f"{kind}: left alone, since {variable} is set")
