"""Finds a folder's whole kernels. A compiler may be writing there, or may have been killed."""

import contextlib
import fcntl
import json
import os
import re
import signal
import stat
import struct
import time
from collections.abc import Container, Iterator, Sequence

from graph_backend.folders.folder import is_unfinished

_QUIET_SECONDS = 5


def find(folder: str, pattern: str, depth: int, known: Container[str]) -> dict[str, list[str]]:
    """Returns the files of each kernel that is not `known`, whole or not.

    `pattern` matches the path of a kernel's folder, or of each of its files. Its group is the name.
    """
    matches, found = re.compile(pattern).fullmatch, dict[str, list[str]]()

    def visit(below: str, depth: int) -> None:
        for entry in _listing(f"{folder}/{below}"):
            path = below + entry.name
            if path in known:
                continue
            if not (match := matches(path)):
                if depth > 1 and entry.is_dir(follow_symlinks=False):
                    visit(f"{path}/", depth - 1)
            elif match[1] not in known:
                found.setdefault(match[1], []).extend(_files(entry, path))

    visit("", depth)
    return {name: sorted(files) for name, files in sorted(found.items()) if files}


def is_closed(path: str) -> bool:
    """Whether it is a plain file that no process has open for writing, as far as Linux tells."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        # A writer that comes just now sends us a signal, and the default one would be fatal.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return True
    except OSError as error:
        return stat.S_ISREG(os.fstat(descriptor).st_mode) and not isinstance(error, BlockingIOError)
    finally:
        os.close(descriptor)


def is_quiet(path: str) -> bool:
    return time.time() - os.stat(path).st_mtime > _QUIET_SECONDS


def triton_kernel(paths: Sequence[str]) -> bool:
    """Triton renames each file into place, and a kernel's index last. Only g++ writes in place."""
    if indexes := [path for path in paths if os.path.basename(path).startswith("__grp__")]:
        return all(_children(index).issubset(paths) for index in indexes)
    if headers := [path for path in paths if path.endswith(".gch")]:
        return all(map(_is_whole, headers))
    return all(path.endswith((".so", ".autotune.json")) for path in paths)


def operator(paths: Sequence[str]) -> bool:
    return {os.path.splitext(path)[1] for path in paths} == {".o", ".json"} and files(paths)


def files(paths: Sequence[str]) -> bool:
    """Checks those whose format tells where they end."""
    return all(map(_is_whole, paths))


def _is_whole(path: str) -> bool:
    with open(path, "rb") as file:
        if path.endswith((".json", ".best_config")):
            return json.load(file) is not None
        head, size = file.read(64), file.seek(0, os.SEEK_END)
    if path.endswith(".gch"):  # g++ writes its mark last, and clang renames the file into place
        return head.startswith((b"gpch", b"CPCH"))
    if path.endswith((".so", ".o")):  # an ELF file ends with the table of its sections
        if len(head) < 64 or not head.startswith(b"\x7fELF\x02\x01"):
            return False
        start, each, count = struct.unpack_from("<Q10xHH", head, 40)
        return bool(start and start + each * count <= size)
    return True


def _children(index: str) -> set[object]:
    with open(index, "rb") as file:
        content = json.load(file)
    children = content.get("child_paths") if isinstance(content, dict) else None
    if not isinstance(children, dict):
        raise ValueError(f"{index} is no index of Triton's")
    return set(map(str, children.values()))


def _files(entry: os.DirEntry[str], path: str) -> Iterator[str]:
    if not entry.is_dir(follow_symlinks=False):
        yield path
        return
    for child in _listing(entry.path):
        if not is_unfinished(below := f"{path}/{child.name}"):
            yield from _files(child, below)


def _listing(folder: str) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:  # the job may remove it
        yield from entries
