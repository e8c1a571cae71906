"""Removing entries, and then the files that no record refers to. What is not ours stays."""

import contextlib
import re
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from graph_backend._errors import DamagedError, NewerFormatError, UnknownFormatError
from graph_backend._log import warn_once
from graph_backend.cache import layout
from graph_backend.cache.document import checked_version
from graph_backend.cache.key import DIGEST_PATTERN, digest
from graph_backend.cache.record import Blob, Entry, Record
from graph_backend.cache.storage.base import FileInfo
from graph_backend.cache.storage.local import LocalStorage
from graph_backend.cache.store import Store, Stored

# A remote has no locks, so a younger file may belong to a push that has yet to write its entry.
REMOTE_GRACE_SECONDS = 3600


@dataclass(frozen=True)
class Selection:
    """Which entries go. `model` and `ids` narrow the other criteria, or alone take all theirs."""

    max_size: int | None = None
    older_than: float | None = None
    model: str | None = None
    ids: Collection[str] = ()
    everything: bool = False

    def takes(self, stored: Stored[Any], store_bytes: int) -> bool:
        record = stored.record
        if self.model not in (None, record.model) or (self.ids and record.id not in self.ids):
            return False
        if self.everything or (self.max_size is None and self.older_than is None):
            return self.everything or self.model is not None or bool(self.ids)
        age = time.time() - stored.info.modified
        too_old = self.older_than is not None and age > self.older_than
        return too_old or (self.max_size is not None and store_bytes > self.max_size)


@dataclass(frozen=True)
class Pruned:
    removed: list[Stored[Entry]]
    damaged: list[str]
    in_use: list[Stored[Entry]]
    files: dict[str, int]  # their sizes
    remaining_bytes: int


def prune(
    store: Store, selection: Selection, *, reads_objects: bool = True, dry_run: bool = False
) -> Pruned:
    """Without `reads_objects`, damage that leaves an object its size goes unseen."""
    storage = store.storage
    if isinstance(storage, LocalStorage) and not storage.is_cache():
        if storage.folders():
            warn_once(f"{storage.root} is no graph cache, so nothing in it is removed")
        return Pruned([], [], [], {}, 0)
    if dry_run:
        return _Plan(store, reads_objects).of(selection)
    with storage.lock():
        plan = _Plan(store, reads_objects)
        pruned = plan.of(selection)
        # Entries go first, so that an interruption leaves unused files and no damaged entry.
        store.remove(pruned.files.keys() - plan.shared.keys())
        store.remove(pruned.files.keys() & plan.shared.keys() - plan.needed_since(pruned.files))
    return pruned


def to_size(store: Store, limit: int) -> None:
    """Applies the automatic limit, which must not read every object at each publication."""
    if prune(store, Selection(max_size=limit), reads_objects=False).remaining_bytes > limit:
        warn_once(f"the entries in use take more than the {limit} bytes of GRAPH_CACHE_MAX_SIZE")


class _Plan:
    """Counts the references to each object and shared record. At none, it goes."""

    def __init__(self, store: Store, reads_objects: bool) -> None:
        self._store = store
        # Objects are listed first, so that one published meanwhile is not taken for unused.
        objects = store.names("objects")
        self._names = store.names(*layout.RECORD_FOLDERS)
        listing = store.read_all(self._names).whole()
        store.check(listing, None if reads_objects else objects)
        self._damaged = list(listing.failed(DamagedError))
        self._unknown = [*listing.failed(UnknownFormatError), *_newer_elsewhere(store)]
        self._roots = [each for each in listing.records if not each.record.is_shared]
        shared = [each for each in listing.records if each.record.is_shared]
        self._shared_records = {each.record.id: each.record for each in shared}
        found = objects | {each.record.name: each.info for each in shared}
        linked = tuple(filter(store.storage.is_shared, ("objects", *layout.RECORD_FOLDERS)))
        self.shared = {name: info for name, info in found.items() if not name.startswith(linked)}
        self._by_id: dict[str, list[str]] = {}
        for name in self.shared:
            self._by_id.setdefault(layout.id_of(name), []).append(name)
        self._users = Counter[str]()

    def of(self, selection: Selection) -> Pruned:
        entries = {each.record.id for each in self._roots if isinstance(each.record, Entry)}
        alive = [each for each in self._roots if entries.issuperset(each.record.needs)]
        replaced = {one for each in alive for one in each.record.replaces}
        alive = [each for each in alive if each.record.id not in replaced]
        stale = {each.record.name for each in self._roots} - {each.record.name for each in alive}
        doomed = {name: self._names[name] for name in (*self._damaged, *stale)} | self._leftovers()
        total = sum(each.info.size for each in alive)
        for references in (self._mentioned(self._unknown), *map(_references, alive)):
            total += sum(info.size for _, info in self._count(references, +1))
        # A document that we cannot read may need any file, in a way that we cannot see.
        if not self._unknown:
            doomed |= self._unused(self._mentioned(n for n in doomed if n.endswith(".json")))

        def remove(stored: Stored[Any]) -> int:
            freed = {stored.record.name: stored.info, **dict(self._count(_references(stored), -1))}
            doomed.update(freed)
            return sum(info.size for info in freed.values())

        removed, in_use = [], []
        dependent = [each for each in alive if each.record.needs]
        for each in sorted(alive, key=lambda each: each.info.modified):
            if each.record.name in doomed or not selection.takes(each, total):
                continue
            if self._store.storage.in_use(each.record.name):
                in_use.append(each)
                continue
            total -= remove(each)
            if isinstance(each.record, Entry):
                removed.append(each)
            needing = (other for other in dependent if each.record.id in other.record.needs)
            total -= sum(remove(other) for other in needing if other.record.name not in doomed)
        damaged = [layout.id_of(name) for name in self._damaged if name.startswith(Entry.folder)]
        sizes = {name: info.size for name, info in doomed.items()}
        return Pruned(removed, damaged, in_use, sizes, total)

    def needed_since(self, removed: Collection[str]) -> set[str]:
        """Returns the files that a push has come to refer to while a remote was being pruned."""
        if not (self._store.storage.is_shipped and removed):
            return set()
        names = self._store.names(*layout.SHIPPED_FOLDERS).items()
        new = {name: info for name, info in names if name in removed or name not in self._names}
        records = self._store.read_all(new).records
        ids = (one for each in records if not each.record.is_shared for one in _references(each))
        return {name for one in ids for name in self._by_id.get(one, ())}

    def _count(self, ids: Iterable[str], step: int) -> Iterator[tuple[str, FileInfo]]:
        """Changes the counts. Yields the files that get a first reference, or lose their last."""
        for one in ids:
            self._users[one] += step
            if self._users[one] == max(step, 0):
                yield from ((name, self.shared[name]) for name in self._by_id.get(one, ()))
                if record := self._shared_records.get(one):
                    yield from self._count({b.digest for b in record.blobs} - {one}, step)

    def _unused(self, named_by_damaged: Collection[str]) -> dict[str, FileInfo]:
        """An object is ours if it is named after its content, or a damaged record names it."""
        grace = REMOTE_GRACE_SECONDS if self._store.storage.is_shipped else None

        def may_go(name: str) -> bool:
            info, one = self.shared[name], layout.id_of(name)
            if one in named_by_damaged:
                return True
            if grace and time.time() - info.modified < grace:
                return False
            return name.endswith(".json") or self._store.has_blob(Blob(digest=one, size=info.size))

        unused = [name for name in self.shared if not self._users[layout.id_of(name)]]
        verdicts = zip(unused, self._store.map(may_go, unused), strict=True)
        return {name: self.shared[name] for name, goes in verdicts if goes}

    def _leftovers(self) -> dict[str, FileInfo]:
        store = self._store
        set_aside = {} if store.storage.is_shared("damaged") else store.names("damaged")
        known = {name: info for name, info in set_aside.items() if not store.is_unknown(name)}
        return known | store.storage.abandoned()

    def _mentioned(self, documents: Iterable[str]) -> set[str]:
        """Their fields cannot be read, so anything that looks like a digest may be a reference."""
        found = set()
        for name in documents:
            with contextlib.suppress(FileNotFoundError):
                text = self._store.read_document(name).decode(errors="replace")
                found.update(re.findall(DIGEST_PATTERN, text))
        return found


def _references(stored: Stored[Any]) -> set[str]:
    record: Record = stored.record
    return {*(blob.digest for blob in record.blobs), *record.uses.values(), digest(record.model)}


def _newer_elsewhere(store: Store) -> Iterator[str]:
    """Yields the documents in folders that a later release has added."""
    for folder in (each for each in store.storage.folders() if not layout.patterns(each)):
        for depth in range(3):
            with contextlib.suppress(OSError):
                for name, _ in store.storage.walk(folder, (*[".*"] * depth, layout.JSON)):
                    try:
                        checked_version(store.read_document(name))
                    except NewerFormatError:
                        yield name
                    except (OSError, DamagedError):
                        continue
