"""The commands, and the exit code of each kind of failure."""

import os
import sys
from typing import Annotated

import typer

import graph_backend
from graph_backend import _requirements
from graph_backend._errors import NO_ROOM, GraphError, SettingError, is_out_of_resources, summary
from graph_backend.cli import (
    doctor,
    generating,
    inspecting,
    output,
    pruning,
    running,
    serving,
    shipping,
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # the rich form shows Python's types, such as <bool> on a switch
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"allow_interspersed_args": False})(running.run)
app.command()(serving.warm)
app.command()(generating.generate)
app.command()(serving.explain)
app.command("list")(inspecting.list_entries)
app.command()(inspecting.show)
app.command()(inspecting.stats)
app.command()(inspecting.verify)
app.command()(pruning.prune)
app.command()(shipping.export)
app.command("import")(shipping.import_)
app.command()(shipping.push)
app.command()(shipping.pull)
app.command()(doctor.doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        output.say(f"ascend-graph {graph_backend.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Build, serve and manage cached model graphs."""


def _described(error: Exception) -> str:
    if not (isinstance(error, OSError) and error.errno in NO_ROOM):
        return str(error)
    # We name the files that we write. Compilers and other libraries write theirs under TMPDIR.
    path = error.filename or f"a file, probably in {os.environ.get('TMPDIR') or '/tmp'} (TMPDIR)"
    return f"cannot write to {path} ({error.strerror}); make room, or choose another place"


def main() -> None:
    output.show_logs()
    try:
        with _requirements.naming_the_tested_version():
            app(prog_name="graph-cache")
    except (GraphError, OSError) as error:
        output.tell(f"error: {_described(error)}")
        sys.exit(2 if isinstance(error, SettingError) else 1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_resources(error):
            raise
        output.tell(f"error: {summary(error)}; free some memory, or ask for a smaller KV cache")
        sys.exit(1)
