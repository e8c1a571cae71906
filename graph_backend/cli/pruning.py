"""The `prune` command."""

from typing import Annotated

import typer

from graph_backend import _workspace
from graph_backend._errors import CacheError, UnknownFormatError
from graph_backend._log import logger
from graph_backend.cache import layout
from graph_backend.cache import prune as pruning
from graph_backend.cli import inspecting, options, output
from graph_backend.cli.options import CacheDir, Json, Model, Remote, text
from graph_backend.settings import parsing as parse


def prune(
    ids: Annotated[list[str] | None, typer.Argument(metavar="ID", hidden=True)] = None,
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
    remote: Remote = None,
    json: Json = False,
) -> None:
    """Remove entries, by ID or by option. With neither, remove only damage and unused files."""
    store = options.store(cache_dir, remote)
    chosen = inspecting.named(store, ids) if ids else {}
    for reason in store.read_all(chosen).failed(UnknownFormatError).values():
        raise CacheError(f"cannot remove {reason}")
    selection = pruning.Selection(
        max_size=None if max_size is None else parse.size("--max-size", max_size),
        older_than=None if older_than is None else parse.age("--older-than", older_than),
        model=options.model_label(model),
        ids=tuple(map(layout.id_of, chosen)),
        everything=everything,
    )
    # A remote's objects are downloaded only by a prune that is there to find damage.
    reads_objects = remote is None or selection == pruning.Selection()
    result = pruning.prune(store, selection, reads_objects=reads_objects, dry_run=dry_run)
    freed = sum(result.files.values())
    if not dry_run and remote is None:
        _workspace.remove_abandoned()
    if result.in_use:
        logger.warning("kept %s in use", output.counted(len(result.in_use), "entry", "entries"))
    if json:
        output.as_json(
            {
                "dry_run": dry_run,
                "removed": [inspecting.summary(entry) for entry in result.removed],
                "damaged": result.damaged,
                "in_use": [entry.record.id for entry in result.in_use],
                "freed_bytes": freed,
                "remaining_bytes": result.remaining_bytes,
            }
        )
        return
    if result.removed:
        inspecting.entry_table(result.removed)
    entries = output.counted(len(result.removed) + len(result.damaged), "entry", "entries")
    output.say(
        f"{'Would remove' if dry_run else 'Removed'} {entries}, freeing "
        f"{output.size(freed)} and leaving {output.size(result.remaining_bytes)}."
    )
