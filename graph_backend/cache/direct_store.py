"""The records of direct starts, as a start sees them. Without one, it is only slower."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from graph_backend._errors import CacheError, UnknownFormatError
from graph_backend._log import warn_once
from graph_backend.cache import locks
from graph_backend.cache.direct import DirectRecord
from graph_backend.cache.explain import COMPARED_AT_A_MISS
from graph_backend.cache.key import digest
from graph_backend.cache.layout import Layout, ReadBlob
from graph_backend.cache.manifest import Files
from graph_backend.cache.store import GraphStore


class DirectStore:
    def __init__(self, graphs: GraphStore) -> None:
        self._graphs, self._root = graphs, graphs.layout
        self._readers: dict[str, ReadBlob] = {}  # of the records that were handed out, by id
        self._fetched: set[str] = set()

    def find(self, key: str) -> Iterator[DirectRecord]:
        """The remote is asked only by a caller that goes on past the others."""
        for layout, path in self._paths(key):
            with self._reading():
                record = layout.read_record(path)
                self._readers[record.id] = layout.stream_blob
                yield record
        for record, read in self._graphs.remote.records(key) if self._graphs.remote else ():
            self._readers[record.id] = read
            self._fetched.add(record.id)
            yield record

    def is_empty(self) -> bool:
        return not any(self._paths())

    def recent(self) -> Iterator[DirectRecord]:
        def last_used(found: tuple[Layout, Path]) -> float:
            with contextlib.suppress(OSError):
                return found[1].stat().st_mtime
            return 0

        newest = sorted(self._paths(), key=last_used, reverse=True)
        for layout, path in newest[:COMPARED_AT_A_MISS]:
            with contextlib.suppress(OSError, CacheError):
                yield layout.read_record(path)

    def files(self, record: DirectRecord) -> Files | None:
        read = self._readers[record.id]
        with self._reading():
            return {name: b"".join(read(blob)) for name, blob in record.files.items()}
        return None

    def mark_used(self, record: DirectRecord, files: Files) -> None:
        if record.id in self._fetched:
            self.publish(record, files)
        elif self._graphs.is_writable:
            with contextlib.suppress(OSError):
                os.utime(self._root.record(record.key, record.id))

    def can_publish(self) -> bool:
        if self._graphs.is_writable:
            with contextlib.suppress(OSError):
                self._root.try_writing()
                return True
        return False

    def publish(self, record: DirectRecord, files: Files) -> None:
        if not self._graphs.is_writable:
            return
        contents = {digest(content): content for content in files.values()}
        try:
            with locks.for_writing(self._root):
                self._root.write_record(record, lambda blob: [contents[blob.digest]])
        except OSError as error:
            warn_once(
                f"cannot write to the graph cache {self._root.root} ({error.strerror}), so the "
                "next start is not direct; make room or choose another folder"
            )
        self._graphs.apply_size_limit()

    def _paths(self, *below: str) -> Iterator[tuple[Layout, Path]]:
        for layout in self._graphs.layouts:
            with contextlib.suppress(OSError):  # the search for entries warns of it
                yield from [(layout, path) for path in layout.files("direct", *below)]

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, UnknownFormatError):
            pass
        except (OSError, CacheError) as error:
            warn_once(f"ignoring the record of a direct start: {error}")
