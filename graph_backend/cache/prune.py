"""Removing entries, and the files that no entry needs."""

import contextlib
import re
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from graph_backend._errors import DamagedError, NewerFormatError
from graph_backend._log import warn_once
from graph_backend.cache import locks, temporary
from graph_backend.cache.document import Document
from graph_backend.cache.inventory import Inventory, Listed, direct_records, other_faults, survey
from graph_backend.cache.key import DIGEST_PATTERN, digest
from graph_backend.cache.layout import Layout
from graph_backend.cache.manifest import Blob, Manifest


@dataclass(frozen=True)
class _Holder:
    """An entry's manifest, or the record of a direct start: a file that keeps others alive."""

    path: Path
    model: str
    size: int
    last_used: float
    references: set[str]
    entry: Listed | None = None

    @classmethod
    def of(cls, entry: Listed) -> "_Holder":
        manifest = entry.manifest
        pieces = manifest.pieces if isinstance(manifest, Manifest) else []
        references = {*manifest.blobs, *manifest.kv_plans, digest(manifest.model)}
        references |= {piece.key for piece in pieces}
        size = entry.manifest_bytes
        return cls(entry.path, manifest.model, size, entry.last_used, references, entry)


@dataclass(frozen=True)
class Selection:
    """Which entries go. `model` narrows the other criteria, or alone takes all of that model's."""

    max_size: int | None = None
    older_than: float | None = None
    model: str | None = None
    everything: bool = False
    check_files: bool = True

    def covers(self, holder: _Holder) -> bool:
        return self.model is None or holder.model == self.model

    def takes(self, holder: _Holder, cache_bytes: int) -> bool:
        if self.everything or (self.max_size is None and self.older_than is None):
            return self.everything or self.model is not None
        too_old = self.older_than is not None and time.time() - holder.last_used > self.older_than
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
    if not layout.is_cache():
        if layout.root.is_dir() and any(layout.root.iterdir()):
            warn_once(f"{layout.root} is no graph cache, so nothing in it is removed")
        return Pruned([], [], [], [], 0, 0)
    if dry_run:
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
    shared, unsound, unknown = _shared_files(layout)
    inventory = survey(layout, check_files=selection.check_files)
    records, useless, newer = _direct_records(layout, inventory, selection)
    holders = [*records, *map(_Holder.of, inventory.entries)]
    stale = _sizes([*inventory.damaged, *unsound, *useless, *_stale_files(layout)])
    unknown += [*inventory.newer, *newer, *_newer_elsewhere(layout)]
    users = Counter(name for holder in holders for name in holder.references)
    users.update(_mentioned(unknown))
    kept = {name: files for name, files in shared.items() if users[name]}
    orphans = {path: size for name in shared.keys() - kept for path, size in shared[name].items()}
    # A document that we cannot read may need any of them, in a way that we cannot see.
    doomed = stale | ({} if unknown else _written_by_us(layout, orphans, stale))
    total = sum(holder.size for holder in holders)
    total += sum(size for files in kept.values() for size in files.values())

    def remove(holder: _Holder) -> int:
        freed = {holder.path: holder.size}
        for name in holder.references:
            users[name] -= 1
            if not users[name]:
                freed |= kept.get(name, {})
        doomed.update(freed)
        return sum(freed.values())

    removed, in_use = [], []
    for holder in sorted(filter(selection.covers, holders), key=lambda each: each.last_used):
        if holder.path in doomed or not selection.takes(holder, total):
            continue
        if holder.entry and locks.in_use(holder.path):
            in_use.append(holder.entry)
            continue
        total -= remove(holder)
        if holder.entry:
            removed.append(holder.entry)
            naming = (record for record in records if holder.path.stem in record.references)
            total -= sum(remove(record) for record in naming if record.path not in doomed)

    # Manifests go first, so that an interruption leaves orphans and no damaged entry.
    files = sorted(doomed, key=lambda path: path.parent.parent.name not in ("entries", "direct"))
    damaged = [path.stem for path in inventory.damaged]
    return Pruned(removed, damaged, in_use, files, sum(doomed.values()), total)


def _direct_records(
    layout: Layout, inventory: Inventory, selection: Selection
) -> tuple[list[_Holder], list[Path], list[Path]]:
    """Those that can serve, those that are damaged or lack an entry, and the newer ones."""
    found, faults = direct_records(layout, check_files=selection.check_files)
    useless = [path for path, fault in faults.items() if isinstance(fault, DamagedError)]
    newer = [path for path in faults if path not in useless]
    entries = {entry.manifest.id for entry in inventory.entries}
    records = []
    for path, record in found.items():
        if not entries.issuperset(record.entries):
            useless.append(path)
            continue
        with contextlib.suppress(FileNotFoundError):
            status, references = path.stat(), {*record.blobs, *record.entries}
            records.append(_Holder(path, record.model, status.st_size, status.st_mtime, references))
    return records, useless, newer


def _shared_files(layout: Layout) -> tuple[dict[str, dict[Path, int]], list[Path], list[Path]]:
    """The files that entries refer to, with their sizes, by name; the damaged; and the unknown."""
    folders = ("objects", "pieces", "plans", "usage")
    listed = [path for folder in folders for path in _unlinked(layout, folder)]
    faults = other_faults(layout)
    unsound = [path for path in listed if isinstance(faults.get(path), DamagedError)]
    unknown = [path for path, fault in faults.items() if not isinstance(fault, DamagedError)]
    unknown += filter(layout.is_unknown, layout.files("usage"))
    apart = {*faults, *unknown}
    shared: dict[str, dict[Path, int]] = {}
    for path, size in _sizes([path for path in listed if path not in apart]).items():
        shared.setdefault(path.stem, {})[path] = size
    return shared, unsound, unknown


def _newer_elsewhere(layout: Layout) -> list[Path]:
    found = []
    for path in layout.files_elsewhere():
        try:
            layout.read_document(path, Document)
        except NewerFormatError:
            found.append(path)
        except (OSError, DamagedError):
            continue
    return found


def _mentioned(documents: Iterable[Path]) -> list[str]:
    """Their fields cannot be read, so anything that looks like a digest may be a reference."""
    found = []
    for path in documents:
        with contextlib.suppress(FileNotFoundError):
            found += re.findall(DIGEST_PATTERN, path.read_text(errors="replace"))
    return found


def _written_by_us(
    layout: Layout, orphans: dict[Path, int], stale: Iterable[Path]
) -> dict[Path, int]:
    """An object is ours if it is named after its content, or a damaged entry names it."""
    named = set(_mentioned(path for path in stale if path.suffix == ".json"))
    return {
        path: size
        for path, size in orphans.items()
        if path.suffix or path.name in named or layout.has_blob(Blob(digest=path.name, size=size))
    }


def _stale_files(layout: Layout) -> list[Path]:
    found = [path for path in _unlinked(layout, "damaged") if not layout.is_unknown(path)]
    left = (path for folder in ("tmp", "locks", "starts") for path in _unlinked(layout, folder))
    return [*found, *filter(temporary.is_abandoned, left)]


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
