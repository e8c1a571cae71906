"""The smaller batch sizes that a bucket's graph is right for. Rows may affect each other."""

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.trace import Trace
from graph_backend.graphs.verify import Verifier


def padded_sizes(
    trace: Trace, graph: Graph, verifier: Verifier
) -> tuple[list[int], list[list[int]]]:
    """Those sizes, and the batch dimensions of each output."""
    smaller = range(1, graph.manifest.batch_size)
    if trace.symbol is None:
        # The model took the size as a plain number, so the trace tells nothing of other sizes.
        sizes = tried = list(smaller)
    elif any(_mixes_rows(node, trace.symbol) for node in _live_nodes(trace.module.graph)):
        return [], []
    else:
        # torch's own operators assume a size other than 1 to choose layouts, so that size is tried.
        sizes = [size for size in smaller if size == 1 or trace.holds_for(size)]
        tried = sorted({*sizes[:1], *sizes[-1:]})
    found = {size: verifier.padded_output_axes(graph, size) for size in tried}
    # An untried size follows the largest tried one.
    results = {size: found.get(size, found[tried[-1]]) for size in sizes}
    axes = next((axes for axes in reversed(results.values()) if axes is not None), None)
    if axes is None:
        return [], []
    return [size for size in sizes if results[size] == axes], axes


def _live_nodes(graph: fx.Graph) -> set[fx.Node]:
    live: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        is_pure = getattr(node.target, "namespace", None) == "aten" and not node.is_impure()
        if not (is_pure and live.isdisjoint(node.users)):
            live.add(node)
    return live


def _mixes_rows(node: fx.Node, batch: object) -> bool:
    """Reductions over the batch and accumulating writes, which equal example rows could hide."""
    if not isinstance(node.target, private.OpOverload) or not node.all_input_nodes:
        return False
    arguments = private.named_arguments(node)
    adds_up = arguments.get("accumulate") or node.target.name().startswith(
        ("aten::index_add", "aten::scatter_add")
    )
    if not (adds_up or torch.Tag.reduction in node.target.tags):
        return False
    return not _has_batch(node, batch) and any(_has_batch(n, batch) for n in node.all_input_nodes)


def _has_batch(node: fx.Node, batch: object) -> bool:
    return any(
        isinstance(size, torch.SymInt) and batch in size.node.expr.free_symbols
        for value in private.pytree.tree_leaves(node.meta.get("val"))
        for size in getattr(value, "shape", ())
    )
