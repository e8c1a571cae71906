"""The runner's start, stage by stage."""

import functools
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from graph_backend import _requirements, devices, kv_sizing
from graph_backend._errors import InputError
from graph_backend._log import logger
from graph_backend.cache.key import digest_json
from graph_backend.cache.store import GraphStore
from graph_backend.graphs.dispatch import GraphSet
from graph_backend.graphs.dynamic import DynamicGraphSet
from graph_backend.graphs.load import Progress
from graph_backend.graphs.lookup import GraphReport, Lookup
from graph_backend.graphs.spec import DYNAMIC, Call, GraphSpec
from graph_backend.runner.model.kv_cache import KVLayout
from graph_backend.runner.model.npu_decode import NpuDecode
from graph_backend.runner.serve.batching import Scheduler
from graph_backend.runner.serve.reply import Reply
from graph_backend.runner.serve.request import Completion, Sampling
from graph_backend.runner.serve.sampling import Sampler
from graph_backend.runner.serve.serving import Serving
from graph_backend.runner.serve.text import Prompt
from graph_backend.runner.start import location
from graph_backend.runner.start.base import NotDirectError, Start, refusing
from graph_backend.runner.start.direct.host_memory import HostMemory
from graph_backend.runner.start.direct.lookup import DirectLookup
from graph_backend.runner.start.direct.start import DirectStart
from graph_backend.runner.start.dummy_runs import DummyRuns
from graph_backend.settings import Settings, from_variable

if TYPE_CHECKING:
    from graph_backend.runner.start.full import FullStart


class Engine:
    """Creating one loads no weights. Then comes `load`, and then `prepare` or `check`.

    With `direct`, it starts with no model object where a full start has recorded how.
    Its weights may then use `memory`.
    `before_import` is called before a full start imports transformers' models.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        direct: bool = True,
        memory: HostMemory | None = None,
        writable: bool = True,
        before_import: Callable[[], None] = lambda: None,
    ) -> None:
        kv_sizing.tolerance_bytes()  # a bad value is refused before any weight is read
        self.device = devices.choose(settings.device)
        name = location.full_name(settings.model, settings.revision)
        self.settings = settings.model_copy(update={"model": name})
        if self.device.torch_device.type == "npu":
            from_variable("nz_level")  # a bad one is refused now, and not blamed on the model
            if settings.enable_frozen_parameter is None:  # no user can reach a weight to move it
                self.settings = self.settings.model_copy(update={"enable_frozen_parameter": True})
        self.batch_sizes = settings.buckets()
        self.max_rows = self.batch_sizes[-1]
        self.graphs: list[GraphReport] = []
        self.prefill_graphs: list[GraphReport] = []
        self.seconds = {"weights": 0.0, "graphs": 0.0}
        self._store = GraphStore.of(settings, writable=writable)
        self._lookup = DirectLookup(self.settings, self.device, self._store)
        self._before_import, self._memory = before_import, memory or HostMemory()
        self._full: FullStart | None = None
        self.why_not_direct: str | None = None
        if not (direct and self._try(lambda: self._open(DirectStart(self._lookup, self._memory)))):
            self._open_in_full()

    def encode(self, prompts: Sequence[Prompt], *, chat: bool = False) -> list[list[int]]:
        numbered = enumerate(prompts, 1)
        return [self.encode_one(each, f"prompt {number}", chat=chat) for number, each in numbered]

    def encode_one(self, given: Prompt, name: str, *, chat: bool) -> list[int]:
        """`name` is what an error calls the prompt."""
        templated = self.text.templated(given, chat=chat)
        prompt = given if templated is None else templated
        if self.text.is_far_over(prompt, self.max_model_len):
            raise self._too_long(name, f"over {2 * self.max_model_len}")
        tokens = self.text.encode(prompt, add_special_tokens=templated is None)
        if not tokens:
            raise InputError(f"{name} is empty; give it at least one token")
        if len(tokens) >= self.max_model_len:
            raise self._too_long(name, len(tokens))
        return tokens

    def _too_long(self, name: str, tokens: object) -> InputError:
        return InputError(
            f"{name} has {tokens} tokens, and max_model_len is {self.max_model_len} "
            "with the reply; shorten it or raise max_model_len"
        )

    @torch.inference_mode(False)
    def load(self) -> None:
        """Load the weights and size the KV cache, before compiling can take any memory."""
        if not self._try(self._load):
            self._open_in_full()
            self._load()

    @torch.inference_mode(False)
    def prepare(self, progress: Progress | None = None) -> None:
        """Make every graph ready."""
        if not self.settings.graph_mode:
            self._start.validate(self._dummy_runs)
            return
        if not self._try(lambda: self._prepare(progress)):
            del self.steps, self.serving, self._dummy_runs
            self._open_in_full()
            self._load()
            self._prepare(progress)
        if self.why_not_direct and all(graph.status == "hit" for graph in self.graphs):
            logger.info("this start was a full one, since %s", self.why_not_direct)
        if self._full and self._lookup.can_record():
            from graph_backend.runner.start.direct.recording import record

            limits = self.max_prefill_tokens, self.max_rows
            record(self._lookup, self._full, self._dummy_runs, limits)

    def check(self) -> list[dict[str, Any]]:
        """Find out what `prepare` would load. Returns the reason for each miss."""
        reports, misses = Lookup(self._spec(), self.settings, self._store).check()
        self.graphs = [each for each in reports if each.batch_size != DYNAMIC]
        self.prefill_graphs = [each for each in reports if each.batch_size == DYNAMIC]
        self._try(lambda: DirectStart(self._lookup, self._memory).check(self.kv_cache.plan))
        return misses

    def generate(
        self, prompts: Sequence[Sequence[int]], samplings: Sequence[Sampling]
    ) -> list[Completion]:
        return self.serving.generate(list(map(self._reply, prompts, samplings)))

    def stream(self, prompt: Sequence[int], sampling: Sampling) -> Iterator[Completion]:
        return self.serving.stream(self._reply(prompt, sampling))

    def _try(self, stage: Callable[[], None]) -> bool:
        try:
            stage()
        except NotDirectError as error:
            self.why_not_direct = str(error)
            return False
        return True

    def _open_in_full(self) -> None:
        self._memory.release()
        if vars(self).pop("_start", None):
            gc.collect()  # or its weights would stay beside the new ones
        _requirements.require_transformers()
        self._before_import()
        from graph_backend.runner.start.full import FullStart

        self._full = FullStart(self.settings, self.device, self._store)
        self._open(self._full)

    def _open(self, start: Start) -> None:
        self._start, self.text, self.max_model_len = start, start.text, start.max_model_len
        wanted = self.settings.max_num_batched_tokens or self.device.max_num_batched_tokens
        self.max_prefill_tokens = min(wanted, self.max_rows * (self.max_model_len - 1))

    def _load(self) -> None:
        started = time.perf_counter()
        self._start.load_weights()
        self._weights_ready = time.perf_counter()
        self.seconds["weights"] = self._weights_ready - started
        self._facts = facts = self._start.facts()
        block_size = self.settings.block_size or self.device.block_size
        layout = KVLayout(facts.layers, block_size, getattr(torch, facts.dtype))
        self.kv_cache = self._size_kv_cache(layout)
        self.steps = self._start.steps(layout, self.kv_cache.plan)
        self._dummy_runs = DummyRuns(self.steps, self.text.vocab_size, self.max_model_len)
        num_blocks = self.kv_cache.plan.num_blocks
        scheduler = Scheduler(self.max_rows, self.max_prefill_tokens, num_blocks, block_size)
        self.serving = Serving(self.steps, scheduler, self.device)

    def _prepare(self, progress: Progress | None) -> None:
        self.loaded = self._start.load_graphs(self._spec(), self._dummy_runs, progress)
        decode = GraphSet(self.loaded, watch="nothing")
        for rows in range(1, self.max_rows):
            with refusing(self.settings.model):
                decode.bucket_for(rows)
        prefill = DynamicGraphSet(self.loaded, self._start.load_prefill, {}, watch="nothing")
        for sizes in self._extreme_prefills():
            prefill.cover(sizes)
        self._store.record(self.kv_cache.plan)
        self.serving.decode, self.serving.prefill = decode, prefill
        if self.steps.device.type == "npu":
            self.serving.decode = NpuDecode(self.steps, decode, prefill, self.max_prefill_tokens)
        self.graphs = [each for each in self.loaded.reports if each.batch_size != DYNAMIC]
        self.prefill_graphs = prefill.reports
        self.seconds["graphs"] = time.perf_counter() - self._weights_ready

    def _reply(self, prompt: Sequence[int], sampling: Sampling) -> Reply:
        sampler = Sampler(sampling, prompt, self.device.torch_device)
        end_tokens = *self._facts.end_tokens, *self.text.end_tokens
        return Reply(prompt, sampler, self.text, end_tokens, self.max_model_len)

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
            label=self.settings.model,
            batch_sizes=self.batch_sizes,
            example=lambda size: Call(dummy_runs.decode_inputs(size)),
            axes=[[0]] * 5,
            ingredients={"kv_cache_bytes": str(plan.bytes)},
            settings={
                "max_model_len": str(self.max_model_len),
                "dtype": self._facts.dtype,
                "block_size": str(self.steps.block_size),
                "max_num_seqs": str(self.max_rows),
                "kv_cache_memory_bytes": str(self.settings.kv_cache_memory_bytes or "auto"),
            },
            kv_plan=plan.id,
            scratch=dummy_runs.scratch,
            validate=functools.partial(self._start.validate, dummy_runs),
            dynamic=dummy_runs.prefill(),
        )

    def _size_kv_cache(self, layout: KVLayout) -> kv_sizing.KVSizing:
        one_sequence = layout.blocks_for(self.max_model_len)
        demand = kv_sizing.KVDemand(layout.block_bytes, one_sequence, one_sequence * self.max_rows)
        facts, device = self._facts, self.device.torch_device.type
        scope = digest_json([facts.architecture, facts.parameters, repr(layout), device])

        def measure() -> int:
            step_bytes = self._start.step_bytes(self.max_prefill_tokens)
            return self.device.kv_budget(self.settings, step_bytes)

        return kv_sizing.choose(self.settings, self._store, scope, demand, measure)
