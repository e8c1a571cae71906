"""Filling a folder from its entry, and storing the folder as one."""

import contextlib
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from graph_backend._errors import DamagedError
from graph_backend._log import warn_once
from graph_backend.cache.key import GraphKey, digest, digest_json
from graph_backend.cache.kinds.alias import Alias
from graph_backend.cache.kinds.folder import FolderRecord
from graph_backend.cache.layered import Cache
from graph_backend.cache.store import Store, Stored
from graph_backend.folders.failures import FailureLog
from graph_backend.folders.folder import Folder

MAX_FILES = 30_000  # so that a record, signed, stays within a document's limit
_KV_PLANS_KEPT = 8
_LOCAL_THREADS = 2  # more only wait for each other's Python


@dataclass(frozen=True)
class Provenance:
    """What an entry says of the start that filled its folder."""

    model: str
    compiler: str
    compile_seconds: float = 0
    kv_plan: str | None = None
    built_with: Sequence[str] = ()
    kernel_keys: Sequence[str] = ()
    settings: Mapping[str, str] = field(default_factory=dict)


class Folders:
    """One start's use of the cache for an engine's folders."""

    def __init__(self, cache: Cache) -> None:
        self.cache, self.failures = cache, FailureLog(cache)

    def restore(
        self, key: GraphKey, folder: Folder, *, may_compile: bool = True
    ) -> FolderRecord | None:
        """Fills the folder from the first of the root, the layers and the remote that can."""
        cache = self.cache
        if self.failures.goes_without(key.digest, folder.spec.kind, may_compile=may_compile):
            return None
        if self.failures.was_set_aside(key.digest):  # only what was built here since is trusted
            return self._restore(key, folder, (s for s in cache.local if s is cache.root))
        if (record := self._restore(key, folder, cache.local)) or not cache.has_remote:
            return record
        with cache.building(digest(folder.spec.kind)):  # ranks share objects: fetch each once
            return self._restore(key, folder, cache.everywhere())

    def save(
        self, key: GraphKey, folder: Folder, by: Provenance, extends: FolderRecord | None
    ) -> FolderRecord | None:
        """Returns the entry that now stands for the folder: a new one, or `extends`."""
        if entry := self._save(key, folder, by, extends):
            self.cache.add_aliases([entry], by.model)
        return entry

    def _save(
        self, key: GraphKey, folder: Folder, by: Provenance, extends: FolderRecord | None
    ) -> FolderRecord | None:
        cache, files, kind = self.cache, folder.files(), folder.spec.kind
        if len(files) > MAX_FILES:
            warn_once(f"not storing {kind}: it has more than {MAX_FILES} files")
            return extends
        plans = [*filter(None, [by.kv_plan]), *(extends.uses.values() if extends else ())]
        plans = list(dict.fromkeys(plans))[:_KV_PLANS_KEPT]
        contents = {name: [file.digest, file.executable] for name, file in files.items()}
        belonging = by.built_with, by.kernel_keys
        model = extends.model if extends else by.model
        record = FolderRecord(
            subkind=kind,
            key=key.digest,
            id=digest_json([key.digest, model, contents, *map(sorted, (plans, *belonging))]),
            model=model,
            compiler=by.compiler,
            created=time.time(),
            compile_seconds=max(by.compile_seconds, extends.compile_seconds if extends else 0),
            ingredients=dict(key.ingredients),
            settings=dict(by.settings),
            files=files,
            uses={f"kv_plan_{number}": plan for number, plan in enumerate(plans)},
            built_with=sorted(by.built_with),
            kernel_keys=sorted(by.kernel_keys),
        )
        record = cache.with_free_id(record)
        try:
            if (extends and extends.id == record.id) or not cache.publish(
                record, folder.reader(files)
            ):
                return extends
        except DamagedError as error:
            warn_once(f"not storing {kind}, which changed meanwhile: {error}")
            return extends
        cache.mark_used(record, folder)
        cache.push([record])
        if extends and extends.files.keys() <= files.keys():
            for alias in list(cache.find(Alias, key.digest, [cache.root])):
                cache.add_aliases([record], alias.record.model)
            with contextlib.suppress(OSError):
                cache.root.remove([extends.name])
        return record

    def _restore(
        self, key: GraphKey, folder: Folder, stores: Iterable[Store]
    ) -> FolderRecord | None:
        """A start extends the entry that it restored, so the one with most files is the best."""
        for store in stores:
            found = self.cache.find(FolderRecord, key.digest, [store])
            for stored in sorted(found, key=lambda s: (-len(s.record.files), -s.record.created)):
                if (near := self.cache.fetch(stored)) and self._fill(folder, near):
                    self.cache.mark_used(stored.record, folder)
                    return stored.record
        return None

    def _fill(self, folder: Folder, stored: Stored[FolderRecord]) -> bool:
        record, threads = stored.record, max(_LOCAL_THREADS, stored.store.storage.threads)
        with self.cache.reading(stored.store, record.name):
            try:
                folder.fill(record.files, stored.read, threads)
                return True
            except OSError as error:
                warn_once(
                    f"cannot restore {record.subkind} to {folder.path} ({error.strerror}), so the "
                    "engine compiles; check the cache's permissions, and that TMPDIR has room"
                )
        return False
