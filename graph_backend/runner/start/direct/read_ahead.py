"""Asks the hub for the commit and reads the weights, while torch is being imported.

The key is not known until torch is there, so it goes by this model's last start. Whatever it has
read is hashed, and counts only once the right record has the same digests.
"""

import contextlib
import ctypes
import mmap
import sys
import threading

import psutil

from graph_backend._log import logger
from graph_backend.cache.kinds.direct_start import DirectRecord
from graph_backend.cache.layered import COMPARED_AT_A_MISS, Cache
from graph_backend.runner.start.checkpoint_files import CheckpointFiles
from graph_backend.runner.start.direct import layout
from graph_backend.runner.start.location import ModelName
from graph_backend.settings import Settings, from_variable

_HUGE_PAGE = 2 * 2**20
_PART_BYTES = 32 * 2**20
Filled = dict[int, list[layout.Part]]  # the weights that have been read, by their offsets


class ReadAhead:
    """The weights go into huge pages, which are quicker to fill, and to read at each step."""

    def __init__(self) -> None:
        self.files: CheckpointFiles | None = None
        self._pages: mmap.mmap | None = None
        self._filled: Filled = {}
        self._is_wanted = threading.Event()
        self._thread: threading.Thread | None = None

    def begin(self, settings: Settings, name: ModelName) -> None:
        if "transformers" in sys.modules:
            return
        cache = Cache.of(settings, writable=False)
        for record in cache.recent(DirectRecord, COMPARED_AT_A_MISS, remote=False):
            if (record.model, record.ingredients.get("dtype")) == (str(name), settings.dtype):
                # ModelScope's library imports torch itself.
                may_read = "torch" not in sys.modules and not from_variable("use_modelscope")
                name.import_client()
                given = cache, record, name if may_read else None
                self._thread = threading.Thread(target=self._run, args=given, daemon=True)
                self._thread.start()
                return

    def stop(self) -> None:
        """The start reads what is left on all cores."""
        self._is_wanted.set()
        if self._thread:
            self._thread.join()

    def take(self, size: int) -> tuple[mmap.mmap, Filled]:
        pages, filled = self._pages, self._filled
        self.release()
        is_right = pages and 0 <= len(pages) - size < _HUGE_PAGE
        return (pages, filled) if pages and is_right else (_mapped(size), {})

    def release(self) -> None:
        self.stop()
        self._pages, self._filled = None, {}

    def _run(self, cache: Cache, record: DirectRecord, name: ModelName | None) -> None:
        size = record.host_bytes
        try:
            if 0 < size < psutil.virtual_memory().available // 2:
                self._pages = _mapped(size)
            files = name and CheckpointFiles(name.folder)
            if self._pages and files:
                self.files = files
                self._read(cache, record, files, self._pages)
            elif self._pages:
                self._touch(self._pages, 0, size)
        except Exception:  # the start comes upon the same fault, and names it
            logger.debug("reading ahead has failed", exc_info=True)

    def _read(
        self, cache: Cache, record: DirectRecord, files: CheckpointFiles, pages: mmap.mmap
    ) -> None:
        found = cache.find(DirectRecord, record.key, cache.local)
        if not (loaded := cache.load_first(each for each in found if each.record.id == record.id)):
            return
        weights, stored = layout.Layout.decode(loaded[1][layout.RECIPE]).weights, files.tensors()
        for weight, offset in layout.on_host(weights, "cpu"):
            if self._is_wanted.is_set() or offset + weight.bytes > len(pages):
                return
            tensors, at = [stored[name] for name, _ in weight.parts], offset
            if not weight.is_copy_of(tensors):
                self._touch(pages, offset, offset + weight.bytes)
                continue
            for tensor in tensors:
                tensor.read_bytes(memoryview(pages)[at : (at := at + tensor.nbytes)])
            self._filled[offset] = weight.parts

    def _touch(self, pages: mmap.mmap, start: int, end: int) -> None:
        """In a new virtual machine, a page's first write takes several times as long as a copy."""
        for at in range(start, end, _PART_BYTES):
            if not self._is_wanted.is_set():
                # Unlike Python's own ways to write, this lets the import go on meanwhile.
                first = ctypes.byref(ctypes.c_char.from_buffer(pages, at))
                ctypes.memset(first, 0, min(_PART_BYTES, end - at))


def _mapped(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
