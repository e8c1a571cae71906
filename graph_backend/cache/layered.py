"""The cache as a start sees it: a writable root, over read-only layers, over a remote.

No fault in it stops the start. It warns, and reports a miss.
"""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from graph_backend._counters import count
from graph_backend._errors import CacheError, RemoteError, UnknownFormatError
from graph_backend._log import logger, warn_once
from graph_backend.cache import harmless, layout, prune, transfer
from graph_backend.cache.key import digest
from graph_backend.cache.kinds import KINDS
from graph_backend.cache.kinds.alias import Alias
from graph_backend.cache.kinds.usage import Usage
from graph_backend.cache.record import Entry, Files, ReadBlob, Record
from graph_backend.cache.storage import locks
from graph_backend.cache.storage.base import FileInfo
from graph_backend.cache.storage.local import LocalStorage
from graph_backend.cache.storage.remote import RemoteStorage
from graph_backend.cache.store import FAULTS, Listing, Store, Stored
from graph_backend.settings import Settings, from_variable

R = TypeVar("R", bound=Record)
COMPARED_AT_A_MISS = 200  # the most recently used; a start must not read a whole large cache
_BUILD_PATIENCE = 3600
_REMOTE_TIMEOUT = 10
_unreachable: set[str] = set()  # for the whole process, or each capture would wait again


class Cache:
    """`enabled=False` gives a cache that holds nothing, and `writable=False` one that only looks.

    With `must_store`, a root that takes nothing is an error.
    """

    def __init__(
        self,
        root: Path,
        layers: Sequence[Path] = (),
        remote: str | None = None,
        *,
        enabled: bool = True,
        writable: bool = True,
        must_store: bool = False,
    ) -> None:
        folders = [LocalStorage(folder, checks_owners=True) for folder in (root, *layers)]
        self.folder, self.root = folders[0], Store(folders[0])
        self.local = [
            self.root if folder is self.folder else Store(folder)
            for folder in folders
            if enabled and _is_usable(folder)
        ]
        self.is_writable = writable and self.root in self.local
        self.must_store, self._url = must_store, remote
        self.pushes = self._has_grown = False
        self._homes: dict[str, list[Store]] = {}  # of the records that were loaded, by name
        self._rejected: set[tuple[Store, str]] = set()
        self._recent: dict[tuple[Store, str, int | None], Listing] = {}

    @classmethod
    def of(cls, settings: Settings, *, writable: bool = True) -> "Cache":
        if not (settings.graph_mode and settings.use_cache):
            return cls(Path(), enabled=False)
        return cls.at(settings.cache_dir, writable=writable, must_store=settings.must_store)

    @classmethod
    def at(cls, root: Path, *, writable: bool = True, must_store: bool = False) -> "Cache":
        """Returns the cache with this root, and the layers and the remote that variables name."""
        layers = [layer for layer in from_variable("readonly_dirs") if layer != root]
        for layer in layers:
            if not os.path.isdir(layer):
                warn_once(f"GRAPH_CACHE_READONLY_DIRS names {layer}, which is no folder")
        cache = cls(root, layers, from_variable("remote"), writable=writable, must_store=must_store)
        if from_variable("push") and not cache.has_remote:
            warn_once("GRAPH_CACHE_PUSH has no effect without GRAPH_CACHE_REMOTE; set that too")
        cache.pushes = writable and cache.has_remote and from_variable("push")
        return cache

    @property
    def identity(self) -> str:
        """Equal for two caches that have the same stores, and trust the same records."""
        places = [store.storage.location for store in self.local]
        return harmless.hashed(repr((places, self._url, from_variable("signing_key"))))

    @property
    def has_remote(self) -> bool:
        return self._url is not None

    def remote(self) -> Iterator[Store]:
        """Yields the remote, if there is one that answers. The first use connects to it."""
        if self._url and self._url not in _unreachable and self._remote:
            yield self._remote

    def retry_remote(self) -> None:
        """Lets a long job use the remote again after an outage."""
        if self._url in _unreachable:
            vars(self).pop("_remote", None)
            _unreachable.discard(self._url)

    def everywhere(self) -> Iterator[Store]:
        """The remote is asked only by a caller that goes on past the others."""
        yield from self.local
        yield from self.remote()

    def find(
        self, kind: type[R], key: str, stores: Iterable[Store] | None = None
    ) -> Iterator[Stored[R]]:
        for store in self.everywhere() if stores is None else stores:
            with self.reading(store):
                yield from self._sound(kind, store, store.find(kind, key))

    def read(self, kind: type[R], store: Store, names: Mapping[str, FileInfo]) -> list[Stored[R]]:
        """Reads some of the records that a store has listed."""
        return self._sound(kind, store, store.read_all(names))

    def has_none(self, kind: type[Record]) -> bool:
        """Whether it is sure, without a key, that there is no record of this kind."""
        with contextlib.suppress(OSError):
            return not (self._url or any(store.names(kind.folder) for store in self.local))
        return False

    def recent(self, kind: type[R], limit: int | None, *, remote: bool = True) -> list[R]:
        """Returns the most recently used records of a kind, for a miss to be compared with."""
        found: list[Stored[R]] = []
        for store in self.everywhere() if remote else self.local:
            asked = (store, kind.folder, limit)
            listing = self._recent.get(asked)
            if listing is None:
                with self.reading(store):
                    names = store.names(kind.folder).items()
                    newest = sorted(names, key=lambda each: -each[1].modified)[:limit]
                    listing = store.read_all(dict(newest))
            if listing and store not in self.local:  # a remote is read only once
                self._recent[asked] = listing
            found += listing.of(kind) if listing else ()
        return [each.record for each in sorted(found, key=lambda each: -each.info.modified)]

    def load(self, stored: Stored[R]) -> Files | None:
        """Returns a record's files, or None if they are damaged."""
        if near := self.fetch(stored):
            with self.reading(near.store, near.record.name):
                return near.files()
        return None

    def load_first(self, found: Iterable[Stored[R]]) -> tuple[R, Files] | None:
        for stored in found:
            if (files := self.load(stored)) is not None:
                return stored.record, files
        return None

    def fetch(self, stored: Stored[R]) -> Stored[R] | None:
        """Copies a remote's record into the root, if that takes it. Returns the one to read."""
        store, name = stored.store, stored.record.name
        homes = self._homes[name] = [store]
        if store in self.local:
            return stored
        if self.must_store:
            self.require_writable()
        with self.reading(store, name):
            with self._writing():
                if self.is_writable and not self.root.is_unknown(name):
                    stored = self.root.copy(stored)
                    homes.append(self._written(name))
            return stored
        return None

    def publish(self, record: R, files: Files | ReadBlob) -> Stored[R] | None:
        """Returns what was stored, or None if the root takes nothing."""
        if not callable(files):
            contents = {record.files[name].digest: data for name, data in files.items()}
            return self.publish(record, lambda blob: [contents[blob.digest]])
        record = self.with_free_id(record)
        self._homes.pop(record.name, None)
        if self.is_writable:
            with self._writing():
                stored = self.root.publish(record, files)
                self._homes[record.name] = [self._written(record.name)]
                return stored
        return None

    def push(self, records: Sequence[Record]) -> bool:
        """With GRAPH_CACHE_PUSH, sends these to the remote. Returns whether they have arrived."""
        if not (self.pushes and records):
            return False
        for remote in self.remote():
            try:
                for stored in transfer.with_prerequisites(records, self.local):
                    name = stored.record.name
                    there = remote.read_all({name: FileInfo(0)}).whole()
                    is_sound = there.records and (remote, name) not in self._rejected
                    if not (is_sound or there.failed(UnknownFormatError)):
                        remote.copy(stored)
                        self._rejected.discard((remote, name))
                return True
            except RemoteError as error:
                self._report(remote, "", error)
            except (*FAULTS, OSError) as error:
                warn_once(f"not pushing what was built: {error}")
        if self.must_store:
            raise CacheError(
                "what was built is stored here, but not pushed; run `graph-cache push`"
            )
        return False

    def read_back(self, stored: Stored[R]) -> tuple[R, Files] | None:
        with self.reading(self.root, stored.record.name):
            return self.load_first([self.root.read(stored.record.name, stored.info)])
        return None

    def with_free_id(self, record: R) -> R:
        """Gives an entry another id where a document that has to stay has taken its own."""
        while self.is_writable and isinstance(record, Entry) and self.root.is_unknown(record.name):
            record = record.model_copy(update={"id": digest(record.id)})
        return record

    def building(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Lets one process build while the others wait, and then hit."""
        if self.must_store:
            self.require_writable()  # now, and not after minutes of compiling
        if not self.is_writable:
            return contextlib.nullcontext()
        waiting = "waiting for another process that is building these graphs"
        return self.folder.lock(f"locks/{name}.lock", _BUILD_PATIENCE, waiting)

    def takes_writes(self) -> bool:
        with contextlib.suppress(OSError):
            if self.is_writable:
                self.folder.try_writing()
                return True
        return False

    def require_writable(self) -> None:
        if reason := self.folder.why_unusable():
            raise CacheError(f"cannot store graphs: {reason}")
        with self._writing():
            self.folder.try_writing()

    def mark_used(self, record: Record, user: object = None) -> None:
        """Tells `prune` that a record was used just now, and is in use while `user` lives."""
        for home in self._homes.get(record.name, ()):
            if user is not None and isinstance(home.storage, LocalStorage):
                locks.mark_in_use(home.storage.root / record.name, user)
            self._touch(home, record)

    def touch(self, stored: Stored[Any]) -> None:
        """Tells `prune` that a record was used just now."""
        self._touch(stored.store, stored.record)

    def add_aliases(self, entries: Iterable[Entry], model: str) -> None:
        """Notes that these entries of the root have served a model. It gives up silently."""
        added, label = [], harmless.label(model)
        for entry in entries if self.is_writable else ():
            if entry.model != label and self.root in self._homes.get(entry.name, ()):
                alias = Alias.of(entry, model)
                with contextlib.suppress(OSError):
                    if self.root.exists(alias.name):
                        self.folder.touch(alias.name)
                    else:
                        self.root.write_document(alias.name, alias.encode())
                        added.append(alias)
        self.push(added)

    def count_use(self, model: str, hits: int = 0, misses: int = 0, seconds: float = 0) -> None:
        """Adds to a model's statistics. It gives up silently where the root is full or busy."""
        if not (self.is_writable and os.path.isdir(self.folder.root)):
            return
        key = digest(harmless.label(model))  # as the entries have it
        with contextlib.suppress(OSError), self.folder.lock(f"locks/{digest('usage')}.lock", 1):
            usage = Usage(key=key, id=key, hits=hits, misses=misses, seconds_saved=seconds)
            for so_far in self.root.find(Usage, key).of(Usage):
                usage = usage.plus(so_far.record)
            self.root.write_document(usage.name, usage.encode())

    def apply_size_limit(self) -> None:
        """Call it once what was published or fetched is marked as in use."""
        limit = from_variable("max_cache_size")
        if self._has_grown and self.is_writable and limit is not None:
            self._has_grown = False
            try:
                prune.to_size(self.root, limit)
            except OSError as error:
                warn_once(f"cannot prune the graph cache {self.folder.root}: {error.strerror}")

    def reject(self, record: Record, reason: str) -> None:
        """This start does not find the record again. It stays until `quarantine_rejected`."""
        self._reject(self._homes.get(record.name, []), record.name, reason)

    def quarantine_rejected(self) -> None:
        for store, name in self._rejected:
            if store is self.root:
                self.quarantine(name)

    def quarantine(self, name: str) -> None:
        """Moves a record of the root to where no start finds it, and `prune` removes it."""
        if self.is_writable and not self.root.is_unknown(name):
            with contextlib.suppress(OSError):
                self.folder.move(name, f"damaged/{layout.id_of(name)}.json")

    @contextlib.contextmanager
    def reading(self, store: Store | None, name: str = "") -> Iterator[None]:
        """Turns a fault of a store, or of its record `name`, into a warning."""
        try:
            yield
        except (*FAULTS, RemoteError, OSError) as error:
            self._report(store, name, error)

    @functools.cached_property
    def _remote(self) -> Store | None:
        timeout, key = from_variable("remote_timeout"), from_variable("signing_key")
        with self.reading(None):
            storage = RemoteStorage(str(self._url), _REMOTE_TIMEOUT if timeout is None else timeout)
            storage.require_no_cache()
            if not key:
                storage.require_trusted()
            return Store(storage, key)
        return None

    def _sound(self, kind: type[R], store: Store, listing: Listing) -> list[Stored[R]]:
        for name, fault in listing.faults.items():
            self._report(store, name, fault)
        return [e for e in listing.of(kind) if (store, e.record.name) not in self._rejected]

    def _touch(self, store: Store, record: Record) -> None:
        if self.is_writable and store is self.root:
            with contextlib.suppress(OSError):
                self.folder.touch(record.name)

    def _report(self, store: Store | None, name: str, error: Exception) -> None:
        where = store and store.storage.location
        if store is None or isinstance(error, RemoteError):
            _unreachable.add(str(self._url))
            warn_once(f"going on without the remote cache: {error}")
        elif isinstance(error, FileNotFoundError):
            pass
        elif isinstance(error, OSError):
            warn_once(f"cannot read the graph cache {where}: {error.strerror}")
        elif store not in self.local:
            self._rejected.add((store, name))
            warn_once(f"refusing {layout.id_of(name)[:12]} from the remote cache: {error}")
        elif isinstance(error, UnknownFormatError):
            if noun := _noun(name):
                warn_once(f"leaving a {noun} alone: {error}")
        # A record that is gone was not damaged, but pruned while its objects were being read.
        elif (store, name) not in self._rejected and os.path.lexists(f"{where}/{name}"):
            self._reject([store], name, str(error))
            if store is self.root:
                self.quarantine(name)

    def _reject(self, stores: Sequence[Store], name: str, reason: str) -> None:
        self._rejected.update((store, name) for store in stores)
        if name.startswith(Entry.folder):
            count("damaged")
        if noun := _noun(name):
            short = layout.id_of(name)[:12]
            logger.warning("%s %s is damaged and must be rebuilt: %s", noun, short, reason)

    def _written(self, name: str) -> Store:
        self._rejected.discard((self.root, name))
        self._has_grown = True
        return self.root

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            what = f"cannot write to the graph cache {self.folder.root} ({error.strerror})"
            if self.must_store:
                raise CacheError(f"{what}; make room or choose another folder") from error
            self.is_writable = False
            warn_once(
                f"{what}; serving from memory, and the next start compiles again. "
                "Make room or choose another folder"
            )


def _noun(name: str) -> str | None:
    return next(kind.noun for kind in KINDS if name.startswith(f"{kind.folder}/"))


def _is_usable(folder: LocalStorage) -> bool:
    if reason := folder.why_unusable():
        warn_once(f"not using the graph cache: {reason}")
    return not reason
