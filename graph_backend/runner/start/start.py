"""Starts the runner: directly where a full start has recorded how, and in full where not.

This module imports no torch, so that the weights can be read during that import.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from graph_backend import _requirements
from graph_backend._gc import without_full_collections, without_garbage_collection
from graph_backend._log import logger
from graph_backend._stack import with_large_stack
from graph_backend.runner.serve.text import Text
from graph_backend.runner.start.direct.read_ahead import ReadAhead
from graph_backend.runner.start.location import ModelName
from graph_backend.settings import Settings

if TYPE_CHECKING:
    from graph_backend.graphs.load import Progress
    from graph_backend.runner.engine import Engine


class FirstUse(NamedTuple):
    """Work that waits only for the graphs that it needs. The others are built after it."""

    rows: int  # at most, in a step
    serve: Callable[["Engine"], None]


@with_large_stack
@_requirements.naming_the_tested_version()
def start(
    settings: Settings,
    *,
    direct: bool = True,
    before_weights: Callable[[Text], None] = lambda text: None,
    progress: Callable[[], AbstractContextManager["Progress | None"]] = contextlib.nullcontext,
    first: FirstUse | None = None,
) -> "Engine":
    """Returns an engine that is ready to serve.

    `before_weights` gets the tokenizer, so that it can refuse a prompt before any weight is read.
    `progress` surrounds the loading of the graphs. Both are used again if a direct start gives up.
    """
    name, ahead = ModelName(settings.model, settings.revision), ReadAhead()
    if direct:
        ahead.begin(settings, name)
    with _importing_torch():
        from graph_backend.runner.engine import Engine
        from graph_backend.runner.start.direct import installation
        from graph_backend.runner.start.direct.lookup import DirectLookup
        from graph_backend.runner.start.direct.source import DirectSource
        from graph_backend.runner.start.source import NotDirectError, Setup, Source

    def start_from(source: Source, rows: int | None = None) -> Engine:
        before_weights(source.text)
        engine = Engine(source)
        if settings.graph_mode:
            with progress() as advance:
                engine.load_graphs(advance, rows)
        else:
            source.validate(engine.dummy_runs)
        return engine

    ahead.stop()
    setup = Setup.of(settings, name)
    lookup, recorded, why_not_direct = DirectLookup(setup, ahead.files), None, None
    try:
        if direct:
            engine = start_from(recorded := DirectSource(lookup, ahead))
            lookup.mark_used(recorded.record)
            if first:
                first.serve(engine)
            return engine
    except NotDirectError as error:
        why_not_direct = str(error)
    ahead.release()
    if recorded:
        del recorded
        gc.collect()  # or its weights would stay beside the new ones

    with without_full_collections():
        _requirements.require_transformers()
        from graph_backend.runner.start.full import FullSource

        # Where a miss is an error, it must come before any reply.
        rows = first.rows if first and not settings.no_compile else None
        engine = start_from(full := FullSource(setup), rows)
        engine.why_not_direct = why_not_direct
    if first:
        first.serve(engine)
    if engine.deferred_sizes:
        with progress() as advance:
            engine.load_deferred(advance)
    if why_not_direct and {graph.status for graph in engine.graphs} == {"hit"}:
        logger.info("this start was a full one, since %s", why_not_direct)
    if lookup.can_publish():
        from graph_backend.runner.start.direct.recording import record

        record(lookup, full, engine)
        installation.end_own_use()
    elif not settings.graph_mode:
        installation.end_own_use()
    return engine


@_requirements.naming_the_tested_version()
def check(
    settings: Settings, before_weights: Callable[[Text], None]
) -> tuple["Engine", list[dict[str, Any]]]:
    """Finds out what a start would load, and why each miss would be one. Writes nothing."""
    with _importing_torch():
        from graph_backend.runner.engine import Engine
        from graph_backend.runner.start.direct.lookup import DirectLookup
        from graph_backend.runner.start.direct.source import DirectSource
        from graph_backend.runner.start.source import NotDirectError, Setup

    setup = Setup.of(settings, writable=False)
    lookup = DirectLookup(setup)
    _requirements.require_transformers()
    from graph_backend.runner.start.full import FullSource

    source = FullSource(setup)
    before_weights(source.text)
    engine = Engine(source)
    misses = engine.find_graphs()
    try:
        DirectSource(lookup, ReadAhead()).check(engine.kv_cache.plan)
    except NotDirectError as error:
        engine.why_not_direct = str(error)
    return engine, misses


@contextlib.contextmanager
def _importing_torch() -> Iterator[None]:
    with without_garbage_collection():  # it would take a tenth of torch's import
        _requirements.require_torch()
        yield
