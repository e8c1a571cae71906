"""Memory for the weights. Imports no torch, so that it can be made ready during that import.

In a new virtual machine, the first write to each page takes several times as long as the copy.
"""

import contextlib
import ctypes
import mmap
import sys
import threading

import psutil

from graph_backend.cache.kinds.direct_start import DirectRecord
from graph_backend.cache.layered import COMPARED_AT_A_MISS, Cache
from graph_backend.runner.start.location import ModelName
from graph_backend.settings import Settings

_HUGE_PAGE = 2 * 2**20
_PART_BYTES = 32 * 2**20


def expected_bytes(settings: Settings) -> int:
    """Guesses from this model's last start, since the key is not known until torch is there."""
    if "transformers" in sys.modules or settings.device.startswith("npu"):
        return 0
    wanted = str(ModelName(settings.model, settings.revision)), settings.dtype
    cache = Cache.of(settings, writable=False)
    for record in cache.recent(DirectRecord, COMPARED_AT_A_MISS, remote=False):
        if (record.model, record.ingredients.get("dtype")) == wanted:
            return record.host_bytes
    return 0


class HostMemory:
    """One mapping of huge pages, which are quicker to fill, and to read at each step."""

    def __init__(self, size: int) -> None:
        self._pages: mmap.mmap | None = None
        self._is_wanted = threading.Event()
        self._toucher = threading.Thread(target=self._touch, args=[size], daemon=True)
        self._toucher.start()

    def take(self, size: int) -> mmap.mmap:
        pages = self.release()
        return pages if pages and 0 <= len(pages) - size < _HUGE_PAGE else _mapped(size)

    def release(self) -> mmap.mmap | None:
        self._is_wanted.set()
        self._toucher.join()
        pages, self._pages = self._pages, None
        return pages

    def _touch(self, size: int) -> None:
        if not 0 < size < psutil.virtual_memory().available // 2:
            return
        with contextlib.suppress(OSError):  # `take` then raises it, if it matters
            self._pages = pages = _mapped(size)
            for start in range(0, size, _PART_BYTES):
                if self._is_wanted.is_set():
                    return
                # Unlike Python's own ways to write, this lets the import go on meanwhile.
                first = ctypes.byref(ctypes.c_char.from_buffer(pages, start))
                ctypes.memset(first, 0, min(_PART_BYTES, size - start))


def _mapped(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size + -size % _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(OSError):  # a kernel without them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
