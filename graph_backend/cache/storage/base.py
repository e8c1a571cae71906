"""What a store asks of the place that holds its files. Names are relative, with forward slashes."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

CHUNK_BYTES = 2**20


class FileInfo(NamedTuple):
    size: int
    modified: float = 0
    etag: str = ""


class Storage(ABC):
    """A file that is not there raises FileNotFoundError."""

    is_shipped = True  # records are wrapped, so that they can be signed; only a cache's are not
    threads = 1  # how many requests are worth making at once
    location = ""  # for messages

    @abstractmethod
    def walk(self, folder: str, levels: tuple[str, ...]) -> Iterator[tuple[str, FileInfo]]:
        """Yields the files below a folder whose names match these patterns, level by level."""

    @abstractmethod
    def read(self, name: str, limit: int) -> Iterator[bytes]:
        """Yields a file's content. It may stop after `limit` bytes."""

    @abstractmethod
    def write(self, name: str, chunks: Iterable[bytes], size: int) -> None:
        """Readers see the whole file or none."""

    def folders(self) -> list[str]:
        """Returns the names at the top, ours or not."""
        raise NotImplementedError

    def delete(self, name: str) -> None:
        """Removes a file, if it is still there."""
        raise NotImplementedError

    def touch(self, name: str) -> None:
        """Makes now a file's time of modification, which is a record's last use."""
        raise NotImplementedError

    def vouches_for(self, info: FileInfo, content: Iterable[bytes]) -> bool:
        """Whether a listing alone shows that a file has this content."""
        return False

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Keeps `prune` from objects whose record is yet to be written, where there are locks."""
        return contextlib.nullcontext()

    def in_use(self, name: str) -> bool:
        return False

    def is_shared(self, folder: str) -> bool:
        """Whether a store that we cannot see may have its files in this folder too."""
        return False

    def abandoned(self) -> dict[str, FileInfo]:
        """Returns the temporary files, locks and logs that have outlived their processes."""
        return {}


def chunks_of(file: IO[bytes]) -> Iterator[bytes]:
    while chunk := file.read(CHUNK_BYTES):
        yield chunk
