"""Files that are written under a temporary name. What a killed writer leaves, the next removes."""

import contextlib
import fcntl
import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO

from graph_backend._errors import writing_to
from graph_backend.cache.key import digest

# A lock may not be seen from another machine, or not work at all. Then only age can tell.
_ABANDONED_SECONDS = 600
_ATTEMPTS = 5


def name() -> str:
    """It has the form of a digest, and starts with this machine's and this process's id."""
    return f"{_machine()}{os.getpid():08x}{uuid.uuid4().hex[16:]}.tmp"


@contextlib.contextmanager
def replacing(
    path: Path, temporary: Path, mode: int, make_folder: Callable[[Path], None] = os.makedirs
) -> Iterator[IO[bytes]]:
    """Readers of `path` see the whole file or none."""
    with writing_to(path), contextlib.ExitStack() as stack:
        descriptor = os.open(temporary, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        stack.callback(os.close, descriptor)
        stack.callback(_remove, temporary)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        # NFS reports a full disk when a file is closed, and the lock must outlast that.
        with open(os.dup(descriptor), "wb") as file:
            yield file
        # With no lock, a `prune` may remove the folder again while it is still empty.
        for _ in range(_ATTEMPTS):
            with contextlib.suppress(FileNotFoundError):
                return os.replace(temporary, path)
            with contextlib.suppress(FileExistsError):
                make_folder(path.parent)
        os.replace(temporary, path)


def is_abandoned(path: Path) -> bool:
    """Whether a temporary file, a lock file or a start's log has outlived its process."""
    try:
        status = path.stat()
        is_old = time.time() - status.st_mtime > _ABANDONED_SECONDS
        writer = f"/proc/{int(path.name[-28:-20], 16)}"
        if not (is_old or status.st_size) and os.path.exists(writer):  # it is about to lock it
            return False
        # NFS grants an exclusive lock only on a file that is open for writing.
        flags = os.O_RDWR if os.access(path, os.W_OK) else os.O_RDONLY
        descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return is_old and not isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)
    return is_old or path.name[-36:].startswith(_machine())


def remove_abandoned(paths: Iterable[Path]) -> None:
    for path in filter(is_abandoned, paths):
        _remove(path)


def _machine() -> str:
    return digest(os.fsencode(os.uname().nodename))[:8]


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
