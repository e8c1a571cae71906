"""The runner's start, stage by stage."""

import functools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from graph_backend import devices, kv_sizing
from graph_backend._errors import InputError
from graph_backend.cache.key import digest_json
from graph_backend.cache.store import GraphStore
from graph_backend.graphs.dispatch import GraphSet
from graph_backend.graphs.dynamic import DynamicGraphSet
from graph_backend.graphs.loading import Progress
from graph_backend.graphs.lookup import GraphReport, Lookup
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.spec import DYNAMIC, Call, GraphSpec
from graph_backend.runner import architecture
from graph_backend.runner.batching import Scheduler
from graph_backend.runner.checkpoint import Checkpoint, Prompt
from graph_backend.runner.dummy_runs import DummyRuns
from graph_backend.runner.kv_cache import KVLayout
from graph_backend.runner.reply import Reply
from graph_backend.runner.request import Completion, Sampling
from graph_backend.runner.serving import Serving
from graph_backend.runner.steps import Steps
from graph_backend.settings import Settings


class Engine:
    """Creating one reads no weights. Then comes `load`, and then `prepare` or `check`."""

    def __init__(self, settings: Settings) -> None:
        kv_sizing.tolerance_bytes()  # a bad value is refused before any weight is read
        self.device = devices.choose(settings.device)
        self.checkpoint = Checkpoint(settings.model, settings.revision)
        self.settings = settings.model_copy(update={"model": self.checkpoint.name})
        self.batch_sizes = settings.buckets()
        self.max_rows = self.batch_sizes[-1]
        architecture.require_attention_only(self.checkpoint.config, self.checkpoint.name)
        config = self.checkpoint.text_config
        self.max_model_len = architecture.max_model_len(config, settings.max_model_len)
        wanted = settings.max_num_batched_tokens or self.device.max_num_batched_tokens
        self.max_prefill_tokens = min(wanted, self.max_rows * (self.max_model_len - 1))
        self.graphs: list[GraphReport] = []
        self.prefill_graphs: list[GraphReport] = []
        self.seconds = {"weights": 0.0, "graphs": 0.0}

    def encode(self, prompts: Sequence[Prompt], *, chat: bool = False) -> list[list[int]]:
        encoded = []
        for number, given in enumerate(prompts, 1):
            templated = self.checkpoint.templated(given, chat=chat)
            prompt = given if templated is None else templated
            if self.checkpoint.is_far_over(prompt, self.max_model_len):
                raise self._too_long(number, f"over {2 * self.max_model_len}")
            tokens = self.checkpoint.encode(prompt, add_special_tokens=templated is None)
            if not tokens:
                raise InputError(f"prompt {number} is empty; give it at least one token")
            if len(tokens) >= self.max_model_len:
                raise self._too_long(number, len(tokens))
            encoded.append(tokens)
        return encoded

    def _too_long(self, number: int, tokens: object) -> InputError:
        return InputError(
            f"prompt {number} has {tokens} tokens, and max_model_len is {self.max_model_len} "
            "with the reply; shorten it or raise max_model_len"
        )

    @torch.inference_mode(False)
    def load(self, *, writable: bool = True) -> None:
        """Load the weights and size the KV cache, before compiling can take any memory."""
        settings, name, started = self.settings, self.checkpoint.name, time.perf_counter()
        dtype = self.device.dtype(
            settings.dtype, getattr(self.checkpoint.text_config, "dtype", None)
        )
        model = self.checkpoint.load(dtype, self.device.torch_device)
        self._weights_ready = time.perf_counter()
        self.seconds["weights"] = self._weights_ready - started
        block_size = settings.block_size or self.device.block_size
        self._probe = architecture.adapt(model, name)
        layout = KVLayout(self._probe.shapes, block_size, dtype)
        self._store = GraphStore.of(settings, writable=writable)
        self.kv_cache = self._size_kv_cache(model, layout)
        num_blocks = self.kv_cache.plan.num_blocks
        caches = layout.allocate(num_blocks, self.device.torch_device)
        self.steps = Steps(model, caches, self.max_model_len)
        self._dummy_runs = DummyRuns(self.steps, name, self.max_model_len)
        scheduler = Scheduler(self.max_rows, self.max_prefill_tokens, num_blocks, block_size)
        self.serving = Serving(self.steps, scheduler, self.device)
        stops = getattr(model.generation_config, "eos_token_id", None)
        self._end_tokens = frozenset([stops] if isinstance(stops, int) else stops or ())

    @torch.inference_mode(False)
    def prepare(self, progress: Progress | None = None) -> None:
        """Make every graph ready."""
        if not self.settings.graph_mode:
            self._dummy_runs.require_stock_result()
            return
        self._dummy_runs.fill_scratch(self._probe.samples)
        load = functools.partial(load_or_build, settings=self.settings, store=self._store)
        self.loaded = load(self._spec(), progress=progress)
        decode = GraphSet(self.loaded, watch="nothing")
        for rows in range(1, self.max_rows):
            with architecture.refusing(self.checkpoint.name):
                decode.bucket_for(rows)
        prefill = DynamicGraphSet(self.loaded, load, {}, watch="nothing")
        for sizes in self._extreme_prefills():
            prefill.cover(sizes)
        self._store.record(self.kv_cache.plan)
        self.serving.decode, self.serving.prefill = decode, prefill
        self.graphs = [each for each in self.loaded.reports if each.batch_size != DYNAMIC]
        self.prefill_graphs = prefill.reports
        self.seconds["graphs"] = time.perf_counter() - self._weights_ready

    def check(self) -> list[dict[str, Any]]:
        """Find out what `prepare` would load. Returns the reason for each miss."""
        reports, misses = Lookup(self._spec(), self.settings, self._store).check()
        self.graphs = [each for each in reports if each.batch_size != DYNAMIC]
        self.prefill_graphs = [each for each in reports if each.batch_size == DYNAMIC]
        return misses

    def generate(
        self, prompts: Sequence[Sequence[int]], samplings: Sequence[Sampling]
    ) -> list[Completion]:
        return self.serving.generate(list(map(self._reply, prompts, samplings)))

    def stream(self, prompt: Sequence[int], sampling: Sampling) -> Iterator[Completion]:
        return self.serving.stream(self._reply(prompt, sampling))

    def _reply(self, prompt: Sequence[int], sampling: Sampling) -> Reply:
        return Reply(prompt, sampling, self.checkpoint, self._end_tokens, self.max_model_len)

    def _extreme_prefills(self) -> list[tuple[int, int]]:
        """As tokens and sequences. A model or an operator's limit may need another graph there."""
        tokens = self.max_prefill_tokens
        sequences = min(self.max_rows, tokens)
        longest = min(tokens, self.max_model_len - 1)
        return [(tokens, sequences), (longest, 1), (sequences, sequences), (1, 1)]

    def _spec(self) -> GraphSpec:
        dummy_runs, plan = self._dummy_runs, self.kv_cache.plan
        return GraphSpec(
            model=self.steps,
            label=self.checkpoint.name,
            batch_sizes=self.batch_sizes,
            example=lambda size: Call(dummy_runs.decode_inputs(size)),
            axes=[[0]] * 5,
            ingredients={"kv_cache_bytes": str(plan.bytes)},
            settings={
                "max_model_len": str(self.max_model_len),
                "dtype": str(self.steps.model.dtype).removeprefix("torch."),
                "block_size": str(self.steps.block_size),
                "max_num_seqs": str(self.max_rows),
                "kv_cache_memory_bytes": str(self.settings.kv_cache_memory_bytes or "auto"),
            },
            kv_plan=plan.id,
            scratch=dummy_runs.scratch,
            validate=dummy_runs.require_stock_result,
            dynamic=dummy_runs.prefill(),
        )

    def _size_kv_cache(self, model: Any, layout: KVLayout) -> kv_sizing.KVSizing:
        one_sequence = layout.blocks_for(self.max_model_len)
        demand = kv_sizing.KVDemand(layout.block_bytes, one_sequence, one_sequence * self.max_rows)
        weights = sum(parameter.numel() for parameter in model.parameters())
        scope = digest_json([type(model).__name__, weights, repr(layout), model.device.type])

        def measure() -> int:
            dummy_run = functools.partial(architecture.dummy_run, model, self.max_model_len)
            return self.device.kv_budget(self.settings, self.max_prefill_tokens, dummy_run)

        return kv_sizing.choose(self.settings, self._store, scope, demand, measure)
