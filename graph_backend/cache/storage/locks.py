"""Locks spare repeated work. Correctness never rests on them: some file systems have none."""

import contextlib
import fcntl
import os
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from graph_backend._log import logger

_NOT_WORTH_A_WARNING = 1  # second


@contextlib.contextmanager
def exclusive(path: Path, patience: float, waiting: str = "") -> Iterator[None]:
    """Hold a lock if it can be had within `patience` seconds, and go on without it otherwise."""
    with contextlib.ExitStack() as stack:
        try:
            # NFS wants the file open for writing. Elsewhere another user's, read-only, will do.
            is_ours = not path.exists() or os.access(path, os.W_OK)
            flags = os.O_RDWR | os.O_CREAT if is_ours else os.O_RDONLY
            descriptor = os.open(path, flags | os.O_NOFOLLOW, 0o666)
            stack.callback(_release, descriptor)
            if not _acquire(descriptor, 0):
                if waiting:
                    logger.info("%s", waiting)
                if not _acquire(descriptor, patience) and patience > _NOT_WORTH_A_WARNING:
                    logger.warning("%s has been held for %d s; going on without it", path, patience)
        except OSError as error:
            logger.debug("going on without the lock %s: %s", path, error)
        yield


def _acquire(descriptor: int, patience: float) -> bool:
    """Not with filelock, which may fall back on a lock that outlives a killed holder."""
    deadline = time.monotonic() + patience
    while True:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.05)


def _release(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child has the file open too
    os.close(descriptor)


def mark_in_use(path: Path, user: object) -> None:
    """Share a lock on a record for as long as `user` lives. Needs no write access."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(user, os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)


def in_use(path: Path) -> bool:
    # NFS grants an exclusive lock only on a file that is open for writing.
    mode = "r+b" if os.access(path, os.W_OK) else "rb"
    try:
        with path.open(mode) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
