"""A graph's life: key, find, trace, partition, compile, verify, publish, load."""

from graph_backend import _requirements, devices
from graph_backend._errors import CacheMissError
from graph_backend._gc import without_full_collections
from graph_backend._stack import with_large_stack
from graph_backend.cache.layered import Cache
from graph_backend.graphs import locking
from graph_backend.graphs.load import LoadedGraphs, ModelLoader, Progress
from graph_backend.graphs.lookup import Lookup
from graph_backend.graphs.spec import DYNAMIC, GraphSpec
from graph_backend.settings import Settings


@_requirements.naming_the_tested_version()
@locking.loading()
def load_or_build(
    spec: GraphSpec, settings: Settings, cache: Cache, progress: Progress | None = None
) -> LoadedGraphs:
    """Loads a graph for each bucket from the cache, after building those that it lacks."""
    lookup = Lookup(spec, settings, cache)  # makes each size's key, with no trace
    with devices.selected(lookup.device):
        return _load_or_build(lookup, ModelLoader(lookup, progress), settings)


@with_large_stack
def _load_or_build(lookup: Lookup, loader: ModelLoader, settings: Settings) -> LoadedGraphs:
    spec, cache = lookup.spec, lookup.cache
    missing = loader.load_cached()
    if not missing:
        return loader.finish()
    if settings.no_compile:
        lookup.report_misses(missing)
        raise CacheMissError(
            f"{spec.label} has no cached graph for {spec.buckets_text(missing)}, and compiling "
            "is ruled out; run `graph-cache warm` with the same settings"
        )

    with cache.building(lookup.keys.model_digest):
        missing = loader.load_cached()  # another process may have built them meanwhile
        if not missing:
            return loader.finish()
        lookup.report_misses(missing)

        from graph_backend.graphs.build.builder import Builder  # a warm start never imports it

        with without_full_collections(), Builder(lookup, len(missing)) as builder:
            # A dynamic graph takes longest to check. Size 1 can share a trace, but not give one.
            order = sorted(missing, key=lambda size: (size != DYNAMIC, -size))
            for size in order:
                trace = lookup.traces.for_size(size)
                program = builder.partition(trace, size)
                builder.start_compiling(program)
                # Each is published as soon as it is ready, so that an interrupted run keeps it.
                for compiled in builder.take_compiled(wait=size == order[-1]):
                    entry, output_tree = builder.verify(compiled)
                    stored = cache.publish(entry.record, entry.files)
                    loader.load_built(stored, entry, output_tree)
    return loader.finish()
