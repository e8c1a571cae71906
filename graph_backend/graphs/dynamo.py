"""Reading a graph that Dynamo hands over, and making a model of it that has a stable key."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend._torch_private import pytree
from graph_backend.graphs.key import origin
from graph_backend.graphs.key.reads import ORIGINAL_LINES
from graph_backend.graphs.shapes import Shapes, Size, TensorShape


def needs_autograd(module: fx.GraphModule) -> bool:
    values = (
        value
        for node in module.graph.nodes
        if node.op not in ("placeholder", "get_attr")
        for value in pytree.tree_leaves(node.meta.get("example_value"))
    )
    may_record = torch.is_grad_enabled() or any(
        node.target is private.set_grad_enabled and node.args[0] for node in module.graph.nodes
    )
    return may_record and any(getattr(value, "grad_fn", None) is not None for value in values)


def autocast_devices(module: fx.GraphModule) -> set[str]:
    """Those for which the graph turns autocast on or off."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes)
    return {str(node.args[0]) for node in nodes if node.target is private.enter_autocast}


def wrapped_numbers(module: fx.GraphModule) -> list[int]:
    """Dynamo passes a Python float that may vary as a tensor. These inputs are such."""
    return [
        index
        for index, node in enumerate(module.graph.find_nodes(op="placeholder"))
        if private.is_wrapped_number(node) and all(user.target == "item" for user in node.users)
    ]


def with_plain_numbers(module: fx.GraphModule, inputs: Sequence[int]) -> fx.GraphModule:
    graph = _copy(module.graph)
    placeholders = graph.find_nodes(op="placeholder")
    for node in (placeholders[index] for index in inputs):
        for user in list(node.users):
            user.replace_all_uses_with(node)
            graph.erase_node(user)
    return fx.GraphModule(module, graph)


def shapes_of(module: fx.GraphModule) -> Shapes:
    """What Dynamo has left open. Its guards hold each call to these, and fix all the rest."""
    values = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    names: dict[Any, str] = {}
    for size in (size for value in values for size in _sizes_in(value)):
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
            names.setdefault(size.node.expr, f"s{len(names)}")
    plain = {symbol: type(symbol)(name) for symbol, name in names.items()}

    def named(size: int | torch.SymInt) -> Size:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            return int(size)
        expression = size.node.expr
        if expression.free_symbols <= plain.keys() and expression.is_polynomial():
            return str(expression.xreplace(plain))
        return names.setdefault(expression, f"s{len(names)}")

    def shape_of(value: Any) -> TensorShape | str | None:
        if isinstance(value, torch.Tensor):
            sizes = tuple(map(named, _sizes_in(value)))
            return TensorShape(sizes[: value.ndim], sizes[value.ndim :])
        size = named(value) if isinstance(value, torch.SymInt) else None
        return size if isinstance(size, str) else None

    leaves = list(map(shape_of, values))
    return Shapes(tuple(names.values()), leaves)


def _sizes_in(value: Any) -> list[Any]:
    if not isinstance(value, torch.Tensor):
        return [value]
    return [*value.shape, *value.stride()] if value.layout == torch.strided else []


def _copy(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def on_current_device(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo writes the index of the inputs' device into the code, and so into the key."""
    values = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    used = devices.accelerators(value for value in values if isinstance(value, torch.Tensor))
    if len(used) != 1:
        return module

    def without_index(value: Any) -> Any:
        is_used = isinstance(value, torch.device) and value == used[0]
        return torch.device(value.type) if is_used else value

    graph = _copy(module.graph)
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), without_index)
    return fx.GraphModule(module, graph)


def as_function(module: fx.GraphModule) -> Callable[..., Any]:
    """The graph's code with the attributes that it names, and none of Dynamo's bookkeeping."""
    holder = torch.nn.Module()
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            name = str(node.target).partition(".")[0]
            value = getattr(module, name)
            setattr(
                holder, name, as_function(value) if isinstance(value, fx.GraphModule) else value
            )
    code = module.graph.python_code("self")
    namespace = {**code.globals, ORIGINAL_LINES: _original_lines(module.graph, code.src)}
    exec(compile(code.src, "<torch.compile graph>", "exec"), namespace)
    return namespace["forward"].__get__(holder)  # type: ignore[no-any-return]


def _original_lines(graph: fx.Graph, source: str) -> dict[int, str]:
    by_name = {}
    for node in graph.nodes:
        frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
        for file, line in frames:
            if origin.of_file(file) not in origin.VERSIONED:
                by_name[node.name] = f"{file}:{line}"
    names = (re.split(r"\W", line.strip())[0] for line in source.splitlines())
    return {number: by_name[name] for number, name in enumerate(names, 1) if name in by_name}
