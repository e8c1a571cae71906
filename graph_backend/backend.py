"""The `ascend_graph` backend of `torch.compile`.

Dynamo traces before it calls a backend, so this route skips compiling but not tracing or guards.
"""

import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend._errors import InputError, TraceError
from graph_backend._log import warn_once
from graph_backend._torch_private import pytree
from graph_backend.cache.store import GraphStore
from graph_backend.graphs.key import origin
from graph_backend.graphs.key.reads import ORIGINAL_LINES
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.spec import Call, GraphSpec
from graph_backend.settings import Settings, load
from graph_backend.settings import parsing as parse

_OPTIONS = ("cache_dir", "compiler", "max_graphs")


def ascend_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    options = options or {}
    parse.refuse_unknown("option", options, _OPTIONS)
    settings = load(options)
    if mode not in (None, "default"):
        warn_once(f"torch.compile's mode {mode!r} has no effect on the ascend_graph backend")
    if _needs_autograd(module):
        warn_once(
            "autograd is on, so ascend_graph runs this model eagerly and skips the cache; "
            "call it under torch.no_grad() or torch.inference_mode() to get cached graphs"
        )
        return module.forward
    return _GraphsBySize(module, settings)


class _GraphsBySize:
    """One graph for each set of sizes that Dynamo's graph is called with, up to a limit."""

    def __init__(self, module: fx.GraphModule, settings: Settings) -> None:
        self._settings, self._limit = settings, settings.max_graphs
        self._label = private.dynamo_frame_name()
        self._numbers = _unwrap_numbers(module)
        self._function = _as_function(module)
        self._portable = _as_function(_on_current_device(module))
        self._grad_switches = [
            node.args[0] for node in module.graph.nodes if node.target is private.set_grad_enabled
        ]
        # Dynamo's guards pin the rest, the weights among it.
        self._varying = [
            index
            for index, node in enumerate(module.graph.find_nodes(op="placeholder"))
            if index in self._numbers or _is_symbolic(node.meta.get("example_value"))
        ]
        self._graphs: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def __call__(self, *inputs: Any) -> Any:
        if self._numbers:
            inputs = tuple(v.item() if i in self._numbers else v for i, v in enumerate(inputs))
        signature = tuple(_varying_part(inputs[index]) for index in self._varying)
        return (self._graphs.get(signature) or self._add(signature, inputs))(*inputs)

    def _add(self, signature: tuple[Any, ...], inputs: Sequence[Any]) -> Callable[..., Any]:
        with self._lock:
            if signature in self._graphs:
                return self._graphs[signature]
            if len(self._graphs) >= self._limit:
                warn_once(
                    f"{self._label} has graphs for {self._limit} input sizes, and further sizes "
                    "run eagerly; pad the inputs, or raise the option max_graphs"
                )
                return self._function
            try:
                self._graphs[signature] = self._load(Call(inputs))
            except (TraceError, InputError) as error:
                warn_once(f"part of {self._label} runs eagerly and skips the cache: {error}")
                self._graphs[signature] = self._function
            return self._graphs[signature]

    def _load(self, call: Call) -> Callable[..., Any]:
        call.require_plain()
        size = _batch_size(call)
        spec = GraphSpec(self._portable, self._label, [size], lambda size: call, is_generated=True)
        loaded = load_or_build(spec, self._settings, GraphStore.of(self._settings))
        graph = loaded.graphs[size]
        tree = loaded.output_trees[graph.calling.output_form]
        weights = [loaded.snapshot.tensors[path] for path in graph.calling.weights]
        switches = self._grad_switches

        def run(*inputs: Any) -> Any:
            outputs = graph.run(weights, [v for v in inputs if isinstance(v, torch.Tensor)])
            if switches:
                private.set_grad_enabled(switches[-1])
            return pytree.tree_unflatten(outputs, tree)

        return run


def _needs_autograd(module: fx.GraphModule) -> bool:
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


def _unwrap_numbers(module: fx.GraphModule) -> set[int]:
    """Dynamo passes a Python float that may vary as a tensor. Take it as a number again."""
    unwrapped = set()
    for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
        if private.is_wrapped_number(node) and all(user.target == "item" for user in node.users):
            for user in list(node.users):
                user.replace_all_uses_with(node)
                module.graph.erase_node(user)
            unwrapped.add(index)
    module.recompile()
    return unwrapped


def _on_current_device(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo writes the index of the inputs' device into the code, and so into the key."""
    values = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    used = devices.accelerators(value for value in values if isinstance(value, torch.Tensor))
    if len(used) != 1:
        return module

    def without_index(value: Any) -> Any:
        is_used = isinstance(value, torch.device) and value == used[0]
        return torch.device(value.type) if is_used else value

    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), without_index)
    return fx.GraphModule(module, graph)


def _as_function(module: fx.GraphModule) -> Callable[..., Any]:
    """The graph's code with the attributes that it names, and none of Dynamo's bookkeeping."""
    holder = torch.nn.Module()
    for node in module.graph.nodes:
        if node.op in ("get_attr", "call_module"):
            name = str(node.target).partition(".")[0]
            value = getattr(module, name)
            setattr(
                holder, name, _as_function(value) if isinstance(value, fx.GraphModule) else value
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


def _is_symbolic(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return True
    return value.layout != torch.strided or any(
        isinstance(size, torch.SymInt) for size in (*value.shape, *value.stride())
    )


def _varying_part(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    return (value.shape, value.stride()) if value.layout == torch.strided else value.shape


def _batch_size(call: Call) -> int:
    """For listings only: the first dimension of the first input that is no parameter."""
    data = (t for t in call.tensors if t.ndim and not isinstance(t, torch.nn.Parameter))
    return next((tensor.shape[0] for tensor in data), 1)
