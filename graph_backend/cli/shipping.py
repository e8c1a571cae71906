"""The commands that move entries between machines."""

import dataclasses
import signal
import sys
from typing import Annotated

import typer

from graph_backend._errors import CacheError
from graph_backend._log import logger
from graph_backend.cache import prune
from graph_backend.cache.layout import Layout
from graph_backend.cache.shipping import bundle, transfer
from graph_backend.cache.shipping.remote import Remote
from graph_backend.cli import options, output
from graph_backend.cli.options import CacheDir, Json, Model
from graph_backend.settings import cache_root, from_variable
from graph_backend.settings import parsing as parse

_TIMEOUT_SECONDS = 300
File = Annotated[str, typer.Argument(metavar="FILE", hidden=True)]
Url = Annotated[str, typer.Argument(metavar="URL", hidden=True)]


def export(file: File, model: Model = None, cache_dir: CacheDir = None, json: Json = False) -> None:
    """Write entries and their KV-cache sizes to a zip file."""
    # As an exit, so that the unfinished file is removed: nobody may export to its folder again.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    given = from_variable("signing_key"), options.model_label(model)
    _print(
        "Exported", bundle.export(_trusted(cache_dir), parse.path("the bundle", file), *given), json
    )


def import_(
    file: File, model: Model = None, cache_dir: CacheDir = None, json: Json = False
) -> None:
    """Add the entries of an exported file to the cache."""
    layout, given = _trusted(cache_dir), (from_variable("signing_key"), options.model_label(model))
    _print(
        "Imported",
        _received(layout, bundle.import_(layout, parse.path("the bundle", file), *given)),
        json,
    )


def push(url: Url, model: Model = None, cache_dir: CacheDir = None, json: Json = False) -> None:
    """Send the entries that a remote lacks. URL is a folder, s3://... or any fsspec URL."""
    given = from_variable("signing_key"), options.model_label(model)
    remote = _remote(url)
    _print("Pushed", transfer.send(_trusted(cache_dir), remote, *given), json)


def pull(url: Url, model: Model = None, cache_dir: CacheDir = None, json: Json = False) -> None:
    """Fetch the entries that the cache lacks. URL is as for `push`."""
    layout, given = _trusted(cache_dir), (from_variable("signing_key"), options.model_label(model))
    remote = _remote(url)
    remote.check_as_source(is_signed=bool(given[0]))
    _print("Pulled", _received(layout, transfer.receive(layout, remote, *given)), json)


def _remote(url: str) -> Remote:
    timeout = from_variable("remote_timeout")
    return Remote(url, _TIMEOUT_SECONDS if timeout is None else timeout)


def _trusted(cache_dir: str | None) -> Layout:
    layout = Layout(cache_root(cache_dir), checks_owners=True)
    if reason := layout.distrust():
        raise CacheError(reason)
    return layout


def _received(layout: Layout, moved: transfer.Moved) -> transfer.Moved:
    if not (moved.entries or moved.present or moved.refused):
        raise CacheError("no such entry was found there; check the source, and --model")
    if (limit := from_variable("max_cache_size")) is not None:
        prune.to_size(layout, limit)
    return moved


def _print(done: str, moved: transfer.Moved, json: bool) -> None:
    for reason in moved.refused:
        logger.warning("left out %s", reason)
    if json:
        output.as_json(dataclasses.asdict(moved))
    else:
        present = f"; {moved.present} were there already" if moved.present else ""
        output.say(
            f"{done} {output.counted(moved.entries, 'entry', 'entries')} and "
            f"{output.counted(moved.plans, 'KV-cache size')} ({output.size(moved.bytes)}){present}."
        )
    if moved.refused:
        raise typer.Exit(1)
