"""Graphs as Python source: readable, hashable, and loaded with neither pickle nor a tracer."""

import keyword
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import fx

from graph_backend._errors import TraceError
from graph_backend._torch_private import OpOverload, size_source
from graph_backend.compilers.sizes import is_symbolic

_HEADER = "import math\nimport operator\n\nimport torch\n\n"
# An engine registers its own types of argument here, with a function that writes their source.
CONSTANT_WRITERS: dict[type, Callable[[Any], str]] = {}


def render(graph: fx.Graph, symbols: Iterable[Any] = ()) -> str:
    """Returns a module that defines `forward`, with a dynamic graph's `symbols` as last arguments.

    Names follow position, so equal graphs give equal text.
    """
    inputs = graph.find_nodes(op="placeholder")
    names = {node: f"a{index}" for index, node in enumerate(inputs)}
    last_user = {used: node for node in graph.nodes for used in node.all_input_nodes}
    constants: list[str] = []
    body: list[str] = []
    for node in graph.nodes:
        if node.op == "get_attr":
            names[node] = f"c{len(constants)}"
            constants.append(f"{names[node]} = {literal(node.meta['constant'])}\n")
        elif node.op == "output":
            body.append(f"return {literal(node.args[0], names)}")
        elif node.op != "placeholder":
            names[node] = f"v{len(names)}"
            arguments = [literal(value, names) for value in node.args]
            arguments += [f"{name}={literal(value, names)}" for name, value in node.kwargs.items()]
            callee = node.target if node.op == "call_module" else function_name(node.target)
            body.append(f"{names[node]} = {callee}({', '.join(arguments)})")
            done = (names[used] for used in node.all_input_nodes if last_user[used] is node)
            if dead := [name for name in done if name.startswith("v")]:
                body.append(f"del {', '.join(dead)}")
    parameters = [*(names[node] for node in inputs), *map(str, symbols)]
    signature = f"\ndef forward({', '.join(parameters)}):\n"
    return _HEADER + "".join(constants) + signature + "".join(f"    {line}\n" for line in body)


def execute(source: str | bytes, label: str, names: Mapping[str, Any]) -> dict[str, Any]:
    """Runs source with these global `names`, and returns its globals."""
    namespace = dict(names)
    exec(compile(source, f"<ascend_graph {label}>", "exec"), namespace)
    return namespace


def load_forward(source: str | bytes, names: Mapping[str, Any] | None = None) -> Callable[..., Any]:
    """Returns the `forward` of a rendered graph. `names` are the pieces that it calls."""
    forward: Callable[..., Any] = execute(source, "piece", names or {})["forward"]
    return forward


def function_name(target: Any) -> str:
    if isinstance(target, OpOverload):
        operator, _, overload = str(target).rpartition(".")
        if keyword.iskeyword(overload):
            return f"getattr(torch.ops.{operator}, {overload!r})"
        return f"torch.ops.{target}"
    name = getattr(target, "__name__", "")
    for module in ("operator", "math", "torch"):
        if getattr(__import__(module), name, None) is target:
            return f"{module}.{name}"
    raise TraceError(
        f"{name or target} cannot be stored in a graph; "
        "write it with tensor operations, or wrap it with torch.library.custom_op"
    )


def literal(value: Any, names: Mapping[fx.Node, str] | None = None) -> str:
    """Returns source that evaluates to `value`. `names` are the variables that hold nodes."""
    if isinstance(value, fx.Node) and names is not None:
        return names[value]
    if value is None or type(value) in (bool, int, str):
        return repr(value)
    if is_symbolic(value):
        return size_source(value)
    if type(value) in CONSTANT_WRITERS:
        return CONSTANT_WRITERS[type(value)](value)
    if isinstance(value, float):
        return repr(float(value)) if math.isfinite(value) else f"float('{value}')"
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if isinstance(value, list):
        return f"[{', '.join(literal(item, names) for item in value)}]"
    if isinstance(value, tuple):
        return f"({''.join(literal(item, names) + ', ' for item in value).rstrip()})"
    if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        return str(value)
    if isinstance(value, torch.device):
        return f"torch.device({value.type!r})"
    if isinstance(value, torch.Tensor):
        where = f"dtype={value.dtype}, device={value.device.type!r}"
        empty = f"torch.empty_strided({list(value.shape)}, {list(value.stride())}, {where})"
        values = f"torch.tensor({literal(value.flatten().tolist())}, {where})"
        return f"{empty}.copy_({values}.view({list(value.shape)}))"
    raise TraceError(
        f"a {type(value).__name__} cannot be stored in a graph; "
        "use only tensors, numbers, strings and None, alone or in tuples, lists or dicts"
    )
