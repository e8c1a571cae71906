"""The files of a record, which are all that a direct start knows of the model."""

from typing import NamedTuple

import torch

from graph_backend.cache.document import Digest, Frozen
from graph_backend.cache.record import Files
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.load import LoadedGraphs
from graph_backend.runner.start.direct.layout import Layout
from graph_backend.runner.start.direct.tokenizer import TokenizerFacts
from graph_backend.runner.start.dummy_runs import DummyRuns
from graph_backend.runner.start.source import ModelFacts

TENSORS = "tensors.safetensors"  # the model's own buffers by path, and the probe by entry id
TOKENIZER = "tokenizer.json"
_LOGITS_KEPT = 64  # of each row; each of them depends on all layers


class Contents(NamedTuple):
    files: Files
    reads: dict[str, str]  # the sources and variables that have had a part in the full start
    host_bytes: int  # what the weights will take on the host


class RecordedGraph(Frozen):
    id: Digest
    sizes: tuple[int, ...]  # of a prefill graph's example


class Recipe(Layout):
    facts: ModelFacts
    max_model_len: int
    vocab_size: int
    has_tokenizer: bool
    tokenizer: TokenizerFacts | None  # None for one that needs transformers
    step_bytes: int | None  # None where the KV size was given, and nothing was measured
    caches: dict[str, int]  # by path, the place among all layers' keys and values
    graphs: list[RecordedGraph]


@torch.no_grad()
def probe(graph: Graph, loaded: LoadedGraphs, dummy_runs: DummyRuns) -> torch.Tensor:
    """Runs a graph on its example with an empty KV cache, and returns some of the logits."""
    size = graph.record.batch_size
    call, dynamic = loaded.spec.example_of(size), loaded.spec.dynamic_of(size)
    dummy_runs.clear_scratch()
    weights = [loaded.tensors[path] for path in graph.calling.weights]
    logits: torch.Tensor = graph.run(weights, call.tensors, dynamic.sizes if dynamic else ())[0]
    return logits.cpu()[:, :: max(logits.shape[1] // _LOGITS_KEPT, 1)].contiguous()
