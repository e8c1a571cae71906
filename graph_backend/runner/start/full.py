"""A full start's source: transformers' model, against which graphs are built and checked."""

import functools

import torch

from graph_backend.cache.kinds.kv_plan import KVPlan
from graph_backend.compilers import registry
from graph_backend.graphs.load import LoadedGraphs, Progress
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.spec import GraphSpec
from graph_backend.kernels.library import HALVES
from graph_backend.runner.model import architecture, narrow_weights
from graph_backend.runner.model.kv_cache import LayerCache
from graph_backend.runner.model.model_steps import ModelSteps
from graph_backend.runner.serve.text import Text
from graph_backend.runner.start.checkpoint import Checkpoint
from graph_backend.runner.start.dummy_runs import DummyRuns
from graph_backend.runner.start.source import ModelFacts, Setup, Source, refusing


class FullSource(Source):
    def __init__(self, setup: Setup) -> None:
        self.setup, self._settings, self._device = setup, setup.settings, setup.device
        self.checkpoint = checkpoint = Checkpoint(setup.name)
        architecture.require_attention_only(checkpoint.config, checkpoint.name)
        config = checkpoint.text_config
        max_model_len = architecture.max_model_len(config, self._settings.max_model_len)
        self.text = Text(checkpoint.name, checkpoint.tokenizer, config.vocab_size, max_model_len)
        self.measured_step_bytes: int | None = None
        self.loaded: list[LoadedGraphs] = []

    def load_weights(self) -> None:
        stated = getattr(self.checkpoint.text_config, "dtype", None)
        self._dtype = self._device.dtype(self._settings.dtype, stated)
        self._model = self.checkpoint.load(self._dtype, self._device.torch_device)

    def facts(self) -> ModelFacts:
        model, settings = self._model, self._settings
        # Outside the vendor's graphs, each part of a merged layer would compute all of it.
        for_vendor_graphs = settings.graph_mode and bool(self._compiler().npu_graph)
        self._probe, self._stock_logits = architecture.adapt(
            model,
            self.checkpoint.name,
            self.text.max_model_len,
            for_vendor_graphs=for_vendor_graphs,
        )
        parameters = sum(parameter.numel() for parameter in model.parameters())
        if self._keeps_weights_narrow():
            narrow_weights.keep(model, self.checkpoint.stored_dtype)
        stops = getattr(model.generation_config, "eos_token_id", None)
        return ModelFacts(
            architecture=type(model).__name__,
            parameters=parameters,
            dtype=str(self._dtype).removeprefix("torch."),
            layers=self._probe.shapes,
            end_tokens=[stops] if isinstance(stops, int) else stops or [],
        )

    def step_bytes(self, prefill_tokens: int) -> int:
        run = functools.partial(architecture.dummy_run, self._model, self.text.max_model_len)
        self.measured_step_bytes = self._device.step_bytes(self._settings, prefill_tokens, run)
        return self.measured_step_bytes

    def steps(self, caches: list[LayerCache], plan: KVPlan) -> ModelSteps:
        self._steps = ModelSteps(self._model, caches, self.text.max_model_len)
        return self._steps

    def validate(self, dummy_runs: DummyRuns) -> None:
        with refusing(self.checkpoint.name):
            self._steps.require_stock_result(*dummy_runs.short_sequence(), self._stock_logits)

    def load_graphs(
        self, dummy_runs: DummyRuns, spec: GraphSpec, progress: Progress | None = None
    ) -> LoadedGraphs:
        if not self.loaded:  # later, a request may have these blocks
            dummy_runs.fill_scratch(self._probe.samples)
        self.loaded.append(load_or_build(spec, self._settings, self.setup.cache, progress))
        return self.loaded[-1]

    def _compiler(self) -> registry.Registration:
        name = registry.resolve(self._settings.compiler, self._device.torch_device.type)
        return registry.COMPILERS[name]

    def _keeps_weights_narrow(self) -> bool:
        """Only our CPU kernels gain from it. peft reads the weights of the layers that it wraps."""
        has_kernels = self._settings.graph_mode and self._compiler().device == "cpu"
        is_wider = self._dtype == torch.float32 and self.checkpoint.stored_dtype in HALVES
        return has_kernels and is_wider and not self.checkpoint.has_adapter
