"""The runner's start, stage by stage, and its serving loop."""

import functools
import itertools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from graph_backend import devices, kv_sizing
from graph_backend._errors import InputError
from graph_backend._log import tell
from graph_backend.cache.key import digest_json
from graph_backend.cache.store import GraphStore
from graph_backend.graphs.dispatch import GraphSet
from graph_backend.graphs.loading import Progress
from graph_backend.graphs.lookup import GraphReport, Lookup
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.spec import Call, GraphSpec
from graph_backend.runner import architecture
from graph_backend.runner.batching import Batch, Request
from graph_backend.runner.checkpoint import Checkpoint, Prompt
from graph_backend.runner.kv_cache import KVLayout
from graph_backend.runner.request import Completion, Sampling
from graph_backend.runner.sampling import Sampler
from graph_backend.runner.steps import DummyRuns, Steps
from graph_backend.settings import Settings, from_variable


class Engine:
    """Creating one reads no weights. Then comes `load`, and then `prepare` or `check`."""

    def __init__(self, settings: Settings) -> None:
        kv_sizing.tolerance_bytes()  # a bad value is refused before any weight is read
        self.device = devices.choose(settings.device)
        self.checkpoint = Checkpoint(settings.model)
        self.settings = settings.model_copy(update={"model": self.checkpoint.name})
        self.batch_sizes = settings.buckets()
        self.max_rows = self.batch_sizes[-1]
        architecture.require_attention_only(self.checkpoint.config, self.checkpoint.name)
        config = self.checkpoint.text_config
        self.max_model_len = architecture.max_model_len(config, settings.max_model_len)
        self.graphs: list[GraphReport] = []
        self.seconds = {"weights": 0.0, "graphs": 0.0}
        self.step_counts = {"graph": 0, "eager": 0}
        self._lock = threading.Lock()
        self._observing = from_variable("log_step_times")

    def encode(self, prompts: Sequence[Prompt], *, chat: bool = False) -> list[list[int]]:
        encoded = []
        for number, prompt in enumerate(prompts, 1):
            if self.checkpoint.is_far_over(prompt, self.max_model_len):
                raise self._too_long(number, f"over {2 * self.max_model_len}")
            tokens = self.checkpoint.encode(prompt, chat=chat)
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
        caches = layout.allocate(self.kv_cache.plan.num_blocks, self.device.torch_device)
        self.steps = Steps(model, caches, self.max_model_len)
        self._dummy_runs = DummyRuns(self.steps, name, self.max_model_len)
        self.decode: Callable[..., torch.Tensor] = self.steps
        stops = getattr(model.generation_config, "eos_token_id", None)
        self._end_tokens = frozenset([stops] if isinstance(stops, int) else stops or ())

    @torch.inference_mode(False)
    def prepare(self, progress: Progress | None = None) -> None:
        """Make every graph ready."""
        if not self.settings.graph_mode:
            self._dummy_runs.require_stock_result()
            return
        self._dummy_runs.fill_scratch(self._probe.samples)
        self.loaded = load_or_build(self._spec(), self.settings, self._store, progress)
        graphs = GraphSet(self.loaded, watch="nothing")
        for rows in range(1, self.max_rows):
            with architecture.refusing(self.checkpoint.name):
                graphs.bucket_for(rows)
        self._store.record(self.kv_cache.plan)
        self.decode = graphs
        self.graphs = self.loaded.reports
        self.seconds["graphs"] = time.perf_counter() - self._weights_ready

    def check(self) -> list[dict[str, Any]]:
        """Find out what `prepare` would load. Returns the reason for each miss."""
        self.graphs, misses = Lookup(self._spec(), self.settings, self._store).check()
        return misses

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
        )

    def generate(self, prompts: Sequence[Sequence[int]], sampling: Sampling) -> list[Completion]:
        stops = sampling.stop_token_ids | (frozenset() if sampling.ignore_eos else self._end_tokens)
        requests = [
            Request(
                prompt,
                min(sampling.max_tokens, self.max_model_len - len(prompt)),
                Sampler(sampling),
                stops,
            )
            for prompt in prompts
        ]
        num_blocks = self.kv_cache.plan.num_blocks
        batch = Batch(requests, self.max_rows, num_blocks, self.steps.block_size)
        with self._lock, torch.no_grad(), devices.selected(self.device.torch_device):
            while batch.waiting or batch.running:
                while request := batch.admit():
                    batch.advance(request, self.steps.prefill(request.prompt, request.blocks).cpu())
                if batch.running:
                    self._decode_step(batch)
        return [self._completion(request) for request in requests]

    def _decode_step(self, batch: Batch) -> None:
        running, times = list(batch.running), [self._now()]
        inputs = self.steps.decode_inputs([request.row for request in running])
        times.append(self._now())
        logits = self.decode(*inputs)
        times.append(self._now())
        for request, row in zip(running, logits.cpu(), strict=True):
            batch.advance(request, row)
        if self._observing:
            prepare, forward, sample = (b - a for a, b in itertools.pairwise([*times, self._now()]))
            tell(
                f"decode step of {len(running)}: prepare {prepare:.2f} ms, "
                f"forward {forward:.2f} ms, sample {sample:.2f} ms"
            )
        self.step_counts["eager" if self.decode is self.steps else "graph"] += 1

    def _now(self) -> float:
        if self._observing:
            self.device.synchronize()
        return time.perf_counter() * 1000

    def _completion(self, request: Request) -> Completion:
        if request.has_stopped:
            return Completion(self.checkpoint.decode(request.output[:-1]), request.output, "stop")
        return Completion(self.checkpoint.decode(request.output), request.output, "length")

    def _size_kv_cache(self, model: Any, layout: KVLayout) -> kv_sizing.KVSizing:
        one_sequence = layout.blocks_for(self.max_model_len)
        demand = kv_sizing.KVDemand(layout.block_bytes, one_sequence, one_sequence * self.max_rows)
        weights = sum(parameter.numel() for parameter in model.parameters())
        scope = digest_json([type(model).__name__, weights, repr(layout), model.device.type])

        def measure() -> int:
            dummy_run = functools.partial(architecture.dummy_run, model)
            return self.device.kv_budget(self.settings, self.max_model_len, dummy_run)

        return kv_sizing.choose(self.settings, self._store, scope, demand, measure)
