"""Copying entries, with the records that belong to them, from one store to another."""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graph_backend._errors import DamagedError, RemoteError, UnknownFormatError
from graph_backend._log import warn_once
from graph_backend.cache import layout
from graph_backend.cache.kinds.alias import Alias
from graph_backend.cache.kinds.kv_plan import KVPlan
from graph_backend.cache.record import Blob, Entry, Record
from graph_backend.cache.storage.base import FileInfo
from graph_backend.cache.store import FAULTS, Store, Stored, drain


@dataclass
class Moved:
    found: int = 0  # entries of the model that was asked for
    entries: int = 0
    plans: int = 0
    present: int = 0  # entries that the other side had already
    bytes: int = 0
    refused: list[str] = field(default_factory=list)


def copy(source: Store, target: Store, model: str | None) -> Moved:
    """A record goes after those that it uses or needs, so an interruption leaves nothing broken."""
    listing = source.survey(*layout.SHIPPED_FOLDERS)
    entries = listing.entries_of(model)
    keys = {key for each in entries for key in each.record.companions}
    entries += [e for e in listing.of(Entry) if e.record.key in keys and model is not None]
    moved = Moved(len(entries), refused=list(map(str, listing.faults.values())))
    if not entries:
        return moved
    used = {name for each in entries for name in each.record.uses.values()}
    others = [e for e in listing.records if e.record.travels and not isinstance(e.record, Entry)]
    shared = [each for each in others if each.record.id in used]
    foreign = {e.record.id for e in listing.of(Alias) if model not in (None, e.record.model)}
    dependent = [each for each in others if each.record.needs and each.record.id not in foreign]
    copier = _Copier(target, [*shared, *entries, *dependent], moved)
    arrived = {each.record.id for each in (*shared, *entries) if copier.copy(each)}
    for each in dependent:
        if arrived.issuperset(each.record.needs):
            copier.copy(each)
    if target.storage.is_shipped:
        copier.renew()
        copier.replace_pruned()
    return moved


def with_prerequisites(records: Iterable[Record], stores: Sequence[Store]) -> list[Stored[Any]]:
    """Finds records, and those that they use or need, in an order in which they can be copied."""
    found: dict[str, Stored[Any]] = {}

    def visit(name: str) -> bool:
        if name in found:
            return True
        listings = (store.read_all({name: FileInfo(0)}) for store in stores)
        stored = next((each for listing in listings for each in listing.records), None)
        if not (stored and stored.record.travels):
            return False
        for one in stored.record.uses.values():
            if one in plans():
                visit(plans()[one])
        needed = (f"{Entry.prefix(key)}/{one}.json" for one, key in stored.record.needs.items())
        if all(map(visit, needed)):
            found[name] = stored
        return name in found

    @functools.cache
    def plans() -> dict[str, str]:
        return {layout.id_of(name): name for store in stores for name in store.names(KVPlan.folder)}

    for record in records:
        visit(record.name)
    return list(found.values())


class _Copier:
    """Copies what the target lacks, or holds in a damaged form."""

    def __init__(self, target: Store, wanted: list[Stored[Any]], moved: Moved) -> None:
        self._target, self._moved = target, moved
        target.remove(name for name in target.storage.abandoned() if name.startswith("tmp/"))
        self._listed = target.names("objects", *layout.SHIPPED_FOLDERS)
        names = (each.record.name for each in wanted)
        listing = target.read_all(
            {name: self._listed[name] for name in names if name in self._listed}
        )
        self._there = {each.record.name: each.record for each in listing.records}
        self._unknown = listing.failed(UnknownFormatError)
        self._is_whole: dict[str, bool] = {}  # of each object there, by digest
        self._kept: list[str] = []
        self._relied_on: dict[str, tuple[Blob, Stored[Any]]] = {}

    def copy(self, stored: Stored[Any]) -> bool:
        """Returns whether the target has the record now."""
        record, moved = stored.record, self._moved
        try:
            was_needed = self._copy(stored)
        except FAULTS as error:
            if stored.store.exists(record.name):  # otherwise it was pruned just now
                moved.refused.append(f"{record.name}: {error}")
            return False
        if isinstance(record, Entry):
            moved.entries += was_needed
            moved.present += not was_needed
        moved.plans += was_needed and isinstance(record, KVPlan)
        return True

    def renew(self) -> None:
        """Starts only read a remote, so a record's last use there is its last push."""

        def touch(name: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._target.storage.touch(name)

        try:
            self._target.map(touch, self._kept)
        except RemoteError as error:
            warn_once(f"the entries that were there already are not marked as used: {error}")

    def replace_pruned(self) -> None:
        """Sends the objects that were there at first, and that a `prune` has removed since."""
        listed = self._target.names("objects") if self._relied_on else {}
        for name, (blob, stored) in self._relied_on.items():
            if name not in listed:
                with contextlib.suppress(DamagedError):  # it is gone here too, and the entry misses
                    self._target.write_blobs([blob], stored.read)

    def _copy(self, stored: Stored[Any]) -> bool:
        record, target = stored.record, self._target
        if reason := self._unknown.get(record.name):
            warn_once(f"leaving a file in {target.storage.location} alone: {reason}")
            return False
        there = self._there.get(record.name)
        if there and there.travels and not self._missing(there.blobs, stored):
            self._kept.append(record.name)
            return False
        missing = self._missing(record.blobs, stored)
        if not target.storage.is_shipped:  # an object that is here must be the one that was signed
            for blob in set(record.blobs) - set(missing):
                drain(stored.checked(blob, target.read_blob(blob)))
            target.copy(stored, missing)
        elif there and there.files == record.files:  # the record stays, and so does its signature
            target.write_blobs(missing, stored.read)
            self._kept.append(record.name)
        else:
            self._moved.bytes += target.copy(stored, missing).info.size
        self._is_whole |= {blob.digest: True for blob in missing}
        self._moved.bytes += sum(blob.size for blob in missing)
        return True

    def _missing(self, blobs: list[Blob], stored: Stored[Any]) -> list[Blob]:
        new = [blob for blob in blobs if blob.digest not in self._is_whole]
        results = self._target.map(lambda blob: self._holds(blob, stored), new)
        self._is_whole.update(zip((blob.digest for blob in new), results, strict=True))
        return [blob for blob in blobs if not self._is_whole[blob.digest]]

    def _holds(self, blob: Blob, stored: Stored[Any]) -> bool:
        """An object is read back only if the listing has no checksum that shows it whole."""
        info = self._listed.get(blob.name)
        if info is None or info.size != blob.size:
            return False
        self._relied_on[blob.name] = blob, stored
        with contextlib.suppress(DamagedError):
            if self._target.storage.vouches_for(info, stored.store.read_blob(blob)):
                return True
        return self._target.has_blob(blob)
