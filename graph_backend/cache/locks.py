"""Locks spare repeated work. Correctness never rests on them: some file systems have none."""

import contextlib
import fcntl
import os
import time
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from graph_backend._log import logger
from graph_backend.cache.layout import Layout

BUILD_PATIENCE = 3600
STORE_PATIENCE = 120


def for_writing(layout: Layout) -> contextlib.AbstractContextManager[None]:
    """Keeps `prune` from files whose manifest is yet to be written."""
    return exclusive(layout, layout.store_lock, STORE_PATIENCE)


@contextlib.contextmanager
def exclusive(
    layout: Layout, path: Path, patience: float, waiting: str = "", *, quiet: bool = False
) -> Iterator[None]:
    """Hold a lock if it can be had within `patience` seconds, and go on without it otherwise."""
    # A soft lock would outlive a killed holder, and block every later start.
    lock: Any = filelock.FileLock(path, fallback_to_soft=False)
    try:
        layout.make_folder(path.parent)
        if path.exists() and not os.access(path, os.W_OK):
            lock = _AnotherUsersLock(path)
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            if waiting:
                logger.info("%s", waiting)
            lock.acquire(timeout=patience)
    except filelock.Timeout:
        if not quiet:
            logger.warning("%s has been held for %d s; going on without it", path, patience)
    except (OSError, NotImplementedError) as error:
        logger.debug("going on without the lock %s: %s", path, error)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            lock.release()


class _AnotherUsersLock:
    """filelock opens its file for writing, which `flock` does not need."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")

    def acquire(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        while True:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if time.monotonic() >= deadline:
                raise filelock.Timeout(self._file.name)
            time.sleep(0.05)

    def release(self) -> None:
        self._file.close()


def mark_in_use(path: Path, user: object) -> None:
    """Share a lock on a manifest for as long as `user` lives. Needs no write access."""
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
