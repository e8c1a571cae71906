"""A start from a record. Each stage raises `NotDirectError` where it is unsure."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import safetensors.torch
import torch

from graph_backend import _versions, devices
from graph_backend._errors import is_out_of_resources, summary
from graph_backend._log import logger
from graph_backend._torch_private import pytree
from graph_backend.cache.direct import DirectRecord
from graph_backend.cache.explain import reason_of
from graph_backend.cache.kv_plan import KVPlan
from graph_backend.cache.manifest import Entry, Files
from graph_backend.graphs.build import rounding
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.load import LoadedGraphs, Progress
from graph_backend.graphs.shapes import Sizes
from graph_backend.graphs.spec import DYNAMIC, GraphSpec
from graph_backend.runner.model.kv_cache import KVLayout
from graph_backend.runner.model.steps import Steps
from graph_backend.runner.serve.text import Text
from graph_backend.runner.start.base import ModelFacts, NotDirectError, Start
from graph_backend.runner.start.direct import chat_template, installation, probe, weights
from graph_backend.runner.start.direct.host_memory import HostMemory
from graph_backend.runner.start.direct.lookup import DirectLookup, unsure
from graph_backend.runner.start.direct.recipe import RECIPE, TENSORS, TOKENIZER, Recipe
from graph_backend.runner.start.direct.tokenizer import PlainTokenizer
from graph_backend.runner.start.dummy_runs import DummyRuns


class _Tokenizer(PlainTokenizer):
    """The first chat prompt imports transformers, which must not count as the program's import."""

    _has_imported = False

    def apply_chat_template(self, *arguments: Any, **keywords: Any) -> str:
        if self._has_imported:
            return super().apply_chat_template(*arguments, **keywords)
        self._has_imported = True
        with contextlib.suppress(NotDirectError), unsure("the installation cannot be read"):
            installation.begin_own_use()
        try:
            return super().apply_chat_template(*arguments, **keywords)
        finally:
            installation.end_own_use()


class DirectStart(Start):
    def __init__(self, lookup: DirectLookup, memory: HostMemory) -> None:
        self._lookup, self._device, self._memory = lookup, lookup.device.torch_device, memory
        # Any record will do for now: the others are for other weights' values or KV sizes.
        self._is_hashed = False
        self._unseen, self._seen = lookup.records(), list[DirectRecord]()
        self._use(next(self._records()))
        self.max_model_len = self._recipe.max_model_len
        with unsure("the tokenizer cannot be loaded"):
            self.text = Text(lookup.settings.model, self._tokenizer(), self._recipe.vocab_size)

    def load_weights(self) -> None:
        files, expected = self._lookup.files, self._recipe.weights
        with unsure("the weights cannot be loaded"):
            tensors = weights.load(expected, files.tensors(), self._device, self._memory)
            self._memory.release()
            self._find_weights()
            if self._recipe.weights != expected:
                # Parts are matched by value, so equal tensors in one checkpoint change the recipe.
                tensors.clear()
                expected = self._recipe.weights
                tensors = weights.load(expected, files.tensors(), self._device, self._memory)
            files.require_unchanged()
            buffers = safetensors.torch.load(self._files[TENSORS])
            for weight in (each for each in expected if not each.parts):
                tensors |= weights.placed(weight, buffers[weight.paths[0]].clone(), self._device)
        self._tensors = tensors

    def facts(self) -> ModelFacts:
        return self._recipe.facts

    def step_bytes(self, prefill_tokens: int) -> int:
        def unmeasured(rows: int, length: int) -> NoReturn:
            raise NotDirectError("no full start has measured the memory that steps take")

        with contextlib.suppress(NotDirectError):
            for record in self._records():
                if record is not self._record:
                    self._use(record)
                if self._recipe.step_bytes is not None:
                    return self._recipe.step_bytes
        return self._lookup.device.step_bytes(self._lookup.settings, prefill_tokens, unmeasured)

    def steps(self, layout: KVLayout, plan: KVPlan) -> Steps:
        self._find_entries(plan)
        caches = layout.allocate(plan.num_blocks, self._device)
        flat = [tensor for cache in caches for tensor in cache]
        self._tensors |= {path: flat[place] for path, place in self._recipe.caches.items()}
        return Steps(caches, self.max_model_len)

    def check(self, plan: KVPlan) -> None:
        """All that can be told with no loaded weights and no stored code."""
        self._find_weights()
        settings = self._lookup.settings
        if settings.kv_budget is None and settings.kv_cache_memory_bytes is None:
            self.step_bytes(1)
        self._find_entries(plan)

    def validate(self, dummy_runs: DummyRuns) -> None:
        """The full start that made the record has validated the model."""

    def load_graphs(
        self, spec: GraphSpec, dummy_runs: DummyRuns, progress: Progress | None
    ) -> LoadedGraphs:
        _versions.warn_if_untested("torch", torch.__version__)
        graphs = self._probed_graphs(spec, dummy_runs)
        self._lookup.store.mark_used(self._record, self._files)
        first_prefill = [graph.manifest.batch_size for graph, _ in graphs].index(DYNAMIC)
        self._prefills = [graph for graph, _ in graphs[first_prefill + 1 :]]
        loaded = self._serve(spec, [graph for graph, _ in graphs[: first_prefill + 1]])
        if progress:
            for report in loaded.reports:
                progress(report)
        return loaded

    def load_prefill(self, spec: GraphSpec) -> LoadedGraphs:
        """A record is only made where its graphs take all sizes."""
        assert spec.dynamic
        sizes = spec.dynamic.sizes
        return self._serve(spec, [next(each for each in self._prefills if each.holds_for(*sizes))])

    def _records(self) -> Iterator[DirectRecord]:
        for record in self._of_any_weights():
            if not (self._is_hashed and self._lookup.changed_weights(record)):
                yield record

    def _of_any_weights(self) -> Iterator[DirectRecord]:
        yield from self._seen
        for record in self._unseen:
            self._seen.append(record)
            yield record

    def _find_weights(self) -> None:
        """From here on, only the records of the weights that were read count."""
        self._is_hashed = True
        if changed := self._lookup.changed_weights(self._record):
            record = None
            with contextlib.suppress(NotDirectError):
                record = next(self._records(), None)
            if record is None:
                raise NotDirectError(reason_of(changed))
            self._use(record)

    def _use(self, record: DirectRecord) -> None:
        files = self._lookup.store.files(record)
        if files is None:
            raise NotDirectError("its record is damaged")
        self._record = record
        self._files: Files = files
        with unsure("its record cannot be read"):
            self._recipe = Recipe.decode(files[RECIPE])

    def _tokenizer(self) -> object:
        if facts := self._recipe.tokenizer:
            template = chat_template.find(self._lookup.files, facts.chat_template)
            facts = facts.model_copy(update={"chat_template": template})
            return _Tokenizer(self._files[TOKENIZER], facts)
        if not self._recipe.has_tokenizer:
            return None
        from graph_backend.runner.start.checkpoint import Checkpoint

        tokenizer = Checkpoint(self._lookup.name).tokenizer
        installation.end_own_use()
        return tokenizer

    def _find_entries(self, plan: KVPlan) -> None:
        record = None
        with contextlib.suppress(NotDirectError):
            record = next((each for each in self._records() if each.kv_plan == plan.id), None)
        if record is None:
            raise NotDirectError(
                f"no full start has recorded a KV cache of {plan.num_blocks} blocks"
            )
        if record is not self._record:
            self._use(record)
        store, self._entries = self._lookup.graph_store, dict[str, Entry]()
        for entry_id, key in self._record.entries.items():
            if (entry := store.entry(key, entry_id)) is None:
                raise NotDirectError(f"the entry {entry_id[:12]} is missing")
            self._entries[entry_id] = entry

    def _probed_graphs(self, spec: GraphSpec, dummy_runs: DummyRuns) -> list[tuple[Graph, Sizes]]:
        """No entry is blamed for a failure: the full start finds out whose fault it is."""
        compiler, expected = self._lookup.compiler, safetensors.torch.load(self._files[TENSORS])
        try:
            with devices.selected(self._device):
                graphs = [
                    (Graph(self._entries.pop(each.id), compiler, self._device), each.sizes)
                    for each in self._recipe.graphs
                ]
                got = probe.run(graphs, self._tensors, spec, dummy_runs)
            mismatches = (
                rounding.mismatch(got[g.manifest.id], expected[g.manifest.id], g.calling.precision)
                for g, _ in graphs
            )
            fault = next((f"its result {how}" for how in mismatches if how), None)
        except Exception as error:
            if is_out_of_resources(error):
                raise
            fault = summary(error)
        if fault:
            logger.warning(
                "a graph failed the check of a direct start (%s); starting in full", fault
            )
            raise NotDirectError(f"a graph failed its check ({fault})")
        return graphs

    def _serve(self, spec: GraphSpec, graphs: list[Graph]) -> LoadedGraphs:
        loaded, store = (
            LoadedGraphs(spec, self._tensors, None, self._device),
            self._lookup.graph_store,
        )
        for graph in graphs:
            loaded.output_trees[graph.calling.output_form] = pytree.tree_structure(0)  # the logits
            loaded.add(graph, "hit", store)
        loaded.note_usage(store)
        return loaded
