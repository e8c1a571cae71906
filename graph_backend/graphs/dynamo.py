"""Serving a graph that Dynamo hands over, by making a model of it that has a stable key."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend._counters import count
from graph_backend._errors import InputError, TraceError
from graph_backend._log import warn_once
from graph_backend._torch_private import pytree
from graph_backend.cache.layered import Cache
from graph_backend.graphs import locking
from graph_backend.graphs.dispatch import Dispatcher
from graph_backend.graphs.guards import NoGraphError
from graph_backend.graphs.key import origin
from graph_backend.graphs.key.reads import ORIGINAL_LINES
from graph_backend.graphs.load import LoadedGraphs
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.shapes import Shapes, Size, TensorShape
from graph_backend.graphs.spec import Call, Dynamic, GraphSpec
from graph_backend.settings import Settings

_Constants = tuple[tuple[int, str], ...]  # inputs by their index, each with its value as text


class CompiledGraph:
    """What the backend returns to Dynamo. It has a dispatcher for each set of constant inputs.

    A Python float counts as a constant until there are `max_graphs` sets, and is then an input.
    """

    def __init__(self, module: fx.GraphModule, label: str, settings: Settings) -> None:
        self._module, self._label, self._settings = module, label, settings
        placeholders = module.graph.find_nodes(op="placeholder")
        self._shapes = _shapes_of(module)
        # Dynamo passes a Python float that may vary as a tensor.
        self._floats = [
            index
            for index, node in enumerate(placeholders)
            if private.is_wrapped_number(node) and all(user.target == "item" for user in node.users)
        ]
        self._other_constants = [
            index
            for index, node in enumerate(placeholders)
            if self._shapes.leaves[index] is None
            and not isinstance(node.meta.get("example_value"), torch.SymInt)
        ]
        self._grad_switches = [
            node.args[0] for node in module.graph.nodes if node.target is private.set_grad_enabled
        ]
        self._dispatchers: dict[_Constants, Dispatcher] = {}

    def __call__(self, *given: Any) -> Any:
        if transform := private.transform_in_effect():  # Dynamo has no guard for some of them
            warn_once(f"{self._label} runs eagerly under {transform}")
            return run_eagerly(self._module, *given)
        inputs, floats = list(given), self._floats
        for index in floats:
            inputs[index] = inputs[index].item()
        constants = tuple([(at, repr(inputs[at])) for at in (*floats, *self._other_constants)])
        if not (dispatcher := self._dispatchers.get(constants)):
            with locking.loading():
                if floats is self._floats and constants not in self._dispatchers:
                    self._add_dispatcher(constants)
            return self(*given)
        try:
            result = dispatcher.run(Call(inputs), self._shapes.sizes_of(inputs))
        except NoGraphError as error:
            why = str(error)
        else:
            if self._grad_switches:  # the graph's own switch must outlast it
                private.set_grad_enabled(self._grad_switches[-1])
            return result
        result = run_eagerly(self._module, *given)  # if this raises too, the inputs were at fault
        warn_once(f"{self._label} {why}")
        dispatcher.stop_loading(why)
        return result

    def _add_dispatcher(self, constants: _Constants) -> None:
        """Adds one, or at the limit starts afresh with the floats that have varied as inputs."""
        if len(self._dispatchers) >= self._settings.max_graphs:
            unchanged = {index for index, _ in set(constants).intersection(*self._dispatchers)}
            if not unchanged.issuperset(self._floats):
                self._floats = [index for index in self._floats if index in unchanged]
                self._dispatchers = {}
                return
        leaves = [None if at in self._floats else s for at, s in enumerate(self._shapes.leaves)]
        shapes = Shapes(self._shapes.symbols, leaves)
        model = _as_function(_portable(self._module, self._floats))
        dynamic = Dynamic(shapes, (), lambda sizes: Call(()))  # each miss brings its own example
        spec = GraphSpec(model, self._label, is_generated=True, dynamic=dynamic)
        self._dispatchers[constants] = Dispatcher(
            LoadedGraphs(spec, {}, None, devices.CPU),
            "dynamo",
            load=self._load,
            max_static=self._settings.max_graphs if _has_at_most_a_batch_size(shapes) else 0,
        )

    def _load(self, spec: GraphSpec) -> LoadedGraphs:
        try:
            spec.example_of(spec.buckets[0]).require_plain()
            return load_or_build(spec, self._settings, Cache.of(self._settings))
        except (TraceError, InputError) as error:
            raise NoGraphError(
                f"has a part that runs eagerly and skips the cache: {error}"
            ) from None


def run_eagerly(module: fx.GraphModule, *inputs: Any) -> Any:
    count("eager_calls")
    return module.forward(*inputs)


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
    """Returns the types of device for which the graph turns autocast on or off."""
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    nodes = (node for graph in graphs for node in graph.nodes)
    return {str(node.args[0]) for node in nodes if node.target is private.enter_autocast}


def _shapes_of(module: fx.GraphModule) -> Shapes:
    """Finds what Dynamo has left open. Its guards hold each call to this, and fix all the rest."""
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


def _has_at_most_a_batch_size(shapes: Shapes) -> bool:
    tensors = [leaf.sizes for leaf in shapes.leaves if isinstance(leaf, TensorShape)]
    first = {size for sizes in tensors for size in sizes[:1] if isinstance(size, str)}
    rest = {size for sizes in tensors for size in sizes[1:] if isinstance(size, str)}
    return len(shapes.symbols) <= 1 and first.issuperset(shapes.symbols) and not rest


def _portable(module: fx.GraphModule, floats: Sequence[int]) -> fx.GraphModule:
    """Copies the graph so that it takes these inputs as Python floats, and runs on any rank.

    Dynamo writes the index of the inputs' device into the code, from where it would enter the key.
    """
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    placeholders = graph.find_nodes(op="placeholder")
    for node in (placeholders[index] for index in floats):
        for user in list(node.users):
            user.replace_all_uses_with(node)
            graph.erase_node(user)
    values = (node.meta.get("example_value") for node in placeholders)
    used = devices.accelerators(value for value in values if isinstance(value, torch.Tensor))

    def without_index(value: Any) -> Any:
        is_the_only_one = isinstance(value, torch.device) and used == [value]
        return torch.device(value.type) if is_the_only_one else value

    for node in graph.nodes if used else ():
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), without_index)
    return fx.GraphModule(module, graph)


def _as_function(module: fx.GraphModule) -> Callable[..., Any]:
    """Keeps the graph's code and the attributes that it names, and drops Dynamo's bookkeeping."""
    holder = torch.nn.Module()
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            name = str(node.target).partition(".")[0]
            value = getattr(module, name)
            is_graph = isinstance(value, fx.GraphModule)
            setattr(holder, name, _as_function(value) if is_graph else value)
    code = module.graph.python_code("self")
    namespace = {**code.globals, ORIGINAL_LINES: _original_lines(module.graph, code.src)}
    exec(compile(code.src, "<torch.compile graph>", "exec"), namespace)
    return namespace["forward"].__get__(holder)  # type: ignore[no-any-return]


def _original_lines(graph: fx.Graph, source: str) -> dict[int, str]:
    """Maps lines of the generated code to the user's lines, which messages name instead."""
    by_name = {}
    for node in graph.nodes:
        frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
        for file, line in frames:
            if origin.of_file(file) not in origin.VERSIONED:
                by_name[node.name] = f"{file}:{line}"
    names = (re.split(r"\W", line.strip())[0] for line in source.splitlines())
    return {number: by_name[name] for number, name in enumerate(names, 1) if name in by_name}
