"""Removing entries, and the files that no entry needs."""

import contextlib
import re
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from graph_backend._errors import DamagedError
from graph_backend._log import warn_once
from graph_backend.cache import locks
from graph_backend.cache.inventory import Inventory, Listed, other_faults, survey
from graph_backend.cache.key import DIGEST_PATTERN, digest
from graph_backend.cache.layout import Layout
from graph_backend.cache.manifest import Manifest

# Where locks do not work, a younger temporary file may belong to a live writer.
_TEMPORARY_SECONDS = 600


@dataclass(frozen=True)
class Selection:
    """Which entries go. `model` narrows the other criteria, or alone takes all of that model's."""

    max_size: int | None = None
    older_than: float | None = None
    model: str | None = None
    everything: bool = False
    check_files: bool = True

    def covers(self, entry: Listed) -> bool:
        return self.model is None or entry.manifest.model == self.model

    def takes(self, entry: Listed, cache_bytes: int) -> bool:
        if self.everything or (self.max_size is None and self.older_than is None):
            return self.everything or self.model is not None
        too_old = self.older_than is not None and time.time() - entry.last_used > self.older_than
        return too_old or (self.max_size is not None and cache_bytes > self.max_size)


@dataclass(frozen=True)
class Pruned:
    removed: list[Listed]
    damaged: list[str]
    in_use: list[Listed]
    files: list[Path]
    freed_bytes: int
    remaining_bytes: int


def prune(layout: Layout, selection: Selection, *, dry_run: bool = False) -> Pruned:
    if dry_run or not layout.root.is_dir():
        return _plan(layout, selection)
    with locks.for_writing(layout):
        pruned = _plan(layout, selection)
        for path in pruned.files:
            path.unlink(missing_ok=True)
            if path.parent.parent != layout.root:
                with contextlib.suppress(OSError):
                    path.parent.rmdir()
    return pruned


def to_size(layout: Layout, limit: int) -> None:
    """For the automatic limit, which must not read every file at each publication."""
    if prune(layout, Selection(max_size=limit, check_files=False)).remaining_bytes > limit:
        warn_once(f"the entries in use take more than the {limit} bytes of GRAPH_CACHE_MAX_SIZE")


def _plan(layout: Layout, selection: Selection) -> Pruned:
    # Listed before the manifests, so that a file published meanwhile is not taken for an orphan.
    shared, unsound = _shared_files(layout)
    inventory = survey(layout, check_files=selection.check_files)
    stale = _sizes([*inventory.damaged, *unsound, *_stale_files(layout)])
    users = _count_users(inventory)
    kept = {name: files for name, files in shared.items() if users[name]}
    orphans = {path: size for name in shared.keys() - kept for path, size in shared[name].items()}
    doomed = stale | orphans
    total = sum(entry.manifest_bytes for entry in inventory.entries)
    total += sum(size for files in kept.values() for size in files.values())

    removed, in_use = [], []
    for entry in sorted(filter(selection.covers, inventory.entries), key=lambda e: e.last_used):
        if not selection.takes(entry, total):
            continue
        if locks.in_use(entry.path):
            in_use.append(entry)
            continue
        removed.append(entry)
        freed = {entry.path: entry.manifest_bytes}
        for name in _references(entry):
            users[name] -= 1
            if not users[name]:
                freed |= kept.get(name, {})
        total -= sum(freed.values())
        doomed |= freed

    # Manifests go first, so that an interruption leaves orphans and no damaged entry.
    files = sorted(doomed, key=lambda path: path.parent.parent.name != "entries")
    damaged = [path.stem for path in inventory.damaged]
    return Pruned(removed, damaged, in_use, files, sum(doomed.values()), total)


def _shared_files(layout: Layout) -> tuple[dict[str, dict[Path, int]], list[Path]]:
    """The files that entries refer to, with their sizes, by name; and the damaged ones."""
    folders = ("objects", "pieces", "plans", "usage")
    listed = [path for folder in folders for path in _unlinked(layout, folder)]
    faults = other_faults(layout)
    paths = [path for path in listed if path not in faults]
    unsound = [path for path in listed if isinstance(faults.get(path), DamagedError)]
    shared: dict[str, dict[Path, int]] = {}
    for path, size in _sizes(paths).items():
        shared.setdefault(path.stem, {})[path] = size
    return shared, unsound


def _count_users(inventory: Inventory) -> Counter[str]:
    users = Counter(name for entry in inventory.entries for name in _references(entry))
    for path in inventory.newer:
        # Its fields are unknown to us, so anything that looks like a digest may be a reference.
        with contextlib.suppress(FileNotFoundError):
            users.update(re.findall(DIGEST_PATTERN, path.read_text(errors="replace")))
    return users


def _references(entry: Listed) -> set[str]:
    manifest = entry.manifest
    pieces = manifest.pieces if isinstance(manifest, Manifest) else []
    return {
        *manifest.blobs,
        *(piece.key for piece in pieces),
        *manifest.kv_plans,
        digest(manifest.model),
    }


def _stale_files(layout: Layout) -> list[Path]:
    found = _unlinked(layout, "damaged")
    folders = ("tmp", "locks", "starts")
    for path in (path for folder in folders for path in _unlinked(layout, folder)):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _TEMPORARY_SECONDS and not locks.in_use(path):
                found.append(path)
    return found


def _unlinked(layout: Layout, folder: str) -> list[Path]:
    """A linked folder may be shared with another root, whose entries we cannot see."""
    if (layout.root / folder).is_symlink():
        return []
    return layout.files(folder)


def _sizes(paths: list[Path]) -> dict[Path, int]:
    sizes = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):
            sizes[path] = path.stat().st_size
    return sizes
