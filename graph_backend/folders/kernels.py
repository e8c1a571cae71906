"""A job's kernel folders: filled from the toolchain's sets, and published as the job adds to them.

`graph-cache run` and the vLLM plugin both use this. No fault in it stops the job.
"""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from graph_backend import _workspace
from graph_backend._errors import CacheError, UnknownToolchainError
from graph_backend._log import warn_once
from graph_backend.cache.explain import Explanation, differences, explain, reason_of
from graph_backend.cache.key import GraphKey, digest_json
from graph_backend.cache.kinds.kernels import KernelsRecord
from graph_backend.cache.layered import COMPARED_AT_A_MISS, Cache
from graph_backend.cache.storage import locks
from graph_backend.folders import finished
from graph_backend.folders.failures import FailureLog
from graph_backend.folders.kernel_set import KernelSet
from graph_backend.folders.table import TRITON_KERNELS, KernelSpec
from graph_backend.folders.toolchain import TRITON_VARIABLES, Toolchain

MANAGED = "GRAPH_CACHE_RUN_FOLDERS"  # `run` lists the kinds that it keeps, for the plugin to leave
_PATIENCE = 120
_ROOM_FOR_TRITON = 2**30  # on Ascend, its precompiled header takes nearly half of this


@dataclass(frozen=True)
class Published:
    kind: str
    kernels: int
    bytes: int
    pushed: int  # kernels, which an earlier job may have stored


class KernelFolder:
    """All jobs and ranks on this machine that have one toolchain and one cache share it.

    Its path is the same in each pod, since some releases of Triton put it in a launcher's key.
    """

    def __init__(
        self, cache: Cache, kernels: KernelSet, users: str, working: Path, *, is_ascend: bool
    ) -> None:
        self.set, self.spec, self._cache = kernels, kernels.spec, cache
        self._workspace = _workspace.SharedWorkspace(kernels.key.digest[:16], users)
        self.path = self._workspace.path / self.spec.kind
        self.path.mkdir(exist_ok=True)
        self._place = self.spec.place(self.path, working, is_ascend)
        self.restored: set[str] = set()
        self.built, self._is_disowned = 0, False

    def require_room(self, needed: int) -> None:
        if not self._workspace.can_run_code:
            raise OSError(errno.EACCES, "it is mounted noexec")
        if shutil.disk_usage(self.path).free < needed and not os.listdir(self.path):
            raise OSError(errno.ENOSPC, f"it has less than {needed >> 30} GiB free")

    def restore(self) -> None:
        with self._locked():
            present = finished.find(str(self.path), self.spec.pattern, self.spec.depth, ())
            self.set.restore(str(self.path), str(self._workspace.path), present)
            self.restored = set(self.set.kernels)
            self._place.offer()

    def publish(self, *, has_ended: bool) -> Published:
        """`has_ended` says that the job has ended well, and so has finished every file."""
        folder, scratch, cache = str(self.path), str(self._workspace.path), self._cache
        records: list[KernelsRecord] = []
        self._place.collect()
        if cache.is_writable and (new := self._finished(has_ended)) and not self._is_disowned:
            with self._locked():
                self.set.look(remote=cache.pushes)  # for what others have built too
                known = self.set.kernels
                new = {name: paths for name, paths in new.items() if name not in known}
                records = list(self.set.publish(folder, scratch, new))
        count = sum(len(record.kernels) for record in records)
        self.built += count
        size = sum(blob.size for record in records for blob in record.blobs)
        return Published(self.spec.kind, count, size, self._tidy())

    def _tidy(self) -> int:
        """Merges small records, and pushes. Returns how many kernels were sent."""
        if self.set.is_tidy:
            return 0
        with self._locked():
            self.set.look(remote=self._cache.pushes)
            self.set.merge(str(self._workspace.path))
            return self.set.push()

    def disown(self, *, empties: bool) -> None:
        """No later job joins it. With `empties`, it also loses the kernels that were restored."""
        self._is_disowned = True
        self._workspace.refuse_newcomers()
        found = finished.find(str(self.path), self.spec.pattern, self.spec.depth, ())
        for name in found.keys() & self.restored if empties else ():
            is_folder = (self.path / name).is_dir()
            for path in [name] if is_folder else found[name]:
                with contextlib.suppress(OSError):  # by renaming, so that none is seen half-gone
                    (self.path / path).rename(self._workspace.path / uuid.uuid4().hex)
        if empties:
            self.restored = set()  # what comes under these names now is the job's own

    def close(self) -> None:
        self._workspace.remove()
        with contextlib.suppress(OSError):
            self._place.withdraw()

    def _finished(self, has_ended: bool) -> dict[str, list[str]]:
        spec = self.spec

        def is_finished(paths: Sequence[str]) -> bool:
            with contextlib.suppress(OSError, ValueError):
                is_quiet = spec.has_known_end or has_ended or all(map(finished.is_quiet, paths))
                return is_quiet and all(map(finished.is_closed, paths)) and spec.is_whole(paths)
            return False

        found = finished.find(str(self.path), spec.pattern, spec.depth, self.set.kernels).items()
        return {n: paths for n, paths in found if is_finished([f"{self.path}/{p}" for p in paths])}

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        return locks.exclusive(self._workspace.path / "lock", _PATIENCE)


class KernelFolders:
    """All of one job's folders, by their kind."""

    def __init__(self, cache: Cache, toolchain: Toolchain) -> None:
        self._cache, self._toolchain = cache, toolchain
        self.folders: dict[str, KernelFolder] = {}
        self._disowned: list[KernelFolder] = []

    def open(self, wanted: Iterable[KernelSet], working: Path) -> None:
        """Makes a folder for each set. `working` is the folder in which the job runs."""
        _workspace.remove_abandoned()
        for kernels in wanted:
            spec = kernels.spec
            # Kernels must not pass from one cache's job to another's, or past a signature's check.
            users = digest_json([os.uname().nodename, self._cache.identity, kernels.stores])
            with self._using(spec.kind):
                folder = KernelFolder(
                    self._cache, kernels, users, working, is_ascend=self._toolchain.is_ascend
                )
                self.folders[spec.kind] = folder
                needs_room = spec == TRITON_KERNELS and self._toolchain.is_ascend
                folder.require_room(_ROOM_FOR_TRITON * needs_room)

    @property
    def variables(self) -> dict[str, str]:
        """Returns the variables that point the compilers at the folders."""
        folders = self.folders.values()
        found = {each.spec.variable: str(each.path) for each in folders if each.spec.variable}
        if TRITON_KERNELS.kind in self.folders:
            name = "TRITON_CACHE_AUTOTUNING"
            found[name] = self._toolchain.environment.get(name, "1")
        return found

    def restore(self) -> None:
        def restore(folder: KernelFolder) -> None:
            with self._using(folder.spec.kind):
                folder.restore()

        if self.folders and any(self._cache.remote()):  # each set then waits for its listing
            with ThreadPoolExecutor(len(self.folders)) as pool:
                list(pool.map(restore, list(self.folders.values())))
        else:
            list(map(restore, list(self.folders.values())))

    def publish(self, *, has_ended: bool = False) -> list[Published]:
        """Stores the kernels that have been finished since the last call."""
        published = []
        for folder in list(self.folders.values()):
            try:
                published.append(folder.publish(has_ended=has_ended))
            except OSError as error:
                self._warn(f"cannot store kernels from TMPDIR ({error.strerror}); make room there")
        self._cache.apply_size_limit()
        return [each for each in published if each.kernels or each.pushed]

    def explain(self, folder: KernelFolder, limit: int | None = COMPARED_AT_A_MISS) -> Explanation:
        return why_missed(self._cache, folder.set, limit)

    def leave_if_changed(self, other: Toolchain, *, is_starting: bool) -> None:
        """Gives up each folder for which a process of the job has another toolchain than ours.

        A process that `is_starting` has not used any kernel yet, and must not find ours.
        """
        for folder in (*self._disowned, *self.folders.values()):
            if not (reason := _difference(folder.set, other)):
                continue
            folder.disown(empties=is_starting)
            if self.folders.pop(folder.spec.kind, None):
                self._disowned.append(folder)
                warn_once(
                    f"the job has changed its toolchain ({reason}), so the kernels that this "
                    "affects are no longer shared; make that change before the job is started"
                )

    def close(self) -> None:
        for folder in (*self.folders.values(), *self._disowned):
            folder.close()
        self.folders, self._disowned = {}, []

    @contextlib.contextmanager
    def _using(self, kind: str) -> Iterator[None]:
        """A folder that cannot be used is removed, and its compiler keeps to its own."""
        try:
            yield
        except OSError as error:
            if folder := self.folders.pop(kind, None):
                folder.close()
            is_static = error.filename and "static_kernel_compile_outputs" in str(error.filename)
            where = "the working folder" if is_static else "TMPDIR"
            self._warn(
                f"cannot restore kernels to {where} ({error.strerror}), so the job compiles them; "
                "choose another folder"
            )

    def _warn(self, message: str) -> None:
        if self._cache.must_store:
            raise CacheError(message)
        warn_once(message)


def sets(cache: Cache, toolchain: Toolchain, specs: Iterable[KernelSpec]) -> list[KernelSet]:
    """Returns the set of each folder that the toolchain has, if that can be identified."""
    found, failures = [], FailureLog(cache)
    for spec in specs:
        try:
            if spec.applies_to(toolchain):
                key = _key(spec, toolchain)
                # After a failure on restored kernels, only what was built here since is trusted.
                is_doubted = failures.was_set_aside(key.digest)
                found.append(KernelSet(cache, spec, key, "root" if is_doubted else "all"))
        except (UnknownToolchainError, OSError) as error:
            message = f"kernels are not cached, since an upgrade would go unseen: {error}"
            if cache.must_store:
                raise CacheError(message) from error
            warn_once(message)
    return found


def kept_by_run(environment: Mapping[str, str]) -> list[str]:
    """Returns the kinds of folder that a `graph-cache run` above this process keeps."""
    return list(filter(None, environment.get(MANAGED, "").split(",")))


def why_missed(cache: Cache, kernels: KernelSet, limit: int | None) -> Explanation:
    recent = (each for each in cache.recent(KernelsRecord, limit) if each.id not in kernels.built)
    alike = [each for each in recent if each.subkind == kernels.spec.kind]
    return explain(kernels.key.ingredients, {}, alike)


def _key(spec: KernelSpec, toolchain: Toolchain) -> GraphKey:
    return GraphKey({"kind": spec.kind, **toolchain.ingredients(spec.toolchain)})


def _difference(kernels: KernelSet, other: Toolchain) -> str:
    """Libraries set many variables as they load, so only those known to go unkeyed count here."""
    try:
        found = differences(kernels.key.ingredients, _key(kernels.spec, other).ingredients)
    except (UnknownToolchainError, OSError) as error:
        return str(error)
    counts = {f"env:{name}" for name in TRITON_VARIABLES}
    return reason_of(
        each for each in found if each.field in counts or not each.field.startswith("env:")
    )
