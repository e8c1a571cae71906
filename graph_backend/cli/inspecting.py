"""The commands that look at a cache."""

from typing import Annotated, Any

import typer

from graph_backend._errors import DamagedError
from graph_backend._log import logger
from graph_backend.cache import inventory, usage
from graph_backend.cache.explain import shown
from graph_backend.cache.manifest import AnyManifest, FolderManifest
from graph_backend.cli import options, output
from graph_backend.cli.options import CacheDir, Json, Model

_HEADINGS = {"settings": "Setting", "ingredients": "In the key", "reads": "Rechecked at each start"}


def list_entries(model: Model = None, cache_dir: CacheDir = None, json: Json = False) -> None:
    """List the cache's entries."""
    layout = options.layout(cache_dir)
    found = inventory.survey(layout)
    for reason in (*found.damaged.values(), *found.newer.values()):
        logger.warning("%s", reason)
    label = options.model_label(model)
    entries = [entry for entry in found.entries if label in (None, entry.manifest.model)]
    entries.sort(key=lambda e: (e.manifest.model, e.manifest.batch_size, _inputs(e.manifest)))
    if json:
        output.as_json([summary(entry) for entry in entries])
    elif entries:
        entry_table(entries)
    else:
        output.tell(f"No entries in {layout.root}.")


def show(
    entry_id: Annotated[str, typer.Argument(metavar="ID", hidden=True)],
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Show what an entry was built from, and its graph. ID is from `list`, or its start."""
    layout = options.layout(cache_dir)
    entry = inventory.find(layout, entry_id)
    manifest = entry.manifest
    if isinstance(manifest, FolderManifest):
        return _show_folder(entry, manifest, json)
    program = layout.read_blob(manifest.program).decode(errors="replace")
    pieces = [
        layout.read_blob(piece.files["graph.py"]).decode(errors="replace")
        for piece in manifest.pieces
        if "graph.py" in piece.files
    ]
    details = {
        "settings": _shown(manifest.settings),
        "ingredients": _shown(manifest.ingredients),
        "reads": _shown(manifest.reads),
    }
    if json:
        output.as_json(
            summary(entry)
            | details
            | {"traced_graph": manifest.traced_graph, "program": program, "pieces": pieces}
        )
        return
    entry_table([entry])
    if manifest.traced_graph:
        output.say("\nEach start traces the model, and finds this entry by the traced graph.")
    for title, fields in details.items():
        if fields:
            output.say()
            output.table((_HEADINGS[title], "Value"), sorted(fields.items()))
    output.say(f"\n# program\n{program}")
    for index, piece in enumerate(pieces):
        output.say(f"# piece_{index}\n{piece}")


def _show_folder(entry: inventory.Listed, manifest: FolderManifest, json: bool) -> None:
    sizes = {name: file.size for name, file in manifest.files.items()}
    ingredients = _shown(manifest.ingredients)
    if json:
        details = {"settings": {}, "ingredients": ingredients, "reads": {}}
        of_graphs: dict[str, Any] = {"traced_graph": None, "program": "", "pieces": []}
        output.as_json(summary(entry) | details | of_graphs | {"files": sizes})
        return
    entry_table([entry])
    output.say()
    output.table((_HEADINGS["ingredients"], "Value"), sorted(ingredients.items()))
    output.say()
    output.table(("Size", "File"), [(output.size(size), name) for name, size in sizes.items()])


def _shown(fields: dict[str, str]) -> dict[str, str]:
    return {field: shown(field, value) for field, value in fields.items()}


def verify(cache_dir: CacheDir = None, json: Json = False) -> None:
    """Check every file against its checksum. Exits 1 on damage."""
    layout = options.layout(cache_dir)
    found = inventory.survey(layout, check_files=True)
    _, of_records = inventory.direct_records(layout, check_files=True)
    for path, error in (inventory.other_faults(layout) | of_records).items():
        (found.damaged if isinstance(error, DamagedError) else found.newer)[path] = str(error)
    faults = {"damaged": found.damaged, "newer": found.newer}
    if json:
        listed = {
            kind: [{"id": path.stem, "reason": reason} for path, reason in reasons.items()]
            for kind, reasons in faults.items()
        }
        output.as_json({"ok": not found.damaged, "sound": len(found.entries), **listed})
    else:
        for kind, reasons in faults.items():
            for path, reason in reasons.items():
                output.say(f"{kind} {path.stem[:12]}: {reason}")
        fix = "; `graph-cache prune` removes them" if found.damaged else ""
        output.say(f"{len(found.entries)} sound, {len(found.damaged)} damaged{fix}.")
    if found.damaged:
        raise typer.Exit(1)


def stats(cache_dir: CacheDir = None, json: Json = False) -> None:
    """Size, hits, misses and compile time saved, for each model."""
    layout = options.layout(cache_dir)
    entries = inventory.survey(layout).entries
    by_model: dict[str, list[inventory.Listed]] = {}
    for entry in entries:
        by_model.setdefault(entry.manifest.model, []).append(entry)
    models: list[dict[str, Any]] = [
        {"model": model, "entries": len(own), "bytes": inventory.bytes_of(own)}
        | usage.read(layout, model).model_dump()
        for model, own in sorted(by_model.items())
    ]
    total = {
        "root": str(layout.root),
        "entries": len(entries),
        "bytes": inventory.bytes_of(entries),
    }
    if json:
        output.as_json(total | {"models": models})
        return
    rows = [
        (
            m["model"],
            m["entries"],
            output.size(m["bytes"]),
            m["hits"],
            m["misses"],
            f"{m['seconds_saved']:.0f} s",
        )
        for m in models
    ]
    output.table(("Model", "Entries", "Size", "Hits", "Misses", "Compile time saved"), rows)
    output.say(f"{output.size(inventory.bytes_of(entries))} in {layout.root}")


def summary(entry: inventory.Listed) -> dict[str, Any]:
    fields = ("id", "model", "batch_size", "compiler", "created", "compile_seconds", "kind")
    listed = {"inputs": _inputs(entry.manifest), "bytes": entry.bytes, "last_used": entry.last_used}
    return {name: getattr(entry.manifest, name) for name in fields} | listed


def entry_table(entries: list[inventory.Listed]) -> None:
    rows = [
        (
            entry.manifest.id[:12],
            entry.manifest.model,
            entry.manifest.batch_size or "-",
            entry.manifest.compiler,
            output.size(entry.bytes),
            output.moment(entry.last_used),
            _inputs(entry.manifest),
        )
        for entry in entries
    ]
    output.table(("Entry", "Model", "Batch size", "Compiler", "Size", "Last used", "Inputs"), rows)


def _inputs(manifest: AnyManifest) -> str:
    if not isinstance(manifest, FolderManifest):
        return manifest.inputs
    rank = manifest.ingredients.get("rank")
    files = output.counted(len(manifest.files), "file")
    return f"{manifest.kind}: {files}" + (f", rank {rank}" if rank else "")
