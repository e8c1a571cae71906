"""A started model: its weights, its KV cache, its graphs and the loop that serves from them."""

import bisect
import functools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from graph_backend import kv_sizing
from graph_backend.cache.key import digest_json
from graph_backend.graphs.dispatch import Dispatcher
from graph_backend.graphs.load import Progress
from graph_backend.graphs.lookup import GraphReport, Lookup
from graph_backend.graphs.spec import DYNAMIC, Call, GraphSpec
from graph_backend.kernels.library import KERNELS
from graph_backend.runner.model.kv_cache import KVLayout
from graph_backend.runner.model.npu_decode import NpuDecode
from graph_backend.runner.serve.batching import Scheduler
from graph_backend.runner.serve.reply import Reply
from graph_backend.runner.serve.request import Completion, Sampling
from graph_backend.runner.serve.sampling import Sampler
from graph_backend.runner.serve.serving import Serving
from graph_backend.runner.start.dummy_runs import DummyRuns
from graph_backend.runner.start.source import Source, refusing


class Engine:
    """Making one loads the weights and sizes the KV cache, before compiling can take any memory."""

    @torch.inference_mode(False)
    def __init__(self, source: Source) -> None:
        settings, _, device, self._cache = source.setup
        self.source, self.settings, self.device, self.text = source, settings, device, source.text
        self.why_not_direct: str | None = None
        self._reports: list[GraphReport] = []
        self.batch_sizes = settings.buckets()
        self.deferred_sizes: Sequence[int] = ()
        self.max_rows = self.batch_sizes[-1]
        wanted = settings.max_num_batched_tokens or device.max_num_batched_tokens
        self.max_prefill_tokens = min(wanted, self.max_rows * (self.text.max_model_len - 1))

        started = time.perf_counter()
        source.load_weights()
        self._weights_ready = time.perf_counter()
        self.seconds = {"weights": self._weights_ready - started, "graphs": 0.0}

        self.facts = source.facts()
        block_size = settings.block_size or device.block_size
        layout = KVLayout(self.facts.layers, block_size, getattr(torch, self.facts.dtype))
        self.kv_cache = self._size_kv_cache(layout)
        plan = self.kv_cache.plan
        self.steps = source.steps(layout.allocate(plan.num_blocks, device.torch_device), plan)
        self.dummy_runs = DummyRuns(self.steps, self.text.vocab_size, self.text.max_model_len)
        scheduler = Scheduler(self.max_rows, self.max_prefill_tokens, plan.num_blocks, block_size)
        self.serving = Serving(self.steps, scheduler, device)

    @property
    def graphs(self) -> list[GraphReport]:
        return [each for each in self._reports if each.batch_size != DYNAMIC]

    @property
    def prefill_graphs(self) -> list[GraphReport]:
        return [each for each in self._reports if each.batch_size == DYNAMIC]

    @torch.inference_mode(False)
    def load_graphs(self, progress: Progress | None = None, rows: int | None = None) -> None:
        """Makes the graphs ready for steps of up to `rows`, and has all steps run through them."""
        load = functools.partial(self.source.load_graphs, self.dummy_runs)
        needed = bisect.bisect_left(self.batch_sizes, rows or self.max_rows) + 1
        self.deferred_sizes = self.batch_sizes[needed:]
        self.loaded = load(replace(self.spec(), batch_sizes=self.batch_sizes[:needed]), progress)
        dispatcher = Dispatcher(self.loaded, watch="nothing", load=load)
        with refusing(self.settings.model):
            dispatcher.require_padding()
        for sizes in self._extreme_prefills():
            dispatcher.cover(sizes)
        kv_sizing.record(self._cache, self.kv_cache.plan)
        self.serving.decode = self.serving.prefill = dispatcher
        if self.steps.device.type == "npu":
            self.serving.decode = NpuDecode(self.steps, dispatcher, self.max_prefill_tokens)
        self._reports = dispatcher.reports
        self.seconds["graphs"] = time.perf_counter() - self._weights_ready

    @torch.inference_mode(False)
    def load_deferred(self, progress: Progress | None = None) -> None:
        """Builds the larger batch sizes for later starts. This engine does not serve from them."""
        started = time.perf_counter()
        spec = replace(self.spec(), batch_sizes=self.deferred_sizes, dynamic=None)
        self._reports += self.source.load_graphs(self.dummy_runs, spec, progress).reports
        self.seconds["graphs"] += time.perf_counter() - started

    def find_graphs(self) -> list[dict[str, Any]]:
        """Finds out what `load_graphs` would load. Returns the reason for each miss."""
        self._reports, misses = Lookup(self.spec(), self.settings, self._cache).check()
        return misses

    def generate(
        self, prompts: Sequence[Sequence[int]], samplings: Sequence[Sampling]
    ) -> list[Completion]:
        return self.serving.generate(list(map(self._reply, prompts, samplings)))

    def stream(self, prompt: Sequence[int], sampling: Sampling) -> Iterator[Completion]:
        return self.serving.stream(self._reply(prompt, sampling))

    def spec(self) -> GraphSpec:
        """Describes a decode graph for each batch size, and a prefill graph for any size."""
        dummy_runs, plan = self.dummy_runs, self.kv_cache.plan
        return GraphSpec(
            model=self.steps,
            label=self.settings.model,
            batch_sizes=self.batch_sizes,
            example=lambda size: Call(dummy_runs.decode_inputs(size)),
            axes=[[0]] * 5,
            ingredients={"kv_cache_bytes": str(plan.bytes)},
            settings={
                "max_model_len": str(self.text.max_model_len),
                "dtype": self.facts.dtype,
                "block_size": str(self.steps.block_size),
                "max_num_seqs": str(self.max_rows),
                "kv_cache_memory_bytes": str(self.settings.kv_cache_memory_bytes or "auto"),
            },
            kv_plan=plan.id,
            scratch=dummy_runs.scratch,
            validate=functools.partial(self.source.validate, dummy_runs),
            kernels=list(KERNELS),  # so that no other model has to build one
            dynamic=dummy_runs.prefill(),
        )

    def _reply(self, prompt: Sequence[int], sampling: Sampling) -> Reply:
        sampler = Sampler(sampling, prompt, self.device.torch_device)
        return Reply(prompt, sampler, self.text, self.facts.end_tokens)

    def _extreme_prefills(self) -> list[tuple[int, int]]:
        """Returns tokens and sequences at which a model or an operator may need another graph."""
        tokens = self.max_prefill_tokens
        sequences = min(self.max_rows, tokens)
        longest = min(tokens, self.text.max_model_len - 1)
        return [(tokens, sequences), (longest, 1), (sequences, sequences), (1, 1)]

    def _size_kv_cache(self, layout: KVLayout) -> kv_sizing.KVSizing:
        one_sequence = layout.blocks_for(self.text.max_model_len)
        demand = kv_sizing.KVDemand(layout.block_bytes, one_sequence, one_sequence * self.max_rows)
        facts, device = self.facts, self.device.torch_device.type
        scope = digest_json([facts.architecture, facts.parameters, repr(layout), device])

        def measure() -> int:
            step_bytes = self.source.step_bytes(self.max_prefill_tokens)
            return self.device.kv_budget(self.settings, step_bytes)

        return kv_sizing.choose(self.settings, self._cache, scope, demand, measure)
