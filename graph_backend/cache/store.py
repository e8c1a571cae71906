"""The cache as a start sees it. No fault in it stops the start: it warns, and reports a miss."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from graph_backend._counters import count
from graph_backend._errors import CacheError, DamagedError, NewerFormatError
from graph_backend._log import logger, warn_once
from graph_backend.cache import locks
from graph_backend.cache.key import GraphKey, digest
from graph_backend.cache.kv_plan import KVPlan
from graph_backend.cache.layout import Layout
from graph_backend.cache.manifest import Entry, Files, Manifest, PieceRecord
from graph_backend.config import GraphConfig


def distrust(root: Path) -> str | None:
    """Why code must not be loaded from this root, if it must not."""
    for folder in (root, *(root / name for name in ("entries", "objects", "pieces"))):
        with contextlib.suppress(OSError):
            if folder.stat().st_mode & stat.S_IWOTH:
                return (
                    f"any user can write to {folder}, and cache entries are code; "
                    "remove that right (chmod o-w) or choose another folder"
                )
    return None


class GraphStore:
    """`enabled=False` gives a store that holds nothing; `writable=False` one that only looks."""

    def __init__(self, root: Path, *, enabled: bool = True, writable: bool = True) -> None:
        self.layout = Layout(root)
        if enabled and (reason := distrust(root)):
            warn_once(f"not using the graph cache: {reason}")
            enabled = False
        self._enabled = enabled
        self.layouts = [self.layout] if enabled else []
        self._writable = enabled and writable
        self._rejected: set[Path] = set()

    @classmethod
    def of(cls, config: GraphConfig | None, *, writable: bool = True) -> "GraphStore":
        if config is None:
            return cls(Path(), enabled=False)
        return cls(config.cache_dir, enabled=config.use_cache, writable=writable)

    def manifests(self, key: GraphKey) -> Iterator[Manifest]:
        for path in self._files("entries", key.digest):
            if path not in self._rejected:
                with self._reading(path):
                    yield self.layout.read_manifest(path)

    def read(self, manifest: Manifest) -> Entry | None:
        path = self._path(manifest)
        with self._reading(path):
            blobs = manifest.blobs.items()
            return Entry(manifest, {name: self.layout.read_blob(blob) for name, blob in blobs})
        return None

    def piece(self, key: str) -> Files | None:
        """A piece that another entry has compiled. A bad one is just compiled again."""
        if self._enabled:
            with contextlib.suppress(OSError, CacheError):
                record = self.layout.read_document(self.layout.piece(key), PieceRecord)
                if record.key == key:
                    files = record.files.items()
                    return {name: self.layout.read_blob(blob) for name, blob in files}
        return None

    def plans(self, scope: str) -> list[KVPlan]:
        found = []
        for path in self._files("plans", scope):
            try:
                found.append(self.layout.read_document(path, KVPlan))
            except (OSError, CacheError) as error:
                warn_once(f"ignoring a KV-cache plan in {self.layout.root}: {error}")
        return [plan for plan in found if plan.scope == scope]

    def building(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Lets one process build while the others wait, and then hit."""
        if not self._writable:
            return contextlib.nullcontext()
        waiting = "waiting for another process that is building these graphs"
        return locks.exclusive(
            self.layout, self.layout.build_lock(name), locks.BUILD_PATIENCE, waiting
        )

    def publish(self, entry: Entry) -> Manifest | None:
        """Store the files, then the manifest that makes them an entry. None if that failed."""
        manifest = entry.manifest
        while self._is_newer(self._path(manifest)):
            manifest = manifest.model_copy(update={"id": digest(manifest.id)})
        if self._writable:
            with self._writing():
                write_entry(self.layout, Entry(manifest, entry.contents))
                self._rejected.discard(self._path(manifest))
                return manifest
        return None

    def record(self, plan: KVPlan) -> None:
        path = self.layout.plan(plan.scope, plan.id)
        if self._writable and plan.id not in {known.id for known in self.plans(plan.scope)}:
            with self._writing():
                if not self._is_newer(path):
                    self.layout.write(path, plan.encode())

    def mark_used(self, manifest: Manifest, user: object) -> None:
        """Tell `prune` that the entry was used just now, and is in use while `user` lives."""
        if self._writable:
            locks.mark_in_use(self._path(manifest), user)
            with contextlib.suppress(OSError):
                os.utime(self._path(manifest))

    def set_aside(self, manifest: Manifest, reason: str) -> None:
        self._set_aside(self._path(manifest), reason)

    def _set_aside(self, path: Path, reason: str) -> None:
        count("damaged")
        self._rejected.add(path)
        logger.warning("cache entry %s is damaged and must be rebuilt: %s", path.stem[:12], reason)
        if self._writable:
            with contextlib.suppress(OSError):
                self.layout.make_folder(self.layout.damaged(path.stem).parent)
                os.replace(path, self.layout.damaged(path.stem))

    def _path(self, manifest: Manifest) -> Path:
        return self.layout.manifest(manifest.key, manifest.id)

    def _files(self, folder: str, below: str) -> list[Path]:
        try:
            return self.layout.files(folder, below) if self._enabled else []
        except OSError as error:
            warn_once(f"cannot read the graph cache {self.layout.root}: {error.strerror}")
            return []

    def _is_newer(self, path: Path) -> bool:
        try:
            self.layout.read_document(path, Manifest)
        except (OSError, CacheError) as error:
            return isinstance(error, NewerFormatError)
        return False

    @contextlib.contextmanager
    def _reading(self, manifest: Path) -> Iterator[None]:
        try:
            yield
        except NewerFormatError as error:
            warn_once(f"leaving a cache entry alone: {error}")
        except DamagedError as error:
            if manifest.exists():  # otherwise it was pruned just now
                self._set_aside(manifest, str(error))
        except FileNotFoundError:
            pass
        except OSError as error:
            warn_once(f"cannot read the graph cache {self.layout.root}: {error.strerror}")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with locks.exclusive(self.layout, self.layout.store_lock, locks.STORE_PATIENCE):
                yield
        except OSError as error:
            self._writable = False
            warn_once(
                f"cannot write to the graph cache {self.layout.root} ({error.strerror}); serving "
                "from memory, and the next start compiles again. Make room or choose another folder"
            )


def write_entry(layout: Layout, entry: Entry) -> None:
    """The caller holds the store's lock, so that `prune` does not take the files for orphans."""
    manifest = entry.manifest
    for name, blob in manifest.blobs.items():
        try:
            layout.read_blob(blob)
        except (OSError, DamagedError):
            layout.write(layout.blob(name), entry.contents[name])
    for piece in manifest.pieces:
        layout.write(layout.piece(piece.key), piece.encode())
    layout.write(layout.manifest(manifest.key, manifest.id), manifest.encode())
