"""Folders that last as long as their processes. What a killed one leaves, the next removes."""

import contextlib
import fcntl
import itertools
import os
import shutil
import stat
import tempfile
import uuid
import weakref
from pathlib import Path

from graph_backend import _processes

MEMORY = "/dev/shm"
_PREFIX = "ascend-graph-private-"
_USERS = "users"  # a link in a shared workspace, whose text says who may join it


class Workspace:
    """A private local folder. It is not in the cache, which may be read-only or shared."""

    def __init__(self, parent: str | None = None) -> None:
        remove_abandoned()
        while True:
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent)).resolve()
            if (descriptor := _held(self.path)) is not None:
                break
        self.remove = weakref.finalize(self, _remove, self.path, descriptor, os.getpid())

    @property
    def can_run_code(self) -> bool:
        return not os.statvfs(self.path).f_flag & getattr(os, "ST_NOEXEC", 0)


class SharedWorkspace(Workspace):
    """One folder for all of this user's processes that give the same `name` and `users`.

    Its path does not depend on `users`, unless others came first. The last to leave removes it.
    """

    def __init__(self, name: str, users: str) -> None:
        parent = Path(tempfile.gettempdir()).resolve()
        for number in itertools.count():
            self.path = parent / f"{_PREFIX}{os.geteuid()}-{name}-{number}"
            if (descriptor := self._join(users)) is not None:
                self.remove = weakref.finalize(self, _leave, self.path, descriptor, os.getpid())
                return

    def refuse_newcomers(self) -> None:
        _refuse_newcomers(self.path)

    def _join(self, users: str) -> int | None:
        descriptor = None
        while descriptor is None:
            _remove_if_abandoned(self.path)
            with contextlib.suppress(FileExistsError):
                self.path.mkdir(0o700)
            with contextlib.suppress(FileNotFoundError):
                status = self.path.lstat()  # anyone can take a name in /tmp
                is_own = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
                if not is_own or status.st_mode & 0o077:
                    return None
                descriptor = _held(self.path)
        with contextlib.suppress(FileExistsError):
            os.symlink(users, self.path / _USERS)
        if os.readlink(self.path / _USERS) == users:
            return descriptor
        os.close(descriptor)
        return None


def remove_abandoned() -> None:
    """Removes this user's workspaces that no process holds a lock on."""
    parents = [MEMORY]
    with contextlib.suppress(FileNotFoundError):  # every candidate is full or read-only
        parents.append(tempfile.gettempdir())
    for parent in parents:
        for path in Path(parent).resolve().glob(f"{_PREFIX}*"):
            _remove_if_abandoned(path)


def _held(path: Path) -> int | None:
    """Returns a descriptor that locks the folder, or None if it was removed just now."""
    with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, descriptor)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        if os.path.samestat(os.fstat(descriptor), path.lstat()):
            stack.pop_all()
            return descriptor
    return None


def _remove_if_abandoned(path: Path) -> None:
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, descriptor)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or not os.path.samestat(status, path.lstat()):
            return
        if os.path.islink(path / _USERS):
            _refuse_newcomers(path)  # a killed compiler may have left half a file
            if _processes.any_names(f"{path}/"):  # such as a daemon that a job has started
                return
        shutil.rmtree(path)


def _refuse_newcomers(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.symlink("nobody", link := path / uuid.uuid4().hex)
        os.replace(link, path / _USERS)


def _remove(path: Path, descriptor: int, owner: int) -> None:
    if os.getpid() == owner:  # and not a fork of it
        shutil.rmtree(path, ignore_errors=True)
    os.close(descriptor)


def _leave(path: Path, descriptor: int, owner: int) -> None:
    os.close(descriptor)
    if os.getpid() == owner:
        _remove_if_abandoned(path)
