"""A start with transformers' model, against which graphs are built and checked."""

import functools

from graph_backend.cache.kv_plan import KVPlan
from graph_backend.cache.store import GraphStore
from graph_backend.devices.base import Device
from graph_backend.graphs.load import LoadedGraphs, Progress
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.spec import GraphSpec
from graph_backend.runner.model import architecture
from graph_backend.runner.model.kv_cache import KVLayout
from graph_backend.runner.model.model_steps import ModelSteps
from graph_backend.runner.serve.text import Text
from graph_backend.runner.start import location
from graph_backend.runner.start.base import ModelFacts, Start, refusing
from graph_backend.runner.start.checkpoint import Checkpoint
from graph_backend.runner.start.direct import installation
from graph_backend.runner.start.dummy_runs import DummyRuns
from graph_backend.settings import Settings


class FullStart(Start):
    def __init__(self, settings: Settings, device: Device, store: GraphStore) -> None:
        self._settings, self._device, self._store = settings, device, store
        self.checkpoint = checkpoint = Checkpoint(location.name_in(settings))
        architecture.require_attention_only(checkpoint.config, checkpoint.name)
        config = checkpoint.text_config
        self.max_model_len = architecture.max_model_len(config, settings.max_model_len)
        self.text = Text(checkpoint.name, checkpoint.tokenizer, config.vocab_size)
        self.measured_step_bytes: int | None = None
        self.loaded: list[LoadedGraphs] = []

    def load_weights(self) -> None:
        stated = getattr(self.checkpoint.text_config, "dtype", None)
        self._dtype = self._device.dtype(self._settings.dtype, stated)
        self._model = self.checkpoint.load(self._dtype, self._device.torch_device)

    def facts(self) -> ModelFacts:
        model = self._model
        settings, is_npu = self._settings, self._device.torch_device.type == "npu"
        self._probe, self._stock_logits = architecture.adapt(
            model,
            self.checkpoint.name,
            self.max_model_len,
            # Anywhere else, each part of a merged layer would compute all of it.
            for_vendor_graphs=is_npu and settings.graph_mode and settings.compiler != "fx",
        )
        stops = getattr(model.generation_config, "eos_token_id", None)
        self.model_facts = ModelFacts(
            architecture=type(model).__name__,
            parameters=sum(parameter.numel() for parameter in model.parameters()),
            dtype=str(self._dtype).removeprefix("torch."),
            layers=self._probe.shapes,
            end_tokens=[stops] if isinstance(stops, int) else stops or [],
        )
        return self.model_facts

    def step_bytes(self, prefill_tokens: int) -> int:
        run = functools.partial(architecture.dummy_run, self._model, self.max_model_len)
        self.measured_step_bytes = self._device.step_bytes(self._settings, prefill_tokens, run)
        return self.measured_step_bytes

    def steps(self, layout: KVLayout, plan: KVPlan) -> ModelSteps:
        caches = layout.allocate(plan.num_blocks, self._device.torch_device)
        self.model_steps = ModelSteps(self._model, caches, self.max_model_len)
        return self.model_steps

    def validate(self, dummy_runs: DummyRuns) -> None:
        with refusing(self.checkpoint.name):
            self.model_steps.require_stock_result(*dummy_runs.short_sequence(), self._stock_logits)
        if not self._settings.graph_mode:  # this is an eager start's last stage
            installation.end_own_use()

    def load_graphs(
        self, spec: GraphSpec, dummy_runs: DummyRuns, progress: Progress | None
    ) -> LoadedGraphs:
        dummy_runs.fill_scratch(self._probe.samples)
        self.loaded.append(load_or_build(spec, self._settings, self._store, progress))
        return self.loaded[-1]

    def load_prefill(self, spec: GraphSpec) -> LoadedGraphs:
        self.loaded.append(load_or_build(spec, self._settings, self._store))
        return self.loaded[-1]
