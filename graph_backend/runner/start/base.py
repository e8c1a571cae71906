"""What the engine asks of a start. A full start builds the model, and a direct start does not."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

from graph_backend._errors import ModelError, is_out_of_resources, summary
from graph_backend.cache.document import Record
from graph_backend.cache.kv_plan import KVPlan
from graph_backend.graphs.load import LoadedGraphs, Progress
from graph_backend.graphs.spec import GraphSpec
from graph_backend.runner.model.kv_cache import KVLayout, LatentShape, LayerShape
from graph_backend.runner.model.steps import Steps
from graph_backend.runner.serve.text import Text
from graph_backend.runner.start.dummy_runs import DummyRuns


class NotDirectError(Exception):
    """Says why this start has to be a full one. It never reaches a user as an error."""


class ModelFacts(Record):
    architecture: str
    parameters: int
    dtype: str
    layers: list[LayerShape | LatentShape]
    end_tokens: list[int]


class Start(Protocol):
    """The engine calls these in this order."""

    text: Text
    max_model_len: int

    def load_weights(self) -> None: ...

    def facts(self) -> ModelFacts: ...

    def step_bytes(self, prefill_tokens: int) -> int:
        """The device's memory to keep free for steps."""

    def steps(self, layout: KVLayout, plan: KVPlan) -> Steps:
        """Allocates the KV cache."""

    def validate(self, dummy_runs: DummyRuns) -> None:
        """Raises if the model must not be served."""

    def load_graphs(
        self, spec: GraphSpec, dummy_runs: DummyRuns, progress: Progress | None
    ) -> LoadedGraphs: ...

    def load_prefill(self, spec: GraphSpec) -> LoadedGraphs:
        """One more graph, for sizes that the others do not take."""


@contextlib.contextmanager
def refusing(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_resources(error):
            raise
        raise ModelError(
            f"the runner cannot serve {name}: {summary(error)}; choose another architecture"
        ) from error
