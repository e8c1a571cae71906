"""Where a start gets its tokenizer, weights and graphs: transformers' model, or a record."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from graph_backend import devices, kv_sizing
from graph_backend._errors import ModelError, is_out_of_resources, summary
from graph_backend.cache.document import Frozen
from graph_backend.cache.kinds.kv_plan import KVPlan
from graph_backend.cache.layered import Cache
from graph_backend.devices.base import Device
from graph_backend.graphs.load import LoadedGraphs, Progress
from graph_backend.graphs.spec import GraphSpec
from graph_backend.runner.model.kv_cache import LatentShape, LayerCache, LayerShape
from graph_backend.runner.model.steps import Steps
from graph_backend.runner.serve.text import Text
from graph_backend.runner.start.dummy_runs import DummyRuns
from graph_backend.runner.start.location import ModelName
from graph_backend.settings import Settings, from_variable


class NotDirectError(Exception):
    """Says why this start has to be a full one. It never reaches a user as an error."""


class Setup(NamedTuple):
    """The settings, and the model, device and cache that they name."""

    settings: Settings
    name: ModelName
    device: Device
    cache: Cache

    @classmethod
    def of(
        cls, settings: Settings, name: ModelName | None = None, *, writable: bool = True
    ) -> "Setup":
        kv_sizing.tolerance_bytes()  # a bad value is refused before any weight is read
        device = devices.choose(settings.device)
        name = name or ModelName(settings.model, settings.revision)
        settings = settings.model_copy(update={"model": str(name)})
        if device.torch_device.type == "npu":
            from_variable("nz_level")  # a bad one is refused now, and not blamed on the model
            if settings.enable_frozen_parameter is None:  # no user can reach a weight to move it
                settings = settings.model_copy(update={"enable_frozen_parameter": True})
        return cls(settings, name, device, Cache.of(settings, writable=writable))


class ModelFacts(Frozen):
    """What the engine needs to know of a model, to size its KV cache and to end its replies."""

    architecture: str
    parameters: int
    dtype: str
    layers: list[LayerShape | LatentShape]
    end_tokens: list[int]


class Source(Protocol):
    """Making one reads no weights. The engine calls the methods in this order."""

    setup: Setup
    text: Text

    def load_weights(self) -> None: ...

    def facts(self) -> ModelFacts: ...

    def step_bytes(self, prefill_tokens: int) -> int:
        """Returns how much of the device's memory to keep free for steps."""

    def steps(self, caches: list[LayerCache], plan: KVPlan) -> Steps:
        """Binds the weights to the KV cache."""

    def validate(self, dummy_runs: DummyRuns) -> None:
        """Raises if the model must not be served."""

    def load_graphs(
        self, dummy_runs: DummyRuns, spec: GraphSpec, progress: Progress | None = None
    ) -> LoadedGraphs:
        """Is called again for each prefill whose sizes the graphs so far do not take."""


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    """Turns an error into the refusal of this model."""
    try:
        yield
    except Exception as error:
        if is_out_of_resources(error):
            raise
        raise ModelError(
            f"the runner cannot serve {name}: {summary(error)}; choose another architecture"
        ) from error
