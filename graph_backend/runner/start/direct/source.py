"""A direct start's source: the record of a full start, in place of a model."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch

from graph_backend import _versions, devices
from graph_backend._errors import DamagedError
from graph_backend._log import logger
from graph_backend._torch_private import pytree
from graph_backend.cache.explain import reason_of
from graph_backend.cache.kinds.graph import GraphFiles, GraphRecord
from graph_backend.cache.kinds.kv_plan import KVPlan
from graph_backend.compilers.base import Compiler
from graph_backend.graphs.build import rounding
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.load import LoadedGraphs, Loader, Progress
from graph_backend.graphs.shapes import Sizes
from graph_backend.graphs.spec import GraphSpec
from graph_backend.runner.model.kv_cache import LayerCache
from graph_backend.runner.model.steps import Steps
from graph_backend.runner.serve.text import Text
from graph_backend.runner.start.direct import installation, tokenizer, weights
from graph_backend.runner.start.direct.lookup import DirectLookup, FoundRecord, full_start_if
from graph_backend.runner.start.direct.read_ahead import ReadAhead
from graph_backend.runner.start.direct.recipe import TOKENIZER, probe
from graph_backend.runner.start.dummy_runs import DummyRuns
from graph_backend.runner.start.source import ModelFacts, NotDirectError, Source


class DirectSource(Source):
    """Each method raises `NotDirectError` where it cannot be sure to do what a full start would.

    The records of one key differ in their weights' values and KV sizes. It begins with any of
    them, and moves to the right one as those become known.
    """

    def __init__(self, lookup: DirectLookup, ahead: ReadAhead) -> None:
        self.setup, self.lookup, self._ahead = lookup.setup, lookup, ahead
        self._device = self.setup.device.torch_device
        self.record = lookup.first_record()
        name, recipe = self.setup.settings.model, self.record.recipe
        with full_start_if("the tokenizer cannot be loaded"):
            self.text = Text(name, self._tokenizer(), recipe.vocab_size, recipe.max_model_len)

    def load_weights(self) -> None:
        files, expected = self.lookup.files, self.record.recipe.weights
        with full_start_if("the weights cannot be loaded"):
            self.tensors = weights.load(expected, files.tensors(), self._device, self._ahead)
            self._ahead.release()
            self._use_record_of_weights()
            if self.record.recipe.weights != expected:
                # Parts are matched by value, so equal tensors in one checkpoint change the recipe.
                self.tensors.clear()
                expected = self.record.recipe.weights
                self.tensors = weights.load(expected, files.tensors(), self._device, self._ahead)
            files.require_unchanged()
            for buffer in (each for each in expected if not each.parts):
                values = self.record.tensors[buffer.paths[0]].clone()
                self.tensors |= weights.placed(buffer, values, self._device)

    def facts(self) -> ModelFacts:
        return self.record.recipe.facts

    def step_bytes(self, prefill_tokens: int) -> int:
        def refuse(rows: int, length: int) -> NoReturn:
            raise NotDirectError("no full start has measured the memory that steps take")

        with contextlib.suppress(NotDirectError):
            for record in self._records_of_weights():
                if record.recipe.step_bytes is not None:
                    return record.recipe.step_bytes
        return self.setup.device.step_bytes(self.setup.settings, prefill_tokens, refuse)

    def steps(self, caches: list[LayerCache], plan: KVPlan) -> Steps:
        self._use_record_of_plan(plan)
        flat = [tensor for cache in caches for tensor in cache]
        self.tensors |= {path: flat[place] for path, place in self.record.recipe.caches.items()}
        return Steps(caches, self.text.max_model_len)

    def validate(self, dummy_runs: DummyRuns) -> None:
        """The full start that made the record has validated the model."""

    def load_graphs(
        self, dummy_runs: DummyRuns, spec: GraphSpec, progress: Progress | None = None
    ) -> LoadedGraphs:
        _versions.warn_if_untested("torch", torch.__version__)
        loaded = LoadedGraphs(spec, self.tensors, None, self._device)
        with devices.selected(self._device):
            loader = _RecordLoader(self, loaded, dummy_runs, progress)
            if missing := loader.load_cached():
                raise NotDirectError(f"its record has no graph for {spec.buckets_text(missing)}")
            return loader.finish()

    def check(self, plan: KVPlan) -> None:
        """Raises where a start would, as far as that shows with no weights and no stored code."""
        self._use_record_of_weights()
        settings = self.setup.settings
        if settings.kv_budget is None and settings.kv_cache_memory_bytes is None:
            self.step_bytes(1)
        self._use_record_of_plan(plan)

    def _tokenizer(self) -> object:
        recipe = self.record.recipe
        if recipe.tokenizer:
            return tokenizer.load(self.record.files[TOKENIZER], recipe.tokenizer, self.lookup.files)
        if not recipe.has_tokenizer:
            return None
        from graph_backend.runner.start.checkpoint import Checkpoint

        unusual = Checkpoint(self.setup.name).tokenizer
        installation.end_own_use()
        return unusual

    def _records_of_weights(self) -> Iterator[FoundRecord]:
        return (each for each in self.lookup.records() if not self.lookup.changed_weights(each))

    def _use_record_of_weights(self) -> None:
        if changed := self.lookup.changed_weights(self.record):
            self._use_first(self._records_of_weights(), reason_of(changed))

    def _use_record_of_plan(self, plan: KVPlan) -> None:
        self._use_first(
            (each for each in self._records_of_weights() if each.stored.uses["kv_plan"] == plan.id),
            f"no full start has recorded a KV cache of {plan.num_blocks} blocks",
        )
        self.entries = dict[tuple[int, Sizes], GraphFiles]()  # by batch size and a prefill's sizes
        cache, keys = self.setup.cache, self.record.stored.needs
        for graph in self.record.recipe.graphs:
            of_key = cache.find(GraphRecord, keys[graph.id])
            found = cache.load_first(each for each in of_key if each.record.id == graph.id)
            if found is None:
                raise NotDirectError(f"the entry {graph.id[:12]} is missing")
            self.entries[found[0].batch_size, graph.sizes] = GraphFiles(*found)

    def _use_first(self, records: Iterator[FoundRecord], why_none: str) -> None:
        if (record := next(records, None)) is None:
            raise NotDirectError(why_none)
        self.record = record


class _RecordLoader(Loader):
    """Takes the entries that a record names. Each must give the logits that it gave back then."""

    def __init__(
        self,
        source: DirectSource,
        loaded: LoadedGraphs,
        dummy_runs: DummyRuns,
        progress: Progress | None,
    ) -> None:
        super().__init__(loaded, source.setup.cache, progress)
        self._source, self._dummy_runs = source, dummy_runs

    def _find(self, size: int) -> tuple[GraphFiles, Compiler] | None:
        dynamic = self._loaded.spec.dynamic_of(size)
        entry = self._source.entries.pop((size, dynamic.sizes if dynamic else ()), None)
        return (entry, self._source.lookup.compiler) if entry else None

    def _warm_up(self, graph: Graph) -> None:
        got = probe(graph, self._loaded, self._dummy_runs)
        expected = self._source.record.tensors[graph.record.id]
        if mismatch := rounding.mismatch(got, expected, graph.calling.precision):
            raise DamagedError(f"its result {mismatch}")

    def _compare(self, graph: Graph) -> Any:
        self._warm_up(graph)
        return pytree.tree_structure(0)  # the result is the logits alone

    def _reject(self, record: GraphRecord, reason: str) -> NoReturn:
        """No entry is blamed: the full start finds out whose fault it is."""
        logger.warning("a graph failed the check of a direct start (%s); starting in full", reason)
        raise NotDirectError(f"a graph failed its check ({reason})")
