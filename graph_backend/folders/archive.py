"""Kernels as one zstd stream: for each a line of JSON that lists its files, and then their bytes.

Python's tarfile takes several times as long for a small file as writing that file does.
"""

import contextlib
import io
import json
import os
import re
import stat
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

import zstandard

from graph_backend._errors import DamagedError
from graph_backend.cache.store import drain
from graph_backend.folders.folder import HERE, moved

_CHUNK_BYTES = 2**18  # it stays in the processor's cache, and malloc reuses it
_MAX_LINE_BYTES = 16 * 2**20
_LEAVES_FOLDER = re.compile(r"(^|/)\.{0,2}(/|$)|\0")


class Member(NamedTuple):
    path: str
    size: int
    executable: bool
    has_paths: bool
    modified: int  # in seconds; 0 where no compiler looks at it


class Writer:
    def __init__(self, file: IO[bytes]) -> None:
        self._stream = zstandard.ZstdCompressor().stream_writer(file, closefd=False)
        self.kernels: list[str] = []
        self.unpacked_bytes = 0

    def add(self, name: str, members: Sequence[Member], chunks: Iterable[bytes]) -> None:
        self._stream.write(json.dumps([name, members]).encode() + b"\n")
        for chunk in chunks:
            self._stream.write(chunk)
        self.kernels.append(name)
        self.unpacked_bytes += sum(member.size for member in members)

    def add_files(self, folder: str, kernels: Mapping[str, Sequence[str]], indexes: str) -> None:
        """Raises DamagedError if a file changes meanwhile. `indexes` matches those with paths."""
        for name, paths in kernels.items():
            with contextlib.ExitStack() as stack:
                opened = [_opened(stack, folder, path, indexes) for path in paths]
                members = [member for member, _ in opened]
                self.add(name, members, (chunk for _, chunks in opened for chunk in chunks))

    def add_archive(self, chunks: Iterable[bytes], unpacked_bytes: int) -> None:
        """Adds the kernels of another archive that this one lacks."""
        present = set(self.kernels)
        for name, members, read in _kernels(chunks, unpacked_bytes):
            content = read(sum(member.size for member in members))
            if name in present:
                drain(content)
            else:
                self.add(name, members, content)

    def close(self) -> None:
        self._stream.close()


def unpack(
    chunks: Iterable[bytes], unpacked_bytes: int, wanted: Container[str], staging: str, folder: str
) -> dict[str, list[str]]:
    """Writes the kernels that are `wanted` into `staging`, to be moved to `folder`.

    Returns their files. They are not to be used unless it returns, since the check comes last.
    """
    unpacked, made = {}, {""}
    for name, members, read in _kernels(chunks, unpacked_bytes):
        if name not in wanted:
            drain(read(sum(member.size for member in members)))
            continue
        unpacked[name] = [member.path for member in members]
        for path, size, executable, has_paths, modified in members:
            if (parent := path.rpartition("/")[0]) not in made:
                made.add(parent)
                _make_folder(f"{staging}/{parent}")
            content: Iterable[bytes] = read(size)
            if has_paths:
                content = [moved(path, b"".join(content), HERE, folder)]
            _write(f"{staging}/{path}", content, 0o700 if executable else 0o600, modified)
    return unpacked


def _opened(
    stack: contextlib.ExitStack, folder: str, path: str, indexes: str
) -> tuple[Member, Iterable[bytes]]:
    try:
        file = stack.enter_context(open(f"{folder}/{path}", "rb"))  # noqa: SIM115
    except OSError as error:
        raise DamagedError(f"{path} cannot be read") from error
    status = os.fstat(file.fileno())
    # clang refuses a precompiled header whose source has another time.
    modified = int(status.st_mtime) if path.endswith("/precompiled.h") else 0
    member = Member(path, status.st_size, bool(status.st_mode & stat.S_IXUSR), False, modified)
    if indexes and re.fullmatch(indexes, path):
        content = moved(path, file.read(), folder, HERE)
        return member._replace(size=len(content), has_paths=True), [content]

    def chunks() -> Iterator[bytes]:
        yield from _exactly(file, status.st_size)
        if os.fstat(file.fileno()).st_mtime_ns != status.st_mtime_ns or file.read(1):
            raise DamagedError(f"{path} is being written")

    return member, chunks()


def _kernels(
    chunks: Iterable[bytes], unpacked_bytes: int
) -> Iterator[tuple[str, list[Member], Callable[[int], Iterable[bytes]]]]:
    """The caller reads each kernel's bytes before it asks for the next."""
    source = _Source(iter(chunks))
    frames: Any = zstandard.ZstdDecompressor().stream_reader(source)  # type: ignore[arg-type]
    stream = io.BufferedReader(frames, _CHUNK_BYTES)
    while line := _decompressed(stream.readline, _MAX_LINE_BYTES):
        name, members = _parsed(line)
        if (unpacked_bytes := unpacked_bytes - sum(member.size for member in members)) < 0:
            raise DamagedError("its archive holds more than its record says")
        yield name, members, lambda size: _exactly(stream, size)
    drain(source.chunks)


def _parsed(line: bytes) -> tuple[str, list[Member]]:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        name, listed = json.loads(line)
        members = list(map(Member._make, listed))
        if type(name) is str and all(
            type(path) is str
            and path.startswith(name)
            and not _LEAVES_FOLDER.search(path)
            and type(size) is type(modified) is int
            and size >= 0 <= modified < 2**40
            for path, size, _, _, modified in members
        ):
            return name, members
    raise DamagedError("its archive lists a file that cannot be")


def _exactly(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size:
        if not (chunk := _decompressed(file.read, min(size, _CHUNK_BYTES))):
            raise DamagedError("a kernel's file ends early")
        size -= len(chunk)
        yield chunk


def _decompressed(read: Callable[[int], bytes], size: int) -> bytes:
    try:
        return read(size)
    except zstandard.ZstdError as error:
        raise DamagedError("its archive cannot be decompressed") from error


def _make_folder(path: str) -> None:
    try:
        os.mkdir(path)
    except (FileNotFoundError, FileExistsError):
        os.makedirs(path, exist_ok=True)


def _write(path: str, chunks: Iterable[bytes], mode: int, modified: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        for chunk in chunks:
            while chunk := chunk[os.write(descriptor, chunk) :]:
                pass
        if modified:
            os.utime(descriptor, (modified, modified))
    finally:
        os.close(descriptor)


class _Source:
    """Chunks as a file, for zstandard to read."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.chunks = chunks

    def read(self, size: int) -> bytes:
        return next(self.chunks, b"")
