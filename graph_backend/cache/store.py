"""The cache as a start sees it. No fault in it stops the start: it warns, and reports a miss."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from typing_extensions import Self

from graph_backend._counters import count
from graph_backend._errors import CacheError, DamagedError, UnknownFormatError
from graph_backend._log import logger, warn_once
from graph_backend.cache import locks, prune, usage
from graph_backend.cache.key import GraphKey, digest
from graph_backend.cache.kv_plan import KVPlan
from graph_backend.cache.layout import Layout
from graph_backend.cache.manifest import AnyManifest, Entry, Files, Manifest, PieceRecord
from graph_backend.cache.shipping.fallback import Fallback
from graph_backend.settings import Settings, from_variable


class GraphStore:
    """A writable root, over read-only layers, over a remote.

    `enabled=False` gives a store that holds nothing; `writable=False` one that only looks.
    With `must_store`, a root that takes nothing is an error.
    """

    def __init__(
        self,
        root: Path,
        layers: Sequence[Path] = (),
        remote: Fallback | None = None,
        max_size: int | None = None,
        *,
        enabled: bool = True,
        writable: bool = True,
        must_store: bool = False,
    ) -> None:
        layouts = [Layout(folder, checks_owners=True) for folder in (root, *layers)]
        self.layout = layouts[0]
        self.layouts = list(filter(_is_trusted, layouts)) if enabled else []
        self.is_writable = writable and self.layout in self.layouts
        self.remote, self._max_size = remote if enabled else None, max_size
        self.must_store = must_store
        self._rejected: set[Path] = set()
        self._homes: dict[str, Layout] = {}  # of the entries that were handed out, by id
        self._fetched: set[str] = set()

    @classmethod
    def of(cls, settings: Settings, *, writable: bool = True) -> Self:
        if not (settings.graph_mode and settings.use_cache):
            return cls(Path(), enabled=False)
        remote = None
        if url := from_variable("remote"):
            remote = Fallback(url, from_variable("remote_timeout"), from_variable("signing_key"))
        root = settings.cache_dir
        layers = [layer for layer in from_variable("readonly_dirs") if layer != root]
        for layer in layers:
            if not os.path.isdir(layer):
                warn_once(f"GRAPH_CACHE_READONLY_DIRS names {layer}, which is no folder")
        max_size = from_variable("max_cache_size")
        return cls(
            root, layers, remote, max_size, writable=writable, must_store=settings.must_store
        )

    @property
    def fetched(self) -> int:
        return len(self._fetched)

    def find(self, key: GraphKey, is_wanted: Callable[[Manifest], bool]) -> Entry | None:
        return self._find_entry(key.digest, is_wanted)

    def fetch(self, key: GraphKey, is_wanted: Callable[[Manifest], bool]) -> Entry | None:
        """From the remote, and into the root. Each entry only once, since it may be a bad one."""
        return self._fetch_entry(key.digest, is_wanted)

    def entry(self, key: str, entry_id: str) -> Entry | None:
        """From wherever it is."""

        def is_wanted(manifest: Manifest) -> bool:
            return manifest.id == entry_id

        return self._find_entry(key, is_wanted) or self._fetch_entry(key, is_wanted)

    def _find_entry(self, key: str, is_wanted: Callable[[Manifest], bool]) -> Entry | None:
        for layout, path in self._files("entries", key):
            if path not in self._rejected:
                with self._reading(layout, path):
                    manifest = layout.read_manifest(path)
                    if isinstance(manifest, Manifest) and is_wanted(manifest):
                        self._homes[manifest.id] = layout
                        return layout.read_entry(manifest)
        return None

    def _fetch_entry(self, key: str, is_wanted: Callable[[Manifest], bool]) -> Entry | None:
        entry = self.remote and self.remote.entry(
            key, lambda manifest: manifest.id not in self._fetched and is_wanted(manifest)
        )
        if not entry:
            return None
        self._fetched.add(entry.manifest.id)
        if self.must_store:
            self.require_writable()
        return self.publish(entry)

    def piece(self, key: str) -> Files | None:
        """A piece that another entry has compiled. A bad one is just compiled again."""
        for layout in self.layouts:
            with contextlib.suppress(OSError, CacheError):
                record = layout.read_document(layout.piece(key), PieceRecord)
                if record.key == key:
                    return {name: layout.read_blob(blob) for name, blob in record.files.items()}
        return None

    def remote_plans(self, scope: str) -> list[KVPlan]:
        return self.remote.plans(scope) if self.remote else []

    def building(self, name: str) -> contextlib.AbstractContextManager[None]:
        """Lets one process build while the others wait, and then hit."""
        if self.must_store:
            self.require_writable()  # now, and not after minutes of compiling
        if not self.is_writable:
            return contextlib.nullcontext()
        waiting = "waiting for another process that is building these graphs"
        lock = self.layout.build_lock(name)
        return locks.exclusive(self.layout, lock, locks.BUILD_PATIENCE, waiting)

    def publish(self, entry: Entry) -> Entry:
        """Store the files, then the manifest. Returns what was read back, if that worked."""
        manifest = entry.manifest
        manifest = manifest.model_copy(update={"id": self._free_id(manifest.key, manifest.id)})
        self._homes.pop(manifest.id, None)
        if self.is_writable:
            with self._writing():
                self.layout.write_entry(Entry(manifest, entry.contents))
                self._rejected.discard(path := self._path(manifest))
                self._homes[manifest.id] = self.layout
                with self._reading(self.layout, path):
                    return self.layout.read_entry(self.layout.read_document(path, Manifest))
        return entry

    def record(self, plan: KVPlan) -> None:
        path = self.layout.plan(plan.scope, plan.id)
        if self.is_writable and plan.id not in {known.id for known in self.plans(plan.scope)}:
            with self._writing():
                self.layout.write(path, plan.encode())

    def note(self, model: str, used: usage.Usage) -> None:
        if self.is_writable and os.path.isdir(self.layout.root):
            usage.add(self.layout, model, used)

    def apply_size_limit(self) -> None:
        if self.is_writable and self._max_size is not None:
            try:
                prune.to_size(self.layout, self._max_size)
            except OSError as error:
                warn_once(f"cannot prune the graph cache {self.layout.root}: {error.strerror}")

    def mark_used(self, manifest: AnyManifest, user: object) -> None:
        """Tell `prune` that the entry was used just now, and is in use while `user` lives."""
        home = self._homes.get(manifest.id, self.layout)
        if home in self.layouts:
            locks.mark_in_use(home.manifest(manifest.key, manifest.id), user)
        if self.is_writable and home == self.layout:
            with contextlib.suppress(OSError):
                os.utime(self._path(manifest))

    def reject(self, manifest: Manifest, reason: str) -> None:
        """Do not find this entry again. It stays on disk until `set_aside_rejected`."""
        home = self._homes.get(manifest.id, self.layout)
        self._reject(home.manifest(manifest.key, manifest.id), reason)

    def set_aside_rejected(self) -> None:
        for path in self._rejected:
            self._set_aside(path)

    def _reject(self, path: Path, reason: str) -> None:
        count("damaged")
        self._rejected.add(path)
        logger.warning("cache entry %s is damaged and must be rebuilt: %s", path.stem[:12], reason)

    def _set_aside(self, path: Path) -> None:
        is_in_root = path.parents[2] == self.layout.root
        if self.is_writable and is_in_root and not self.layout.is_unknown(path):
            with contextlib.suppress(OSError):
                self.layout.make_folder(self.layout.damaged(path.stem).parent)
                os.replace(path, self.layout.damaged(path.stem))

    def plans(self, scope: str) -> list[KVPlan]:
        found = []
        for layout, path in self._files("plans", scope):
            try:
                found.append(layout.read_document(path, KVPlan))
            except FileNotFoundError:
                continue  # pruned just now
            except (OSError, CacheError) as error:
                warn_once(f"ignoring a KV-cache plan in {layout.root}: {error}")
        return [plan for plan in found if plan.scope == scope]

    def require_writable(self) -> None:
        if reason := self.layout.distrust():
            raise CacheError(f"cannot store graphs: {reason}")
        with self._writing():
            self.layout.try_writing()

    def _path(self, manifest: AnyManifest) -> Path:
        return self.layout.manifest(manifest.key, manifest.id)

    def _files(self, folder: str, *below: str) -> Iterator[tuple[Layout, Path]]:
        for layout in self.layouts:
            with self._reading(layout, layout.root):
                yield from [(layout, path) for path in layout.files(folder, *below)]

    def _free_id(self, key: str, entry_id: str) -> str:
        """Another id, where a manifest that has to stay has taken this one."""
        while self.is_writable and self.layout.is_unknown(self.layout.manifest(key, entry_id)):
            entry_id = digest(entry_id)
        return entry_id

    @contextlib.contextmanager
    def _reading(self, layout: Layout, manifest: Path) -> Iterator[None]:
        try:
            yield
        except UnknownFormatError as error:
            warn_once(f"leaving a cache entry alone: {error}")
        except DamagedError as error:
            if manifest.exists():  # otherwise it was pruned just now
                self._reject(manifest, str(error))
                self._set_aside(manifest)
        except FileNotFoundError:
            pass
        except OSError as error:
            warn_once(f"cannot read the graph cache {layout.root}: {error.strerror}")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with locks.for_writing(self.layout):
                yield
        except OSError as error:
            if self.must_store:
                raise CacheError(
                    f"cannot write to the graph cache {self.layout.root} ({error.strerror}); "
                    "make room or choose another folder"
                ) from error
            self.is_writable = False
            warn_once(
                f"cannot write to the graph cache {self.layout.root} ({error.strerror}); serving "
                "from memory, and the next start compiles again. Make room or choose another folder"
            )


def _is_trusted(layout: Layout) -> bool:
    if reason := layout.distrust():
        warn_once(f"not using the graph cache: {reason}")
    return not reason
