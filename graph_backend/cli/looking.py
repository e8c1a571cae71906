"""The commands that look at a cache."""

from typing import Annotated, Any

import typer

from graph_backend._log import logger
from graph_backend.cache import inventory
from graph_backend.cli import options, output
from graph_backend.cli.options import CacheDir, Json

Model = Annotated[str | None, options.text("--model", "NAME", "Only this model's entries.")]


def list_entries(model: Model = None, cache_dir: CacheDir = None, json: Json = False) -> None:
    """List the cache's entries."""
    layout = options.layout(cache_dir)
    found = inventory.survey(layout)
    for reason in (*found.damaged.values(), *found.newer.values()):
        logger.warning("%s", reason)
    label = options.model_label(model)
    entries = [entry for entry in found.entries if label in (None, entry.manifest.model)]
    entries.sort(key=lambda entry: (entry.manifest.model, entry.manifest.batch_size))
    if json:
        output.as_json([summary(entry) for entry in entries])
    elif entries:
        entry_table(entries)
    else:
        output.tell(f"No entries in {layout.root}.")


def show(
    entry_id: Annotated[str, typer.Argument(metavar="ID", help="An entry's id, or its start.")],
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Show what an entry was built from, and its graph."""
    layout = options.layout(cache_dir)
    entry = inventory.find(layout, entry_id)
    manifest = entry.manifest
    program = layout.read_blob(manifest.program).decode(errors="replace")
    pieces = [
        layout.read_blob(piece.files["graph.py"]).decode(errors="replace")
        for piece in manifest.pieces
        if "graph.py" in piece.files
    ]
    details = {"ingredients": manifest.ingredients, "reads": manifest.reads}
    if json:
        output.as_json(summary(entry) | details | {"program": program, "pieces": pieces})
        return
    entry_table([entry])
    for title, fields in details.items():
        output.say()
        output.table((title.capitalize(), "Value"), sorted(fields.items()))
    output.say(f"\n# program\n{program}")
    for index, piece in enumerate(pieces):
        output.say(f"# piece_{index}\n{piece}")


def summary(entry: inventory.Listed) -> dict[str, Any]:
    fields = {"id", "model", "batch_size", "compiler", "created", "compile_seconds"}
    listed = {"bytes": entry.bytes, "last_used": entry.last_used}
    return entry.manifest.model_dump(include=fields) | listed


def entry_table(entries: list[inventory.Listed]) -> None:
    rows = [
        (
            entry.manifest.id[:12],
            entry.manifest.model,
            entry.manifest.batch_size,
            entry.manifest.compiler,
            output.size(entry.bytes),
            output.moment(entry.last_used),
        )
        for entry in entries
    ]
    output.table(("Entry", "Model", "Batch size", "Compiler", "Size", "Last used"), rows)
