"""The records of a toolchain's kernels. Each publication adds one, and a restore is their union."""

import contextlib
import errno
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import IO, Literal

from graph_backend._errors import NO_ROOM, DamagedError
from graph_backend.cache import layout
from graph_backend.cache.key import GraphKey, digest, digest_json
from graph_backend.cache.kinds.kernels import KernelsRecord
from graph_backend.cache.layered import Cache
from graph_backend.cache.record import Blob
from graph_backend.cache.storage.base import CHUNK_BYTES, FileInfo
from graph_backend.cache.store import Store, Stored
from graph_backend.folders import archive
from graph_backend.folders.table import KernelSpec

LABEL = "kernels"  # in place of a model's name
_PART_BYTES = CHUNK_BYTES  # a few of these are all that a push holds in memory
_KERNELS_IN_A_RECORD = 5000
# A kernel of this size has a record to itself, which is never copied into a larger one.
_LARGE_BYTES = 32 * 2**20
# Eight records of a like size become one, so a fleet's set takes few requests to restore.
_MERGED_AT_ONCE, _MERGED_SIZES = 8, (range(8), range(8, 64), range(64, 512))
_RENEWED_AFTER_SECONDS = 86400
_READ_AT_ONCE = 32
_UNPACKED_AT_ONCE = 2  # more only wait for each other's Python


class KernelSet:
    """`stores` says whose records it has: those of all stores, of the root alone, or of none."""

    def __init__(
        self, cache: Cache, spec: KernelSpec, key: GraphKey, stores: Literal["all", "root", "none"]
    ) -> None:
        self.spec, self.key, self.stores, self._cache = spec, key, stores, cache
        self.kernels: set[str] = set()  # of all records that have been found, and are sound
        self.built: set[str] = set()  # the ids of the records that this process has stored
        self._records: dict[str, Stored[KernelsRecord]] = {}  # by id
        self._listed: dict[Store, Mapping[str, FileInfo]] = {}
        self._on_remote: dict[str, float] = {}  # when each record there was written, by name
        # A pod that does not push would merge a remote's records for itself alone.
        self._can_merge = cache.pushes or not cache.has_remote
        self._read: set[tuple[Store, str]] = set()
        self._damaged: set[str] = set()  # the ids of records that had to be passed over

    @property
    def records(self) -> list[Stored[KernelsRecord]]:
        """Those that have been found, and that no merged one replaces."""
        replaced = self._replaced()
        return [each for one, each in self._records.items() if one not in replaced]

    def look(self, *, remote: bool = True) -> None:
        """Finds the records that are new since the last look."""
        cache = self._cache
        for store in cache.everywhere() if remote and self.stores == "all" else cache.local:
            if self.stores == "all" or (self.stores == "root" and store is cache.root):
                with cache.reading(store):
                    self._look_in(store)

    def restore(self, folder: str, scratch: str, present: Collection[str]) -> None:
        """Adds the kernels that the folder lacks, each whole and checked. Raises if it is full."""
        present, cache, taking = set(present), self._cache, threading.Lock()

        def add(stored: Stored[KernelsRecord]) -> Stored[KernelsRecord] | None:
            if near := cache.fetch(stored):
                with unpacking:
                    with taking:
                        present.update(wanted := set(near.record.kernels) - present)
                    if not wanted or self._unpack(near, wanted, folder, scratch):
                        return near
                    with taking:
                        present.difference_update(wanted)
            return None

        unpacking = threading.Semaphore(_UNPACKED_AT_ONCE)
        self.look()
        while found := [
            each for each in self.records if not present.issuperset(each.record.kernels)
        ]:
            found.sort(key=lambda each: -each.record.unpacked_bytes)
            threads = max(_UNPACKED_AT_ONCE, *(each.store.storage.threads // 4 for each in found))
            for stored, near in zip(found, cache.root.map(add, found, threads), strict=True):
                if near:
                    self._records[stored.record.id] = near
                else:
                    self._damaged.add(self._records.pop(stored.record.id).record.id)
            if any(each.record.id not in self._records for each in found):
                self.look()  # another store may have it whole, or those that it was merged from
        self.kernels = {name for each in self._records.values() for name in each.record.kernels}
        for each in self.records:
            cache.touch(each)

    def publish(
        self, folder: str, scratch: str, kernels: Mapping[str, Sequence[str]]
    ) -> Iterator[KernelsRecord]:
        """Stores kernels, given with their files. One that changes meanwhile is left for later."""
        small, groups = [], []
        for name, paths in kernels.items():
            with contextlib.suppress(OSError):
                if sum(os.path.getsize(f"{folder}/{path}") for path in paths) < _LARGE_BYTES:
                    small.append(name)
                else:
                    groups.append([name])
        step = _KERNELS_IN_A_RECORD
        for group in [small[at : at + step] for at in range(0, len(small), step)] + groups:
            chosen = {name: kernels[name] for name in group}
            with contextlib.suppress(DamagedError):
                yield from self._store(
                    scratch, lambda writer, c=chosen: writer.add_files(folder, c, self.spec.indexes)
                )

    @property
    def is_tidy(self) -> bool:
        """Whether, as far as the last look goes, there is nothing to merge or to push."""
        return not (any(self._to_merge()) or any(self._to_push()) or self._to_renew())

    def merge(self, scratch: str) -> None:
        """The records that are replaced leave the root. On a remote they stay until `prune`."""
        for members in self._to_merge():
            self._merge(sorted(members, key=lambda each: each.record.id), scratch)

    def push(self) -> int:
        """Sends the records that the remote lacks, and returns how many new kernels they hold."""
        cache, sent = self._cache, 0
        for record, new_kernels in self._to_push():
            if not cache.push([record]):
                break
            self._damaged.discard(record.id)
            self._on_remote[record.name] = time.time()
            sent += new_kernels
        for remote in cache.remote() if (old := self._to_renew()) else ():
            self._on_remote |= dict.fromkeys(old, time.time())
            with cache.reading(remote):
                remote.map(remote.storage.touch, old)
        return sent

    def _to_merge(self) -> Iterator[list[Stored[KernelsRecord]]]:
        cache = self._cache
        for sizes in _MERGED_SIZES if self._can_merge and cache.is_writable else ():
            alike = [
                each
                for each in self.records
                if each.store is cache.root
                and len(each.record.kernels) in sizes
                and each.record.unpacked_bytes < _LARGE_BYTES * len(each.record.kernels)
            ]
            if len(alike) >= _MERGED_AT_ONCE:
                yield alike

    def _to_push(self) -> Iterator[tuple[KernelsRecord, int]]:
        """Kernels that another pod has sent meanwhile are not sent again."""
        sent, here = [], []
        for each in self.records if self._cache.pushes and self.stores == "all" else ():
            if each.record.name in self._on_remote and each.record.id not in self._damaged:
                sent.append(each.record.kernels)
            elif each.store in self._cache.local:
                here.append(each.record)
        there = set[str]().union(*sent if here else ())
        for record in here:
            if (new := set(record.kernels) - there) or record.merged_from:
                there |= new
                yield record, len(new)

    def _to_renew(self) -> list[str]:
        """`prune` takes a remote's record that nobody has written for long for an unused one."""
        old = time.time() - _RENEWED_AFTER_SECONDS
        names = (each.record.name for each in self.records) if self._cache.pushes else ()
        return [name for name in names if self._on_remote.get(name, old) < old]

    def _replaced(self) -> set[str]:
        return {one for each in self._records.values() for one in each.record.merged_from}

    def _look_in(self, store: Store) -> None:
        """The largest are read first, since a merged record spares reading those it replaces."""
        listed = self._listed[store] = store.names(KernelsRecord.prefix(self.key.digest))
        if store not in self._cache.local:
            self._on_remote = {name: info.modified for name, info in listed.items()}
        pending = sorted(listed, key=lambda name: -listed[name].size)
        while True:
            known = self._records.keys() | self._replaced()
            pending = [
                name
                for name in pending
                if (store, name) not in self._read and layout.id_of(name) not in known
            ]
            if not (names := {name: listed[name] for name in pending[:_READ_AT_ONCE]}):
                return
            found = {each.record.id: each for each in self._cache.read(KernelsRecord, store, names)}
            self._read.update((store, name) for name in names)
            self._damaged.update(set(map(layout.id_of, names)) - found.keys())
            self._records |= found
            self.kernels.update(*(each.record.kernels for each in found.values()))

    def _unpack(
        self, stored: Stored[KernelsRecord], wanted: set[str], folder: str, scratch: str
    ) -> bool:
        record, no_room = stored.record, None
        if shutil.disk_usage(scratch).free < record.unpacked_bytes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with (
            tempfile.TemporaryDirectory(dir=scratch) as staging,
            self._cache.reading(stored.store, record.name),
        ):
            try:
                chunks, size = _archive_of(stored), record.unpacked_bytes
                _move(archive.unpack(chunks, size, wanted, staging, folder), staging, folder)
                return True
            except OSError as error:
                if error.errno not in NO_ROOM:
                    raise
                no_room = error  # which is no fault of the store
        if no_room:
            raise no_room
        return False

    def _merge(self, members: Sequence[Stored[KernelsRecord]], scratch: str) -> None:
        listed = {layout.id_of(name) for names in self._listed.values() for name in names}
        replaced = {one for each in members for one in each.record.merged_from if one in listed}

        def fill(writer: archive.Writer) -> None:
            for each in members:
                writer.add_archive(_archive_of(each), each.record.unpacked_bytes)

        try:
            is_stored = self._store(scratch, fill, replaced | {each.record.id for each in members})
        except DamagedError:  # one has been pruned since, so there is no use in trying again
            self._can_merge = False
            return
        with contextlib.suppress(OSError):
            self._cache.root.remove(each.record.name for each in members if is_stored)

    def _store(
        self, scratch: str, fill: Callable[..., None], merged_from: Iterable[str] = ()
    ) -> list[KernelsRecord]:
        """Returns the record, unless the root takes nothing."""
        with tempfile.TemporaryFile(dir=scratch) as file:
            with contextlib.closing(archive.Writer(file)) as writer:
                fill(writer)
            parts = _parts(file)
            kernels, merged_from = sorted(writer.kernels), sorted(merged_from)
            record = KernelsRecord(
                subkind=self.spec.kind,
                key=self.key.digest,
                # Pods that build the same kernels write the same record, whatever the bytes.
                id=digest_json([self.key.digest, kernels, merged_from]),
                model=LABEL,
                compiler=self.spec.compiler,
                created=time.time(),
                compile_seconds=0,
                inputs=f"{self.spec.kind}: {len(kernels)}",
                ingredients=dict(self.key.ingredients),
                files={f"archive.{number:05}": blob for number, blob in enumerate(parts)},
                kernels=kernels,
                unpacked_bytes=writer.unpacked_bytes,
                merged_from=merged_from,
            )
            stored = self._cache.publish(
                record,
                lambda blob: [os.pread(file.fileno(), blob.size, parts.index(blob) * _PART_BYTES)],
            )
        if stored:
            self._records[stored.record.id] = stored
            self.built.add(stored.record.id)
            self.kernels.update(kernels)
        return [stored.record] if stored else []


def _parts(file: IO[bytes]) -> list[Blob]:
    file.seek(0)
    parts = iter(lambda: file.read(_PART_BYTES), b"")
    return [Blob(digest=digest(part), size=len(part)) for part in parts]


def _archive_of(stored: Stored[KernelsRecord]) -> Iterator[bytes]:
    for _, blob in sorted(stored.record.files.items()):
        yield from stored.read(blob)


def _move(kernels: Mapping[str, Sequence[str]], staging: str, folder: str) -> None:
    """Nothing is written over, since a process may have loaded it, or be compiling it."""
    for parent in {os.path.dirname(name) for name in kernels}:
        os.makedirs(f"{folder}/{parent}", exist_ok=True)
    for name, paths in kernels.items():
        if paths and paths[0].startswith(f"{name}/"):
            with contextlib.suppress(OSError):  # it fails on a folder that is not empty
                os.rename(f"{staging}/{name}", f"{folder}/{name}")
        elif not any(os.path.lexists(f"{folder}/{path}") for path in paths):
            for path in reversed(paths):  # an operator's description comes after its binary
                os.rename(f"{staging}/{path}", f"{folder}/{path}")
