"""A private copy of one of an engine's compile folders: filled from an entry, and read for one."""

import ast
import contextlib
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from graph_backend._errors import DamagedError
from graph_backend.cache.key import hasher
from graph_backend.cache.kinds.folder import FolderFile
from graph_backend.cache.record import Blob, ReadBlob
from graph_backend.cache.storage.base import chunks_of

HERE = "$FOLDER"  # in a stored index, where the folder's own path was
_UNFINISHED = ("*.tmp", "*.lock", "*/lock", "*tmp.pid_*", "*__pycache__*")


@dataclass(frozen=True)
class FolderSpec:
    """Patterns match a file's path inside the folder, and their `*` matches slashes too."""

    kind: str
    place: str = ""  # below the engine's cache root
    left_out: Sequence[str] = ()
    indexes: Sequence[str] = ()  # JSON or a Python literal, with absolute paths of other files


class Folder:
    def __init__(self, spec: FolderSpec, path: Path) -> None:
        self.spec, self.path = spec, path
        self._known: dict[str, tuple[tuple[int, int], FolderFile]] = {}  # by size and time
        path.mkdir(parents=True, exist_ok=True)

    def fill(self, files: Mapping[str, FolderFile], read: ReadBlob, threads: int) -> None:
        """All of the files, each one checked, or none."""
        pending = list(files)  # shared, since a future for each file doubles the time

        def copy_until_done() -> None:
            for name in _taken_from(pending):
                self._copy(name, files[name], read)

        try:
            for parent in {os.path.dirname(name) for name in files}:
                os.makedirs(f"{self.path}/{parent}", exist_ok=True)
            with ThreadPoolExecutor(threads) as pool:
                try:
                    for job in as_completed([pool.submit(copy_until_done) for _ in range(threads)]):
                        job.result()
                finally:
                    pending.clear()
        except BaseException:
            self._known.clear()
            shutil.rmtree(self.path, ignore_errors=True)
            self.path.mkdir(parents=True, exist_ok=True)
            raise

    def files(self) -> dict[str, FolderFile]:
        """What it holds now. Reads only what has changed."""
        found = {}
        for name in self._walk():
            with contextlib.suppress(FileNotFoundError, DamagedError):  # one that is being written
                status = os.lstat(f"{self.path}/{name}")
                if stat.S_ISREG(status.st_mode):
                    if name not in self._known or self._known[name][0] != _stamp(status):
                        self._known[name] = _stamp(status), self._describe(name, status)
                    found[name] = self._known[name][1]
        return dict(sorted(found.items()))

    def reader(self, files: Mapping[str, FolderFile]) -> ReadBlob:
        names = {file.digest: name for name, file in files.items()}

        def read(blob: Blob) -> Iterator[bytes]:
            name = names[blob.digest]
            return blob.checked(self._as_stored(name, files[name].has_paths))

        return read

    def _copy(self, name: str, file: FolderFile, read: ReadBlob) -> None:
        chunks = read(file)
        if file.has_paths:
            chunks = [moved(name, b"".join(chunks), HERE, str(self.path))]
        mode = 0o700 if file.executable else 0o600
        descriptor = os.open(f"{self.path}/{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode)
        with open(descriptor, "wb") as target:
            target.writelines(chunks)
            target.flush()
            self._known[name] = _stamp(os.fstat(descriptor)), file

    def _walk(self) -> Iterator[str]:
        for parent, _, names in os.walk(self.path):
            for each in names:
                name = f"{parent}/{each}".removeprefix(f"{self.path}/")
                if name in self._known or not (
                    is_unfinished(name) or _matches(name, self.spec.left_out)
                ):
                    yield name

    def _describe(self, name: str, status: os.stat_result) -> FolderFile:
        has_paths, hashed, size = _matches(name, self.spec.indexes), hasher(), 0
        for chunk in self._as_stored(name, has_paths):
            hashed.update(chunk)
            size += len(chunk)
        executable = bool(status.st_mode & stat.S_IXUSR)
        return FolderFile(
            digest=hashed.hexdigest(), size=size, executable=executable, has_paths=has_paths
        )

    def _as_stored(self, name: str, has_paths: bool) -> Iterator[bytes]:
        with open(f"{self.path}/{name}", "rb") as file:
            if has_paths:
                yield moved(name, file.read(), str(self.path), HERE)
            else:
                yield from chunks_of(file)


def is_unfinished(name: str) -> bool:
    """Whether a file is a compiler's lock or temporary file."""
    return _matches(name, _UNFINISHED)


def _taken_from(shared: list[str]) -> Iterator[str]:
    with contextlib.suppress(IndexError):
        while True:
            yield shared.pop()


def moved(name: str, index: bytes, old: str, new: str) -> bytes:
    """It is parsed, since a path may be escaped in it, or broken over lines."""

    def move(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: move(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(move, value))
        if isinstance(value, str) and value.startswith(f"{old}/"):
            return new + value.removeprefix(old)
        return value

    load: Callable[[str], Any] = ast.literal_eval if name.endswith(".py") else json.loads
    dump: Callable[[Any], str] = ascii if name.endswith(".py") else json.dumps
    try:
        return dump(move(load(index.decode(errors="surrogateescape")))).encode()
    except (ValueError, SyntaxError, TypeError, RecursionError) as error:
        raise DamagedError(f"{name} cannot be parsed") from error


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns
