"""Retracing a graph one distinct call at a time, so that repeated layers cost next to nothing."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.compilers.base import TensorSpec
from graph_backend.kernels.library import KERNELS

Record = Callable[[Callable[..., Any], Sequence[Any]], fx.GraphModule]
Run = Callable[[Any, Any, Any], Any]  # makes a call, given its target, arguments and keywords


def splice(
    graph: fx.Graph, inputs: Sequence[Any], run: Run, record: Record
) -> fx.GraphModule | None:
    """Traces each distinct call once, and joins copies of those traces into one graph.

    `record` must give pure graphs that end by copying new values into written inputs. Returns None
    where only a trace of the whole will do: for writes that a view may see, and for constants.
    """
    if not _has_plain_writes(graph):
        return None
    spliced, traces = fx.Graph(), {}
    values: dict[fx.Node, Any] = {}
    for node, fake in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
        values[node] = spliced.placeholder(node.name)
        values[node].meta["val"] = fake
    given = dict(values)
    for node in graph.nodes:
        if node.target is operator.getitem:
            values[node] = values[node.all_input_nodes[0]][node.args[1]]
        elif node.op == "call_function":
            fakes = [values[source].meta["val"] for source in node.all_input_nodes]
            if (key := _signature(node, fakes)) not in traces:
                # Equal calls share one fake result, which a trace would take for one tensor.
                traces[key] = record(_alone(node, run), [fake.detach() for fake in fakes]).graph
            if traces[key].find_nodes(op="get_attr"):
                return None
            values[node] = _inline(traces[key], node, values, spliced)
    for node, placeholder in given.items():
        if values[node] is not placeholder:
            write = spliced.call_function(torch.ops.aten.copy_.default, (placeholder, values[node]))
            write.meta["val"] = placeholder.meta["val"]
    spliced.node_copy(graph.output_node(), values.__getitem__)
    return fx.GraphModule(torch.nn.Module(), spliced)


def _has_plain_writes(graph: fx.Graph) -> bool:
    return all(
        written.op == "placeholder" and all(user.target in KERNELS for user in written.users)
        for node in graph.nodes
        for written in private.written_arguments(node)
    )


def _signature(node: fx.Node, fakes: Sequence[Any]) -> str:
    arguments = fx.map_arg((node.args, node.kwargs), lambda n: f"#{node.all_input_nodes.index(n)}")
    return repr([node.target, arguments, [(TensorSpec.of(f), f.storage_offset()) for f in fakes]])


def _alone(node: fx.Node, run: Run) -> Callable[..., Any]:
    def call(*tensors: Any) -> Any:
        by_source = dict(zip(node.all_input_nodes, tensors, strict=True))
        return run(node.target, *fx.map_arg((node.args, node.kwargs), by_source.__getitem__))

    return call


def _inline(trace: fx.Graph, call: fx.Node, values: dict[fx.Node, Any], into: fx.Graph) -> Any:
    """Returns the call's result. Later calls read what this one has written through `values`."""
    sources = dict(zip(trace.find_nodes(op="placeholder"), call.all_input_nodes, strict=True))
    copies = {placeholder: values[source] for placeholder, source in sources.items()}
    for node in trace.nodes:
        if node.target is torch.ops.aten.copy_.default:
            values[sources[node.args[0]]] = copies[node.args[1]]
        elif node.op == "call_function":
            copies[node] = into.node_copy(node, copies.__getitem__)
            copies[node].meta["stack_trace"] = call.meta.get("stack_trace")
    return fx.map_arg(trace.output_node().args[0], copies.__getitem__)
