"""The cache's entries for an engine's compile folders."""

import contextlib
import faulthandler
import functools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from graph_backend._errors import CacheError, DamagedError
from graph_backend._log import logger, warn_once
from graph_backend.cache import locks
from graph_backend.cache.blame import Failure
from graph_backend.cache.document import Digest, Document
from graph_backend.cache.folder import LOCAL_THREADS, REMOTE_THREADS, Folder
from graph_backend.cache.key import GraphKey, digest, digest_json
from graph_backend.cache.layout import Layout, ReadBlob
from graph_backend.cache.manifest import Blob, FolderManifest
from graph_backend.cache.store import GraphStore

MAX_FILES = 30_000  # so that a manifest, signed, stays within a document's limit
_KV_PLANS_KEPT = 8
_FAILURES_BEFORE_DOUBT = 2


class StartLog(Document):
    """The keys that a start has restored. A crash adds its traceback on the lines below.

    For a key that the start went without, it has the name of that key's `Failures`.
    """

    keys: list[Digest]


class Failures(Document):
    """How often an engine has failed on a key's files, with nothing to show that they caused it."""

    key: Digest
    count: int = 0
    in_service: bool = False  # it failed after a start, so a start that works does not clear them
    unrelated: tuple[Digest, ...] = ()  # the ids of failures that also came without the files


@dataclass(frozen=True)
class Provenance:
    """What an entry says of the start that filled its folder."""

    model: str
    compiler: str
    compile_seconds: float = 0
    kv_plan: str | None = None
    built_with: Sequence[str] = ()


class FolderStore(GraphStore):
    """A start extends the entry that it restored, so the one with the most files is the best."""

    @functools.cached_property
    def _failures(self) -> dict[str, Failures]:
        """As they were when each key was restored, so that replicas which fail count as one."""
        return {}

    @functools.cached_property
    def left_out(self) -> set[str]:
        """The keys that this start goes without, to learn whether their files are to blame."""
        return set()

    def restore(
        self, key: GraphKey, folder: Folder, *, may_compile: bool = True
    ) -> FolderManifest | None:
        self._judge_crashes()
        failures = self._failures[key.digest] = self._read_failures(key.digest)
        if failures.count >= _FAILURES_BEFORE_DOUBT and may_compile and self.is_writable:
            logger.warning(
                "the engine has failed twice on the restored %s, so this start compiles without "
                "them; they are kept if it fails too",
                folder.spec.kind,
            )
            self.left_out.add(key.digest)
            return None
        is_suspect = os.path.exists(self.layout.damaged(key.digest))
        for layout in self.layouts:
            is_usable = layout == self.layout or not is_suspect
            if is_usable and (manifest := self._restore_from(layout, key, folder)):
                return manifest
        if self.remote is None or is_suspect:
            return None
        with self.building(digest(folder.spec.kind)):  # ranks share objects: fetch each once
            return self._restore_from(self.layout, key, folder) or self._fetch(key, folder)

    def save(
        self, key: GraphKey, folder: Folder, by: Provenance, extends: FolderManifest | None
    ) -> FolderManifest | None:
        """The entry that now stands for the folder: a new one, or `extends`."""
        files = folder.files()
        if len(files) > MAX_FILES:
            warn_once(f"not storing {folder.spec.kind}: it has more than {MAX_FILES} files")
            return extends
        plans = [*filter(None, [by.kv_plan]), *(extends.kv_plans if extends else ())]
        plans = list(dict.fromkeys(plans))[:_KV_PLANS_KEPT]
        contents = {name: [file.digest, file.executable] for name, file in files.items()}
        # What `warm` stores must be found under the model's name, by `push --model`.
        model = extends.model if extends and not self.must_store else by.model
        entry_id = digest_json([key.digest, model, contents, sorted(plans), sorted(by.built_with)])
        entry_id = self._free_id(key.digest, entry_id)
        if not self.is_writable or (extends and extends.id == entry_id):
            return extends
        manifest = FolderManifest(
            kind=folder.spec.kind,
            id=entry_id,
            key=key.digest,
            model=model,
            batch_size=0,
            compiler=by.compiler,
            created=time.time(),
            compile_seconds=max(by.compile_seconds, extends.compile_seconds if extends else 0),
            kv_plan=plans[0] if plans else None,
            ingredients=dict(key.ingredients),
            files=files,
            built_with=sorted(by.built_with),
            earlier_kv_plans=plans[1:],
        )
        if not self._write(manifest, folder):
            return extends
        if extends and extends.model == manifest.model and extends.files.keys() <= files.keys():
            with contextlib.suppress(OSError):
                self.layout.manifest(extends.key, extends.id).unlink()
        return manifest

    def set_aside(self, keys: Sequence[str], reason: str) -> None:
        """Their entries in the root, and for later starts those in the layers and the remote."""
        if not self.is_writable:
            logger.warning(
                "the engine failed on restored files (%s), and a read-only cache cannot set them "
                "aside; if it fails again, start with use_cached_npu_graph off",
                reason,
            )
            return
        logger.warning("the engine failed on restored files (%s); they are set aside", reason)
        for key in keys:
            self._write_failures(Failures(key=key))
            with contextlib.suppress(OSError):
                for path in self.layout.files("entries", key):
                    self._set_aside(path)
                self.layout.write(self.layout.damaged(key), StartLog(keys=[key]).encode())

    def note_failure(
        self, keys: Sequence[str], failure: Failure, *, in_service: bool = False
    ) -> None:
        """For one that may or may not come from the files of these keys. They stay."""
        for key in keys:
            self._count(self._failures.get(key) or self._read_failures(key), failure, in_service)
        if keys and not self.is_writable:
            logger.warning(
                "if the engine keeps failing, its restored files may be the cause, and a read-only "
                "cache cannot find that out; try a start with use_cached_npu_graph off"
            )
        while self.left_out:
            self._write_failures(Failures(key=self.left_out.pop(), unrelated=(failure.id,)))

    def note_success(self) -> None:
        """The start has worked, which clears the files that it used and convicts the others."""
        for key, failures in self._failures.items():
            if (failures.count or failures.unrelated) and not failures.in_service:
                self._write_failures(Failures(key=key))
        if self.left_out:
            self.set_aside(sorted(self.left_out), "twice, and it started without them")
        self._failures.clear()
        self.left_out.clear()

    @contextlib.contextmanager
    def noting_crashes(self, keys: Sequence[str]) -> Iterator[None]:
        """Tells the next start of a fatal signal. Being killed is no fault of the files."""
        keys = [*keys, *map(_name_of_failures, self.left_out)]
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                if self.is_writable and keys:
                    path = self.layout.start_log()
                    self.layout.write(path, StartLog(keys=list(keys)).encode() + b"\n")
                    stack.callback(path.unlink, missing_ok=True)
                    log = stack.enter_context(path.open("a"))
                    locks.mark_in_use(path, log)
                    if faulthandler.is_enabled():
                        stack.callback(faulthandler.enable, 2)
                    else:
                        stack.callback(faulthandler.disable)
                    faulthandler.enable(log)
            yield

    def _judge_crashes(self) -> None:
        for layout, path in self._files("starts"):
            if self.is_writable and layout == self.layout:
                with contextlib.suppress(OSError, CacheError):
                    head, _, traceback = path.read_bytes().partition(b"\n")
                    keys = StartLog.decode(head).keys
                    if traceback or not locks.in_use(path):
                        path.unlink()  # first, so that only one of several ranks goes on
                    if traceback:
                        self._judge_crash(
                            keys, Failure.of_crash(traceback.decode(errors="replace"))
                        )

    def _judge_crash(self, keys: Sequence[str], crash: Failure) -> None:
        if guilty := [key for key in keys if self._has_run(key, crash)]:
            return self.set_aside(guilty, crash.reason)
        for key in keys:
            try:
                left_out = self.layout.read_document(self.layout.damaged(key), Failures).key
            except (OSError, CacheError):
                self._count(self._read_failures(key), crash, in_service=False)
            else:
                self._write_failures(Failures(key=left_out, unrelated=(crash.id,)))

    def _has_run(self, key: str, crash: Failure) -> bool:
        for layout, path in self._files("entries", key):
            with contextlib.suppress(OSError, CacheError):
                found = layout.read_manifest(path)
                if isinstance(found, FolderManifest) and crash.ran(found.files, layout.stream_blob):
                    return True
        return False

    def _count(self, so_far: Failures, failure: Failure, in_service: bool) -> None:
        if failure.id not in so_far.unrelated:
            more = {"count": so_far.count + 1, "in_service": in_service}
            self._write_failures(so_far.model_copy(update=more))

    def _read_failures(self, key: str) -> Failures:
        with contextlib.suppress(OSError, CacheError):
            return self.layout.read_document(self.layout.damaged(_name_of_failures(key)), Failures)
        return Failures(key=key)

    def _write_failures(self, failures: Failures) -> None:
        path = self.layout.damaged(_name_of_failures(failures.key))
        with contextlib.suppress(OSError):
            if self.is_writable and (failures.count or failures.unrelated):
                self.layout.write(path, failures.encode())
            elif self.is_writable:
                path.unlink()

    def _restore_from(self, layout: Layout, key: GraphKey, folder: Folder) -> FolderManifest | None:
        found: dict[Path, FolderManifest] = {}
        for home, path in self._files("entries", key.digest):
            if home == layout and path not in self._rejected:
                with self._reading(layout, path):
                    manifest = layout.read_manifest(path)
                    if isinstance(manifest, FolderManifest):
                        found[path] = manifest
        for path in sorted(found, key=lambda path: _merit(found[path]), reverse=True):
            with self._reading(layout, path):
                if self._fill(folder, found[path], layout.stream_blob, LOCAL_THREADS):
                    self._homes[found[path].id] = layout
                    self.mark_used(found[path], folder)
                    return found[path]
        return None

    def _fetch(self, key: GraphKey, folder: Folder) -> FolderManifest | None:
        assert self.remote
        found = self.remote.folders(key.digest)
        for manifest, fetch in sorted(found, key=lambda each: _merit(each[0]), reverse=True):

            def read(blob: Blob, fetch: ReadBlob = fetch) -> Iterator[bytes]:
                is_here = self.layout in self.layouts and self.layout.has_blob(blob)
                yield from self.layout.stream_blob(blob) if is_here else fetch(blob)

            with self.remote.tolerating(manifest.id):
                if self._fill(folder, manifest, read, REMOTE_THREADS):
                    self._write(manifest, folder)
                    return manifest
        return None

    def _fill(self, folder: Folder, manifest: FolderManifest, read: ReadBlob, threads: int) -> bool:
        try:
            folder.fill(manifest.files, read, threads)
        except OSError as error:
            warn_once(
                f"cannot restore {manifest.kind} to {folder.path} ({error.strerror}), so the "
                "engine compiles; check the cache's permissions, and that TMPDIR has room"
            )
            return False
        return True

    def _write(self, manifest: FolderManifest, folder: Folder) -> bool:
        if not self.is_writable:
            return False
        try:
            with self._writing():
                self.layout.write_manifest(manifest, folder.reader(manifest.files))
                self._homes[manifest.id] = self.layout
                self.mark_used(manifest, folder)
        except DamagedError as error:
            warn_once(f"not storing {manifest.kind}, which changed meanwhile: {error}")
            return False
        return self.is_writable


def _name_of_failures(key: str) -> str:
    return digest_json(["failures", key])


def _merit(manifest: FolderManifest) -> tuple[int, float]:
    return len(manifest.files), manifest.created
