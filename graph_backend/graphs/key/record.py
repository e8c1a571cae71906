"""The record of what one trace has read, for later starts and for each call to check again.

`reads.py` names what the running code touches. Each read is described at once, before the code can
change it, and its description may defer more that then becomes a read in turn.
"""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from graph_backend import _torch_private as private
from graph_backend.graphs.key import bytecode, queries
from graph_backend.graphs.key.describe import MAX_VALUES, Deferred, Description
from graph_backend.graphs.key.lookups import Marks, Routes
from graph_backend.graphs.key.places import MAX_HASHED_BYTES, Probe
from graph_backend.graphs.key.snapshot import ModelSnapshot

_MAX_READS = 50_000
Use = CodeType | str  # code that runs, or the name of an attribute


class ReadRecord:
    """`reads` are the names that a snapshot can read again, in their order.

    Each sentence of `needs_trace` says what a later start cannot read again, so that it must find
    the graph by tracing. Each of `unchecked` says what may have been read and no call could check.
    """

    def __init__(self, snapshot: ModelSnapshot) -> None:
        self.reads: dict[str, None] = {}
        self.needs_trace: list[str] = []
        self.unchecked: list[str] = []
        self.has_gaps = False  # whether something was left undescribed, which may hold tensors
        self._snapshot = snapshot
        self._queue: deque[str] = deque()
        self._size = 0
        self._used: dict[Use, None] = {}
        self._waiting: dict[Use, list[str]] = defaultdict(list)  # the reads that each use leads to
        self._described_code: set[CodeType] = set()
        self._caches: dict[str, tuple[Deferred, Any]] = {}  # with `cache_info` before the trace
        self._unknown: list[tuple[str, str]] = []
        self._large_arrays: list[str] = []  # paths; each is read once the trace can reach it
        self._routes, self._marks = Routes(), Marks()
        self._looked_up: set[str] = set()
        self._to_mark: list[tuple[Any, str]] = []
        self._is_running = self._has_ended = False
        self._include(snapshot.root)
        self.read("source:torch.nn.functional")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds the forward pass, and completes the record afterwards."""
        try:
            self._is_running = True
            self._mark_attributes()
            yield
        finally:
            self._is_running, self._has_ended = False, True
            self._marks.remove()
        self._read_used_caches()
        for path, sentence in self._unknown:
            if self._routes.reaches(path, self._looked_up):
                self.unchecked.append(sentence)
        ran = [code for code in self._used if isinstance(code, CodeType)]
        nested = {inner for code in ran for inner in list(bytecode.with_nested(code))[1:]}
        for code in ran:
            if code not in self._described_code and code not in nested:
                where = f"{code.co_filename}:{code.co_firstlineno}"
                self.cannot_check(f"{code.co_name} at {where} is called indirectly")

    def read(self, name: str) -> None:
        if name in self.reads:
            return
        self._queue.append(name)
        if len(self._queue) > 1:
            return  # the loop below is under way, and will come to it
        try:
            while self._queue:
                self._describe(self._queue[0])
                self._queue.popleft()
        finally:
            self._queue.clear()

    def use(self, uses: Iterable[Use]) -> None:
        """Reads what has been deferred until these uses, and whatever will be."""
        for each in uses:
            self._used[each] = None
            self.read_deferred(each)

    def read_deferred(self, use: Use) -> None:
        """Reads only what has been deferred until this use so far."""
        for name in self._waiting.pop(use, ()):
            self.read(name)

    def look_up(self, attribute: str) -> None:
        if attribute not in self._looked_up:
            self._looked_up.add(attribute)
            self.use([attribute])
            self._read_reached_arrays()

    def cannot_check(self, sentence: str, *, is_gap: bool = False) -> None:
        self.needs_trace.append(sentence)
        self.unchecked.append(sentence)
        self.has_gaps |= is_gap

    def clear_filled_caches(self) -> None:
        """Empties each `functools.cache` that the run filled: a trace leaves fake tensors there."""
        for deferred, before in self._caches.values():
            if deferred.owner.cache_info().currsize != before.currsize:
                deferred.owner.cache_clear()

    def _describe(self, name: str) -> None:
        if name in self.reads:
            return
        if len(self.reads) >= _MAX_READS or self._size > 2 * MAX_VALUES:
            self.cannot_check("its forward pass reads too many values", is_gap=True)
            return
        with private.without_function_modes():
            reading = self._snapshot.reading(name)
        self.reads[name] = None
        self._size += reading.size
        self._include(reading)

    def _include(self, description: Description) -> None:
        if not self._has_ended:  # what is found afterwards was not marked, and counts as reached
            self._routes.update(description.routes)
        large = [path for path, each in description.deferred.items() if each.kind == "content"]
        self._large_arrays += large
        self._unknown += description.unknown.items()
        self.needs_trace += description.unknown.values()
        self.has_gaps |= bool(description.unknown)
        for probe in description.places:
            if isinstance(probe, Probe) and probe.size > MAX_HASHED_BYTES:
                self.unchecked.append(f"{probe.path} has {probe.size} bytes, too many to compare")
        for deferred in description.deferred.values():
            self._wait_for(deferred)
        paths = [*description.unknown, *large]
        if description.routes.aliases:  # each is a new way to what was found before
            paths = [*(path for path, _ in self._unknown), *self._large_arrays]
        for path in paths:
            self._to_mark += self._routes.attributes_above(path)
        self._mark_attributes()
        self._read_reached_arrays()

    def _wait_for(self, deferred: Deferred) -> None:
        kind, path, owner, name = deferred
        if kind == "class":
            self.read(f"value:{path}")
        elif kind == "cache":
            self._watch_cache(deferred)
        elif kind != "content":
            use = owner.__code__ if kind == "function" else name
            if kind == "function":
                self._described_code.add(use)
            elif type(owner) is dict:
                self._to_mark.append((owner, name))
            self._waiting[use].append(f"value:{path}")
            if use in self._used:
                self.read_deferred(use)

    def _mark_attributes(self) -> None:
        if self._is_running:
            self._marks.add(self._to_mark)
            self._to_mark = []

    def _read_reached_arrays(self) -> None:
        for path in self._large_arrays:
            if self._routes.reaches(path, self._looked_up):
                self.read(f"value:{path}")

    def _watch_cache(self, deferred: Deferred) -> None:
        """What it holds counts only if it is called, but is described before it can be changed."""
        _, path, cache, was_empty = deferred
        if path in self._caches or queries.is_memoized_query(cache):
            return
        if was_empty:  # so only our own runs have filled it since
            cache.cache_clear()
        self._caches[path] = deferred, cache.cache_info()
        if not was_empty:
            with private.without_function_modes():
                contents = self._snapshot.reading(f"value:{path}")
            for inner in contents.deferred.values():
                if inner.kind == "cache":
                    self._watch_cache(inner)

    def _read_used_caches(self) -> None:
        watched = self._caches.values()
        used = [deferred for deferred, before in watched if deferred.owner.cache_info() != before]
        self.clear_filled_caches()
        for _, path, cache, was_empty in used:
            self.read(f"value:{path}")
            if not was_empty:
                name = getattr(cache, "__qualname__", path)
                self.needs_trace.append(f"{name} has results in a functools cache")
