"""The commands that move entries between machines."""

import dataclasses
import signal
import sys
from typing import Annotated

import typer

from graph_backend._errors import CacheError
from graph_backend._log import logger
from graph_backend.cache import bundle, prune, transfer
from graph_backend.cache.storage.local import LocalStorage
from graph_backend.cache.store import Store
from graph_backend.cli import options, output
from graph_backend.cli.options import CacheDir, Json, Model
from graph_backend.settings import cache_root, from_variable
from graph_backend.settings import parsing as parse

File = Annotated[str, typer.Argument(metavar="FILE", hidden=True)]
Url = Annotated[str, typer.Argument(metavar="URL", hidden=True)]


def export(file: File, model: Model = None, cache_dir: CacheDir = None, json: Json = False) -> None:
    """Write entries and their KV-cache sizes to a zip file."""
    # As an exit, so that the unfinished file is removed: nobody may export to its folder again.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    root = _root(cache_dir)
    with bundle.writing(parse.path("the bundle", file), from_variable("signing_key")) as target:
        moved = _send(root, target, model)
    _print("Exported", moved, json)


def import_(
    file: File, model: Model = None, cache_dir: CacheDir = None, json: Json = False
) -> None:
    """Add the entries of an exported file to the cache."""
    root = _root(cache_dir)
    with bundle.reading(parse.path("the bundle", file), from_variable("signing_key")) as source:
        _print("Imported", _receive(source, root, model), json)


def push(url: Url, model: Model = None, cache_dir: CacheDir = None, json: Json = False) -> None:
    """Send the entries that a remote lacks. URL is a folder, s3://... or any fsspec URL."""
    remote = Store(options.remote(url), from_variable("signing_key"))
    _print("Pushed", _send(_root(cache_dir), remote, model), json)


def pull(url: Url, model: Model = None, cache_dir: CacheDir = None, json: Json = False) -> None:
    """Fetch the entries that the cache lacks. URL is as for `push`."""
    root, remote, key = _root(cache_dir), options.remote(url), from_variable("signing_key")
    if not key:
        remote.require_trusted()
    _print("Pulled", _receive(Store(remote, key), root, model), json)


def _root(cache_dir: str | None) -> Store:
    folder = LocalStorage(cache_root(cache_dir), checks_owners=True)
    if reason := folder.why_unusable():
        raise CacheError(reason)
    return Store(folder)


def _send(root: Store, target: Store, model: str | None) -> transfer.Moved:
    label = options.model_label(model)
    moved = transfer.copy(root, target, label)
    if not moved.found:
        where, whose = root.storage.location, f" of {label}" if label else ""
        raise CacheError(f"{where} has no entry{whose}; `graph-cache list` shows what it has")
    return moved


def _receive(source: Store, root: Store, model: str | None) -> transfer.Moved:
    moved = transfer.copy(source, root, options.model_label(model))
    if not (moved.found or moved.refused):
        raise CacheError("no such entry was found there; check the source, and --model")
    if (limit := from_variable("max_cache_size")) is not None:
        prune.to_size(root, limit)
    return moved


def _print(done: str, moved: transfer.Moved, json: bool) -> None:
    for reason in moved.refused:
        logger.warning("left out %s", reason)
    if json:
        output.as_json(
            {name: n for name, n in dataclasses.asdict(moved).items() if name != "found"}
        )
    else:
        present = f"; {moved.present} were there already" if moved.present else ""
        output.say(
            f"{done} {output.counted(moved.entries, 'entry', 'entries')} and "
            f"{output.counted(moved.plans, 'KV-cache size')} ({output.size(moved.bytes)}){present}."
        )
    if moved.refused:
        raise typer.Exit(1)
