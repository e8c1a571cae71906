"""Whose files a cache holds. In a folder such as /tmp, whoever comes first owns a name.

Elsewhere, another user's cache was put there by someone with the right to: an image's author, or
whoever mounted a volume. So an owner is in doubt only where any user could have made the file.
"""

import errno
import os
import re
import stat
from pathlib import Path

_MAX_LINKS = 40  # as in Linux


def is_own(status: os.stat_result) -> bool:
    """Whether a file is this user's, root's, or that of a group which this user is in."""
    return status.st_uid in (os.geteuid(), 0) or status.st_gid in (os.getegid(), *os.getgroups())


def owner(root: Path, path: Path) -> int:
    """The owner of a cache root, or of a path below it, if that user may supply code.

    Raises `Planted` otherwise, and another OSError if the path leads nowhere.
    """
    real_root, root_status, is_exposed = _resolve(root)
    real, status, _ = _resolve(path)
    # Such a root may once have been open to all, and still hold what others left in it.
    is_alike = status.st_uid == root_status.st_uid or status.st_gid == root_status.st_gid
    if is_exposed and not (is_own(status) or is_alike or _is_mounted(real_root)):
        raise Planted(real, status, real_root.parent)
    return status.st_uid


class Planted(PermissionError):
    """It is an OSError, so a start treats the file as one that it may not read."""

    def __init__(self, path: Path, status: os.stat_result, folder: Path) -> None:
        super().__init__(
            errno.EACCES,
            f"another user ({status.st_uid}) made {path}, any user can write to {folder}, and "
            "cache entries are code; choose another folder, or give it a group that you share",
        )

    def __str__(self) -> str:
        return str(self.strerror)


def _resolve(path: Path) -> tuple[Path, os.stat_result, bool]:
    """Follows a path as the kernel does. Also tells whether any user could have made its end."""
    folder, parent, is_exposed = Path("/"), os.lstat("/"), False
    pending, links = list(reversed(path.absolute().parts)), 0
    while pending:
        name = pending.pop()
        child = folder.parent if name == ".." else folder / name
        status = os.lstat(child)
        is_exposed = bool(parent.st_mode & stat.S_IWOTH) and child.parent == folder != child
        is_known = is_own(status) or status.st_uid == parent.st_uid
        if is_exposed and not (is_known or _is_mounted(child)):
            raise Planted(child, status, folder)
        if not stat.S_ISLNK(status.st_mode):
            folder, parent = child, status
        elif (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
        else:
            pending += reversed(Path(os.readlink(child)).parts)
    return folder, parent, is_exposed


def _is_mounted(folder: Path) -> bool:
    """Only an administrator can mount a volume, but for one of FUSE."""
    try:
        mounts = [line.split() for line in Path("/proc/self/mounts").read_bytes().splitlines()]
    except OSError:
        return False
    escaped = re.sub(rb"[ \t\n\\]", lambda found: b"\\%03o" % ord(found[0]), os.fsencode(folder))
    return any(at == escaped and not kind.startswith(b"fuse") for _, at, kind, *_ in mounts)
