"""Folders that one process has to itself. What a killed process leaves, the next one removes."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import weakref
from pathlib import Path

MEMORY = "/dev/shm"
_PREFIX = "ascend-graph-private-"


class Workspace:
    """A private local folder. It is not in the cache, which may be read-only or shared."""

    def __init__(self, parent: str | None = None) -> None:
        remove_abandoned()
        while True:
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).resolve()
            with contextlib.suppress(FileNotFoundError):
                descriptor = os.open(self.path, os.O_RDONLY)
                with contextlib.suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_SH)
                if self.path.exists():  # or another process took it for abandoned just now
                    break
                os.close(descriptor)
        self.remove = weakref.finalize(self, _remove, self.path, descriptor, os.getpid())

    @property
    def can_run_code(self) -> bool:
        return not os.statvfs(self.path).f_flag & getattr(os, "ST_NOEXEC", 0)


def remove_abandoned() -> None:
    """Removes this user's workspaces that no process holds a lock on."""
    parents = [MEMORY]
    with contextlib.suppress(FileNotFoundError):  # every candidate is full or read-only
        parents.append(tempfile.gettempdir())
    for parent in parents:
        for path in Path(parent).glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(descriptor).st_uid == os.getuid():
                    shutil.rmtree(path)


def _remove(path: Path, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(path, ignore_errors=True)
    os.close(descriptor)
