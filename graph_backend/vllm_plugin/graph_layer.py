"""Graph mode for one rank of a vLLM engine, on any device."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.logger import init_logger

from graph_backend import kernels, kv_sizing
from graph_backend._errors import SettingError
from graph_backend._log import logger, tell, warn_once
from graph_backend.cache.key import digest_json
from graph_backend.cache.store import GraphStore
from graph_backend.graphs.dispatch import GraphSet
from graph_backend.graphs.lookup import GraphReport, Lookup
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.spec import Call, GraphSpec
from graph_backend.kv_sizing import KVDemand
from graph_backend.settings import from_variable
from graph_backend.vllm_plugin import configuring, dummy_run, identity, metrics

_vllm_logger = init_logger("vllm.ascend_graph")


class _Step(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, positions: Tensor) -> Any:
        return self.model(input_ids=input_ids, positions=positions)


class GraphLayer:
    def __init__(self, vllm_config: Any, model: Any, device: torch.device, rank: int) -> None:
        self._carried = configuring.carried(vllm_config)
        if "keys" not in self._carried:
            raise SettingError("the graph worker needs enable_graph_mode; unset worker_cls")
        _log_as_vllm_does()
        self._vllm_config, self._model, self._device, self._rank = vllm_config, model, device, rank
        self._settings = configuring.settings_of(vllm_config, device.type)
        self._store = GraphStore.of(self._settings, writable=not self._carried.get("look_only"))
        self._sizes = configuring.batch_sizes(vllm_config)
        self._counters = metrics.Counters(self._carried.get("metrics"), self._sizes, rank)
        self._label = str(vllm_config.model_config.model)
        self._ran_eagerly, self._observing = False, from_variable("log_step_times")
        self._reports: list[GraphReport] = []
        self._explanations: list[dict[str, Any]] = []
        self._seconds = 0.0
        self.kernels: Mapping[Any, Any] = {}  # tuned versions of our operators, from the cache

    def plan_kv(self, measured: int, layers: Mapping[str, Any]) -> int:
        """The bytes that vLLM is to use, out of those that it has measured."""
        config, cache = self._vllm_config, self._vllm_config.cache_config
        specs = [layer.spec for layer in layers.values()]
        each = -(-config.model_config.max_model_len // min(spec.block_size for spec in specs))
        most = each * config.scheduler_config.max_num_seqs + 1  # vLLM keeps one block back
        block_bytes = sum(spec.page_size_bytes for spec in specs)
        demand = KVDemand(block_bytes, 1, None if cache.enable_prefix_caching else most)
        weights = sum(parameter.numel() for parameter in self._model.parameters())
        scope = digest_json(["vllm", weights, block_bytes, len(specs), self._device.type])
        ranks = get_tp_group().cpu_group
        self._kv = kv_sizing.choose(
            self._settings, self._store, scope, demand, lambda: int(measured), ranks
        )
        return self._kv.plan.bytes

    def prepare(self, kv_blocks: int) -> bool:
        """Make every graph ready, and route the model's calls to them. False if only looking."""
        started = time.perf_counter()
        spec = self._spec(kv_blocks)
        with dummy_run.alone(self._vllm_config):
            if self._carried.get("look_only"):
                lookup = Lookup(spec, self._settings, self._store)
                self._reports, self._explanations = lookup.check()
                return False
            loaded = load_or_build(spec, self._settings, self._store)
        self._graphs = GraphSet(loaded, watch="weights")
        for rows in range(1, self._sizes[-1]):
            self._graphs.bucket_for(rows)
        self._store.record(self._kv.plan)
        self._model.forward = functools.partial(self._forward, self._model.forward)
        self.kernels = loaded.graphs[self._sizes[-1]].kernels
        self._reports = loaded.reports
        self._seconds = time.perf_counter() - started
        self._announce()
        return True

    @contextlib.contextmanager
    def counting(self, tokens: Collection[int]) -> Iterator[None]:
        """Around a step, since a replayed ACL graph never calls the model."""
        self._ran_eagerly, started = False, time.perf_counter()
        yield
        if (rows := len(tokens)) and sum(tokens) == rows:
            if self._ran_eagerly:
                self._counters.add("eager_decode_steps")
            else:
                self._counters.add(bucket := next(n for n in self._sizes if n >= rows))
                self._counters.add("padded_rows", bucket - rows)
            if self._observing:
                tell(f"decode step of {rows}: {(time.perf_counter() - started) * 1000:.2f} ms")

    def report(self) -> dict[str, Any]:
        return {
            "model": self._label,
            "graphs": [dataclasses.asdict(each) | {"rank": self._rank} for each in self._reports],
            "misses": [each | {"rank": self._rank} for each in self._explanations],
            "kv_cache": self._kv.report(),
            "seconds": {"graphs": round(self._seconds, 3)},
            "counters": {str(name): count for name, count in self._counters.read().items()},
        }

    def _spec(self, kv_blocks: int) -> GraphSpec:
        model, is_host = self._vllm_config.model_config, self._device.type == "cpu"

        def example(size: int) -> Call:
            rows = torch.arange(size, device=self._device)
            # Spread out, since each rank holds a part of the vocabulary.
            tokens = (rows * 5 + 1) * (model.get_vocab_size() // 8 + 1) % model.get_vocab_size()
            return Call((tokens.int(), (rows * 3 + 1) % model.max_model_len))

        sizes = {"kv_cache_bytes": str(self._kv.plan.bytes), "kv_cache_blocks": str(kv_blocks)}
        return GraphSpec(
            model=_Step(self._model),
            label=self._label,
            batch_sizes=self._sizes,
            exemptions=identity.EXEMPTIONS,
            example=example,
            axes=[[0], [0]],
            ingredients=identity.ingredients(self._vllm_config, self._rank) | sizes,
            settings={
                "max_model_len": str(model.max_model_len),
                "dtype": str(model.dtype).removeprefix("torch."),
                "max_num_seqs": str(self._sizes[-1]),
                "kv_cache_memory_bytes": str(self._settings.kv_cache_memory_bytes or "auto"),
            },
            kv_plan=self._kv.plan.id,
            context=functools.partial(dummy_run.step, self._vllm_config),
            opaque_namespace="vllm",
            kernels=(kernels.paged_kv_write, kernels.paged_attention) if is_host else (),
        )

    def _forward(self, eager: Any, input_ids: Tensor, positions: Tensor, **others: Any) -> Any:
        # vllm-ascend pads a decode step itself, and its attention takes no other padding.
        rows = positions.shape[-1]
        fits = rows <= self._sizes[-1] if positions.is_cpu else rows in self._sizes
        if unknown := [name for name, value in others.items() if value is not None]:
            warn_once(f"steps that pass {', '.join(unknown)} to the model run without a graph")
        if fits and not unknown:
            return self._graphs(input_ids.int(), positions.long())
        self._ran_eagerly = True
        return eager(input_ids=input_ids, positions=positions, **others)

    def _announce(self) -> None:
        hits = sum(report.status == "hit" for report in self._reports)
        self._counters.add("hits", hits)
        self._counters.add("misses", compiled := len(self._reports) - hits)
        kv = self._kv
        logger.info(
            f"graph mode: {hits} hit and {compiled} compiled in {self._seconds:.2f} s, for batch "
            f"sizes {list(self._sizes)}; KV cache of {kv.plan.bytes / 2**20:.0f} MiB "
            f"({'reused' if kv.reused else 'new'} size), "
            f"{(kv.budget - kv.plan.bytes) / 2**20:.0f} MiB of its budget left unused"
        )


def _log_as_vllm_does() -> None:
    if not logger.handlers:
        logger.parent = _vllm_logger
