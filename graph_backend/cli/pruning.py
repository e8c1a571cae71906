"""The `prune` command."""

from typing import Annotated

import typer

from graph_backend import _workspace
from graph_backend._log import logger
from graph_backend.cache import prune as pruning
from graph_backend.cli import inspecting, options, output
from graph_backend.cli.options import CacheDir, Json, Model, text
from graph_backend.settings import parsing as parse


def prune(
    max_size: Annotated[
        str | None, text("--max-size", "SIZE", "Remove the least recently used down to this size.")
    ] = None,
    older_than: Annotated[
        str | None, text("--older-than", "AGE", "Remove entries unused for this long, say 30d.")
    ] = None,
    model: Model = None,
    everything: Annotated[bool, typer.Option("--all", help="Remove every entry.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Remove entries. With no option, remove only damaged entries and unused files."""
    selection = pruning.Selection(
        max_size=None if max_size is None else parse.size("--max-size", max_size),
        older_than=None if older_than is None else parse.age("--older-than", older_than),
        model=options.model_label(model),
        everything=everything,
    )
    result = pruning.prune(options.layout(cache_dir), selection, dry_run=dry_run)
    if not dry_run:
        _workspace.remove_abandoned()
    if result.in_use:
        logger.warning("kept %s in use", output.counted(len(result.in_use), "entry", "entries"))
    if json:
        output.as_json(
            {
                "dry_run": dry_run,
                "removed": [inspecting.summary(entry) for entry in result.removed],
                "damaged": result.damaged,
                "in_use": [entry.manifest.id for entry in result.in_use],
                "freed_bytes": result.freed_bytes,
                "remaining_bytes": result.remaining_bytes,
            }
        )
        return
    if result.removed:
        inspecting.entry_table(result.removed)
    entries = output.counted(len(result.removed) + len(result.damaged), "entry", "entries")
    output.say(
        f"{'Would remove' if dry_run else 'Removed'} {entries}, freeing "
        f"{output.size(result.freed_bytes)} and leaving {output.size(result.remaining_bytes)}."
    )
