"""The calls of a model on an NPU that involve the host, and so cannot be in a device's graph."""

import torch
from torch import fx

from graph_backend import _torch_private as private


def why_on_host(node: fx.Node) -> str | None:
    """Says why a call needs the host, or "" if all of it is host work, which loses nothing."""
    sources = [source.meta["spec"] for source in node.all_input_nodes if source.meta["spec"]]
    on_host = [spec for spec in sources if spec.device == "cpu"]
    result = node.meta["spec"]
    if result and result.device == "cpu":
        return "" if len(on_host) == len(sources) else "its result is on the CPU"
    if on_host and len(on_host) == len(sources) and not result:
        return ""
    if any(target.meta["spec"].device == "cpu" for target in private.written_arguments(node)):
        return "it writes to the CPU"
    if any(spec.dtype == torch.float64 for spec in on_host):
        return "it reads a float64 tensor from the CPU"
    return None


def hoist_host_work(graph: fx.Graph) -> None:
    """Moves host work that depends on no other work to the front, where it cuts no graph."""
    # `torch.tensor(...)` leaves this behind. It changes nothing, but counts as a write.
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.detach_.default):
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)
    written = private.written_storages(graph)
    early = set(graph.find_nodes(op="placeholder"))

    def may_move(node: fx.Node) -> bool:
        if node.op != "call_function":
            return node.op == "get_attr"
        touched = [each for near in (node, *node.all_input_nodes) for each in near.meta["storages"]]
        is_independent = early.issuperset(node.all_input_nodes) and written.isdisjoint(touched)
        return is_independent and why_on_host(node) == "" and not node.is_impure()

    first = None
    for node in [node for node in graph.nodes if node not in early]:
        if not may_move(node):
            first = first or node
            continue
        early.add(node)
        if first:
            first.prepend(node)
