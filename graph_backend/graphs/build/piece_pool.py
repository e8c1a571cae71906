"""Compiling distinct pieces side by side, each at most once."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from graph_backend._counters import count
from graph_backend.cache.key import digest_json
from graph_backend.cache.kinds.graph import PieceRecord
from graph_backend.cache.layered import Cache
from graph_backend.compilers.base import Compiler, Files, Piece
from graph_backend.graphs.key import ingredients
from graph_backend.settings import from_variable


class Job(NamedTuple):
    """The compilation of one piece. One run of a compiler may give the results of several."""

    key: str
    results: Future[list[Files]]
    position: int
    is_from_store: bool = False

    def files(self) -> Files:
        return self.results.result()[self.position]


class PiecePool:
    """Python's share of compiling runs in the calling thread, the C++ compiler's in `MAX_JOBS`."""

    def __init__(self, compiler: Compiler, cache: Cache) -> None:
        self.max_jobs: int = from_variable("max_jobs")
        self._compiler, self._cache = compiler, cache
        self._identity = [ingredients.toolchain(), compiler.name, compiler.identity()]
        # Python's share takes longest, so it gets a core first. On Linux, nice is per thread.
        self._threads = ThreadPoolExecutor(self.max_jobs, "ascend-graph", os.nice, (5,))
        self._jobs: dict[str, Job] = {}

    def start(self, pieces: Iterable[Piece], threads: int, *, reuse: bool = True) -> list[Job]:
        """Shares the pieces that are not yet compiled among `threads` runs of the compiler."""
        keyed = [(digest_json([self._identity, piece.source]), piece) for piece in pieces]
        by_key = dict(keyed)
        missing = [key for key in by_key if not (reuse and self._is_known(key))]
        for first in range(min(threads, len(missing))):
            self._submit({key: by_key[key] for key in missing[first::threads]})
        count("pieces_reused", len(by_key) - len(missing))
        return [self._jobs[key] for key, _ in keyed]

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _is_known(self, key: str) -> bool:
        stored = self._cache.find(PieceRecord, key, self._cache.local)
        if key not in self._jobs and (found := self._cache.load_first(stored)):
            done: Future[list[Files]] = Future()
            done.set_result([found[1]])
            self._jobs[key] = Job(key, done, 0, is_from_store=True)
        return key in self._jobs

    def _submit(self, pieces: Mapping[str, Piece]) -> None:
        finish = self._compiler.lower(list(pieces.values()))
        # Every piece keeps its graph in readable form, for `show`.
        sources = [{"graph.py": piece.source.encode()} for piece in pieces.values()]

        def run() -> list[Files]:
            return [{**source, **files} for source, files in zip(sources, finish(), strict=True)]

        results = self._threads.submit(run)
        for position, key in enumerate(pieces):
            self._jobs[key] = Job(key, results, position)
        count("pieces_compiled", len(pieces))
