"""Finding out, over several starts, whether an engine fails because of its restored files."""

import contextlib
import faulthandler
import os
import uuid
from collections.abc import Iterator, Sequence

from graph_backend._errors import CacheError
from graph_backend._log import logger
from graph_backend.cache.document import Digest, Document
from graph_backend.cache.key import digest_json
from graph_backend.cache.kinds.folder import FolderRecord
from graph_backend.cache.layered import Cache
from graph_backend.cache.storage import locks
from graph_backend.folders.blame import Failure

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


class FailureLog:
    """Its notes lie in the cache's root, under `damaged/` and `starts/`."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        # These are read when a key is restored, so that replicas which fail together count as one.
        self._before: dict[str, Failures] = {}
        self._left_out: set[str] = set()

    def goes_without(self, key: str, kind: str, *, may_compile: bool) -> bool:
        """Decides whether this start compiles, to learn whether the key's files are to blame."""
        self._judge_crashes()
        failures = self._before[key] = self._of(key)
        if failures.count >= _FAILURES_BEFORE_DOUBT and may_compile and self._cache.is_writable:
            logger.warning(
                "the engine has failed twice on the restored %s, so this start compiles without "
                "them; they are kept if it fails too",
                kind,
            )
            self._left_out.add(key)
            return True
        return False

    def was_set_aside(self, key: str) -> bool:
        return os.path.exists(self._cache.folder.root / _note(key))

    def set_aside(self, keys: Sequence[str], reason: str) -> None:
        """Quarantines the keys' entries in the root. Later starts pass over those elsewhere."""
        cache = self._cache
        if not cache.is_writable:
            logger.warning(
                "the engine failed on restored files (%s), and a read-only cache cannot set them "
                "aside; if it fails again, start with use_cached_npu_graph off",
                reason,
            )
            return
        logger.warning("the engine failed on restored files (%s); they are set aside", reason)
        for key in keys:
            self._write(Failures(key=key))
            with contextlib.suppress(OSError):
                for name in cache.root.names(FolderRecord.prefix(key)):
                    cache.quarantine(name)
                cache.root.write_document(_note(key), StartLog(keys=[key]).encode())

    def note_failure(
        self, keys: Sequence[str], failure: Failure, *, in_service: bool = False
    ) -> None:
        """Counts a failure that may or may not come from the files of these keys. They stay."""
        for key in keys:
            self._count(self._before.get(key) or self._of(key), failure, in_service)
        if keys and not self._cache.is_writable:
            logger.warning(
                "if the engine keeps failing, its restored files may be the cause, and a read-only "
                "cache cannot find that out; try a start with use_cached_npu_graph off"
            )
        while self._left_out:
            self._write(Failures(key=self._left_out.pop(), unrelated=(failure.id,)))

    def note_success(self) -> None:
        """The start has worked, which clears the files that it used and convicts the others."""
        for key, failures in self._before.items():
            if (failures.count or failures.unrelated) and not failures.in_service:
                self._write(Failures(key=key))
        if self._left_out:
            self.set_aside(sorted(self._left_out), "twice, and it started without them")
        self._before.clear()
        self._left_out.clear()

    @contextlib.contextmanager
    def noting_crashes(self, keys: Sequence[str]) -> Iterator[None]:
        """Tells the next start of a fatal signal. Being killed is no fault of the files."""
        keys, folder = [*keys, *map(_name_of_failures, self._left_out)], self._cache.folder
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                if self._cache.is_writable and keys:
                    name = f"starts/{uuid.uuid4().hex}.log"
                    folder.write(name, [StartLog(keys=list(keys)).encode(), b"\n"])
                    stack.callback(folder.delete, name)
                    log = stack.enter_context((folder.root / name).open("a"))
                    locks.mark_in_use(folder.root / name, log)
                    if faulthandler.is_enabled():
                        stack.callback(faulthandler.enable, 2)
                    else:
                        stack.callback(faulthandler.disable)
                    faulthandler.enable(log)
            yield

    def _judge_crashes(self) -> None:
        root, folder = self._cache.root, self._cache.folder
        with contextlib.suppress(OSError):
            for name in root.names("starts") if self._cache.is_writable else ():
                with contextlib.suppress(OSError, CacheError):
                    head, _, traceback = root.read_document(name).partition(b"\n")
                    keys = StartLog.decode(head).keys
                    if traceback or not folder.in_use(name):
                        (folder.root / name).unlink()  # first, so that only one rank goes on
                    if traceback:
                        self._judge(keys, Failure.of_crash(traceback.decode(errors="replace")))

    def _judge(self, keys: Sequence[str], crash: Failure) -> None:
        if guilty := [key for key in keys if self._has_run(key, crash)]:
            return self.set_aside(guilty, crash.reason)
        for key in keys:
            if left_out := self._read(key):
                self._write(Failures(key=left_out.key, unrelated=(crash.id,)))
            else:
                self._count(self._of(key), crash, in_service=False)

    def _has_run(self, key: str, crash: Failure) -> bool:
        found = self._cache.find(FolderRecord, key, self._cache.local)
        return any(crash.ran(each.record.files, each.read) for each in found)

    def _count(self, so_far: Failures, failure: Failure, in_service: bool) -> None:
        if failure.id not in so_far.unrelated:
            more = {"count": so_far.count + 1, "in_service": in_service}
            self._write(so_far.model_copy(update=more))

    def _of(self, key: str) -> Failures:
        return self._read(_name_of_failures(key)) or Failures(key=key)

    def _read(self, name: str) -> Failures | None:
        with contextlib.suppress(OSError, CacheError):
            return Failures.decode(self._cache.root.read_document(_note(name)))
        return None

    def _write(self, failures: Failures) -> None:
        name = _note(_name_of_failures(failures.key))
        with contextlib.suppress(OSError):
            if self._cache.is_writable and (failures.count or failures.unrelated):
                self._cache.root.write_document(name, failures.encode())
            elif self._cache.is_writable:
                self._cache.root.remove([name])


def _name_of_failures(key: str) -> str:
    return digest_json(["failures", key])


def _note(name: str) -> str:
    return f"damaged/{name}.json"
