"""Graph mode for one rank whose graphs we capture, on any device."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_backend import kernels
from graph_backend._counters import count
from graph_backend._log import warn_once
from graph_backend.cache.layered import Cache
from graph_backend.graphs.dispatch import Dispatcher
from graph_backend.graphs.lookup import GraphReport, Lookup
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.spec import Call, GraphSpec
from graph_backend.settings import Settings
from graph_backend.vllm_plugin import dummy_run, identity


class _Step(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, positions: Tensor) -> Any:
        return self.model(input_ids=input_ids, positions=positions)


class GraphLayer:
    """Takes over a worker's `forward`, and sends each step that fits to the dispatcher."""

    def __init__(self, worker: Any, settings: Settings, cache: Cache, sizes: Sequence[int]) -> None:
        self._vllm_config, self._model = worker.vllm_config, worker.get_model()
        self._device, self._rank = worker.device, worker.rank
        self._settings, self._cache, self._sizes = settings, cache, tuple(sizes)
        self.reports: list[GraphReport] = []
        self.misses: list[dict[str, Any]] = []
        self.kernels: Mapping[Any, Any] = {}  # tuned versions of our operators, from the cache
        self.is_prefill = False  # whether the step that runs now has one
        self.has_run_eagerly = False  # in this step. A replayed ACL graph never calls the model

    def check(self, kv_plan: str | None) -> None:
        """Find out what `prepare` would load, and the reason for each miss."""
        with dummy_run.alone(self._vllm_config):
            lookup = Lookup(self._spec(kv_plan), self._settings, self._cache)
            self.reports, self.misses = lookup.check()

    def prepare(self, kv_plan: str | None) -> None:
        """Make every graph ready, and route the model's calls to them."""
        with dummy_run.alone(self._vllm_config):
            loaded = load_or_build(self._spec(kv_plan), self._settings, self._cache)
        self._dispatcher = Dispatcher(loaded, watch="weights")
        self._dispatcher.require_padding()
        self._model.forward = functools.partial(self._forward, self._model.forward)
        self.kernels = loaded.graphs[self._sizes[-1]].kernels
        self.reports = loaded.reports

    def _spec(self, kv_plan: str | None) -> GraphSpec:
        model, is_host = self._vllm_config.model_config, self._device.type == "cpu"

        def example(size: int) -> Call:
            rows = torch.arange(size, device=self._device)
            # Spread out, since each rank holds a part of the vocabulary.
            tokens = (rows * 5 + 1) * (model.get_vocab_size() // 8 + 1) % model.get_vocab_size()
            return Call((tokens.int(), (rows * 3 + 1) % model.max_model_len))

        return GraphSpec(
            model=_Step(self._model),
            label=self._settings.model,
            batch_sizes=self._sizes,
            exemptions=identity.EXEMPTIONS,
            example=example,
            axes=[[0], [0]],
            ingredients=identity.ingredients(self._vllm_config, self._rank),
            settings={
                "max_model_len": str(model.max_model_len),
                "dtype": str(model.dtype).removeprefix("torch."),
            },
            kv_plan=kv_plan,  # not in the key: attention lies outside the graphs
            context=functools.partial(dummy_run.step, self._vllm_config),
            opaque_namespace="vllm",
            kernels=(kernels.paged_kv_write, kernels.paged_attention) if is_host else (),
        )

    def _forward(self, eager: Any, input_ids: Tensor, positions: Tensor, **others: Any) -> Any:
        rows = positions.shape[-1]
        if positions.is_cpu:
            fits = rows <= self._sizes[-1]
        else:
            # vllm-ascend pads a decode step itself, and its attention takes no other padding.
            # Its layers may also take another path in a prefill, which the trace has not seen.
            fits = rows in self._sizes and not self.is_prefill
        if unknown := [name for name, value in others.items() if value is not None]:
            warn_once(f"steps that pass {', '.join(unknown)} to the model run without a graph")
        if fits and not unknown:
            return self._dispatcher(input_ids.int(), positions.long())
        self.has_run_eagerly = True
        count("eager_calls")
        return eager(input_ids=input_ids, positions=positions, **others)
