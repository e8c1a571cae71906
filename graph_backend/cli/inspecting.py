"""The commands that look at a cache or a remote."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

from graph_backend._errors import CacheError, DamagedError, UnknownFormatError, UntrustedError
from graph_backend._log import logger, plain
from graph_backend.cache import layout
from graph_backend.cache.explain import flags, shown
from graph_backend.cache.key import digest
from graph_backend.cache.kinds.alias import Alias, models_by_entry
from graph_backend.cache.kinds.graph import PROGRAM, GraphRecord, by_piece
from graph_backend.cache.kinds.usage import COUNTS, Usage
from graph_backend.cache.record import Entry
from graph_backend.cache.storage.base import FileInfo
from graph_backend.cache.store import Store, Stored
from graph_backend.cli import options, output
from graph_backend.cli.options import CacheDir, Json, Model, Remote

_HEADINGS = {"settings": "Setting", "ingredients": "In the key", "reads": "Rechecked at each start"}
_TOOLCHAIN = re.compile(
    r"python|torch|torch_npu|transformers|ascend_graph|vllm|vllm.ascend|triton-ascend|chip|cann"
    r"|driver|package:.+"
)
_FAULTS = {"damaged": DamagedError, "newer": UnknownFormatError, "untrusted": UntrustedError}


def list_entries(
    model: Model = None, cache_dir: CacheDir = None, remote: Remote = None, json: Json = False
) -> None:
    """List the cache's entries."""
    store, label = options.store(cache_dir, remote), options.model_label(model)
    listing = store.survey(Alias.folder, Entry.folder)
    for fault in listing.faults.values():
        logger.warning("%s", fault)
    entries = listing.entries_of(label)
    entries.sort(key=lambda each: (each.record.model, each.record.batch_size, _inputs(each.record)))
    if json:
        output.as_json(list(map(summary, entries)))
    elif entries:
        entry_table(entries)
    else:
        output.tell(f"No entries in {store.storage.location}.")


def show(
    entry_id: Annotated[str, typer.Argument(metavar="ID", hidden=True)],
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Also print its whole key, and its graph or files.")
    ] = False,
    cache_dir: CacheDir = None,
    remote: Remote = None,
    json: Json = False,
) -> None:
    """Show what an entry was built from. ID is from `list`, or its start."""
    store = options.store(cache_dir, remote)
    [(name, info)] = named(store, [entry_id]).items()
    entry = store.read(name, info)
    record, files = entry.record, entry.record.files
    details = {
        title: {field: shown(field, value) for field, value in getattr(record, title).items()}
        for title in _HEADINGS
    }
    aliases = [each.record for each in store.find(Alias, record.key).records]
    others = sorted(models_by_entry([record, *aliases])[record.id][1:])
    if not (verbose or json):
        return _show_briefly(entry, others)
    sources, traced_graph = {}, None
    if is_graph := isinstance(record, GraphRecord):
        pieces = {
            name: own["graph.py"] for name, own in by_piece(files).items() if "graph.py" in own
        }
        for title, blob in ({"program": files[PROGRAM]} | pieces).items():
            sources[title] = b"".join(entry.read(blob)).decode(errors="replace")
        traced_graph = record.traced_graph
    sizes = {} if is_graph else {"files": {name: blob.size for name, blob in files.items()}}
    if json:
        program, *texts = sources.values() or [""]
        graph = {"traced_graph": traced_graph, "program": program, "pieces": texts}
        return output.as_json(summary(entry) | {"other_models": others} | details | graph | sizes)
    entry_table([entry])
    if others:
        output.say()
        output.table(["Has also served"], [[model] for model in others])
    if traced_graph:
        output.say("\nEach start traces the model, and finds this entry by the traced graph.")
    for title, fields in details.items():
        if fields:
            output.say()
            output.table((_HEADINGS[title], "Value"), sorted(fields.items()))
    output.say()
    for title, source in sources.items():
        output.say(f"# {title}\n{source}")
    if not is_graph:
        output.table(("Size", "File"), [(output.size(b.size), name) for name, b in files.items()])


def _show_briefly(entry: Stored[Entry], other_models: Sequence[str]) -> None:
    record = entry.record
    key = {name: shown(name, value) for name, value in record.ingredients.items()}
    rows = {
        "Entry": record.id,
        "Model": record.model,
        "Has also served": ", ".join(other_models),
        "Flags": flags(record.settings),
        "Batch size": record.batch_size,
        "Inputs": _inputs(record),
        "Compiler": record.compiler,
        "Built with": ", ".join(
            f"{name.rpartition(':')[2]} {value}"
            for name, value in key.items()
            if _TOOLCHAIN.fullmatch(name) and value != "absent" and not value.startswith("hash:")
        ),
        "Built": f"{output.moment(record.created)}, in {record.compile_seconds:.1f} s",
        "Last used": output.moment(entry.info.modified),
        "Size": output.size(_bytes_of([entry])),
    }
    wrapper = textwrap.TextWrapper(100, max_lines=3, break_on_hyphens=False, break_long_words=False)
    for title, value in rows.items():
        wrapper.initial_indent, wrapper.subsequent_indent = f"{title:17}", " " * 17
        if value:
            output.say(wrapper.fill(plain(value)))
    rest = "its graph" if isinstance(record, GraphRecord) else "its files"
    output.say(f"--verbose adds the {output.counted(len(key), 'field')} of its key, and {rest}.")


def verify(cache_dir: CacheDir = None, remote: Remote = None, json: Json = False) -> None:
    """Check every file against its checksum, and a remote's signatures. Exits 1 on a fault."""
    store = options.store(cache_dir, remote, signed=True)
    store.check(listing := store.survey(*layout.RECORD_FOLDERS))
    faults = {title: listing.failed(fault) for title, fault in _FAULTS.items()}
    sound, is_ok = len(listing.of(Entry)), not (faults["damaged"] or faults["untrusted"])
    if json:
        listed = {
            title: [{"id": layout.id_of(name), "reason": why} for name, why in reasons.items()]
            for title, reasons in faults.items()
        }
        output.as_json({"ok": is_ok, "sound": sound, **listed})
    else:
        for title, reasons in faults.items():
            for name, reason in reasons.items():
                output.say(f"{title} {layout.id_of(name)[:12]}: {reason}")
        untrusted = f", {len(faults['untrusted'])} untrusted" * bool(faults["untrusted"])
        command = "graph-cache prune" + " --remote URL" * bool(remote)
        fix = f"; `{command}` removes them" * bool(faults["damaged"])
        output.say(f"{sound} sound{untrusted}, {len(faults['damaged'])} damaged{fix}.")
    if not is_ok:
        raise typer.Exit(1)


def stats(cache_dir: CacheDir = None, remote: Remote = None, json: Json = False) -> None:
    """Size, hits, misses and compile time saved, for each model. A remote counts no hits."""
    store = options.store(cache_dir, remote)
    listing = store.survey(Usage.folder, Alias.folder, Entry.folder)
    entries, used = listing.of(Entry), {each.record.key: each.record for each in listing.of(Usage)}
    by_model: dict[str, list[Stored[Entry]]] = {}
    served = models_by_entry(each.record for each in listing.records)
    for entry in entries:
        for model in served[entry.record.id]:
            by_model.setdefault(model, []).append(entry)
    models: list[dict[str, Any]] = [
        {"model": model, "entries": len(own), "bytes": _bytes_of(own)}
        | {name: getattr(used.get(digest(model)), name, 0) for name in COUNTS}
        for model, own in sorted(by_model.items())
    ]
    root, size = store.storage.location, _bytes_of(entries)
    if json:
        return output.as_json(
            {"root": root, "entries": len(entries), "bytes": size, "models": models}
        )
    headers = ["Model", "Entries", "Size", "Hits", "Misses", "Compile time saved"]
    rows = [
        (model, count, output.size(own), hits, misses, f"{seconds:.0f} s")
        for model, count, own, hits, misses, seconds in (each.values() for each in models)
    ]
    columns = 3 if remote else len(headers)
    output.table(headers[:columns], [row[:columns] for row in rows])
    output.say(f"{output.size(size)} in {root}")


def named(store: Store, prefixes: Iterable[str]) -> Mapping[str, FileInfo]:
    """Returns the file of each entry whose id starts with one of these."""
    names, found = store.names(Entry.folder), {}
    for prefix in prefixes:
        matches = [
            name for name in names if prefix and layout.id_of(name).startswith(prefix.lower())
        ]
        if len(matches) > 1:
            raise CacheError(f"{len(matches)} entries start with {prefix!r}; give more of the id")
        if not matches:
            where = store.storage.location
            raise CacheError(f"no entry {prefix!r} in {where}; `graph-cache list` shows the ids")
        found[matches[0]] = names[matches[0]]
    return found


def summary(entry: Stored[Entry]) -> dict[str, Any]:
    record = entry.record
    fields = ("id", "model", "batch_size", "compiler", "created", "compile_seconds")
    return {name: getattr(record, name) for name in fields} | {
        "kind": record.subkind or record.kind,
        "inputs": _inputs(record),
        "flags": flags(record.settings),
        "bytes": _bytes_of([entry]),
        "last_used": entry.info.modified,
    }


def entry_table(entries: Sequence[Stored[Entry]]) -> None:
    rows = [
        (
            entry.record.id[:12],
            entry.record.model,
            entry.record.batch_size or "-",
            entry.record.compiler,
            output.size(_bytes_of([entry])),
            output.moment(entry.info.modified),
            _inputs(entry.record),
            flags(entry.record.settings),
        )
        for entry in entries
    ]
    headers = "Entry", "Model", "Batch size", "Compiler", "Size", "Last used", "Inputs", "Flags"
    output.table(headers, rows)


def _bytes_of(entries: Sequence[Stored[Entry]]) -> int:
    """Counts each object once, whether or not other entries share it."""
    objects = {blob.digest: blob.size for each in entries for blob in each.record.files.values()}
    return sum(each.info.size for each in entries) + sum(objects.values())


def _inputs(entry: Entry) -> str:
    if entry.inputs or isinstance(entry, GraphRecord):
        return entry.inputs
    rank, files = entry.ingredients.get("rank"), output.counted(len(entry.files), "file")
    return f"{entry.subkind or entry.kind}: {files}" + (f", rank {rank}" if rank else "")
