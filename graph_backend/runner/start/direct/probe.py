"""One run of each graph on made-up inputs. A direct start must get what the full start got."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from graph_backend.graphs.graph import Graph
from graph_backend.graphs.shapes import Sizes
from graph_backend.graphs.spec import GraphSpec
from graph_backend.runner.start.dummy_runs import DummyRuns

_LOGITS_KEPT = 64  # of each row; each of them depends on all layers


@torch.no_grad()
def run(
    graphs: Sequence[tuple[Graph, Sizes]],
    tensors: Mapping[str, Tensor],
    spec: GraphSpec,
    dummy_runs: DummyRuns,
) -> dict[str, Tensor]:
    """Some of the logits, by entry id."""
    assert spec.dynamic
    calls = [
        spec.dynamic.example(sizes) if sizes else spec.example(graph.manifest.batch_size)
        for graph, sizes in graphs
    ]
    dummy_runs.clear_scratch()
    results = {}
    for (graph, sizes), call in zip(graphs, calls, strict=True):
        weights = [tensors[path] for path in graph.calling.weights]
        [logits] = graph.run(weights, call.tensors, sizes)
        step = max(logits.shape[1] // _LOGITS_KEPT, 1)
        results[graph.manifest.id] = logits.cpu()[:, ::step].contiguous()
    return results
