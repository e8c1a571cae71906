"""Serving a graph that Dynamo has traced, for each of the sizes and numbers that it is given."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend._counters import count
from graph_backend._errors import InputError, TraceError
from graph_backend._log import warn_once
from graph_backend._torch_private import pytree
from graph_backend.cache.store import GraphStore
from graph_backend.graphs import dynamo, locking
from graph_backend.graphs.checked import NoGraphError
from graph_backend.graphs.dynamic import SizeLimit
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.shapes import Shapes, Sizes, TensorShape
from graph_backend.graphs.spec import Call, Dynamic, GraphSpec
from graph_backend.settings import Settings

_Run = Callable[[Sequence[Any], Sizes], Any]


class ByNumbers:
    """A float is a constant of its graphs, until it has had `max_graphs` values."""

    def __init__(self, module: fx.GraphModule, label: str, settings: Settings) -> None:
        self._module, self._label, self._settings = module, label, settings
        self._shapes = dynamo.shapes_of(module)
        self._numbers = dynamo.wrapped_numbers(module)
        self._others = [
            index
            for index, node in enumerate(module.graph.find_nodes(op="placeholder"))
            if self._shapes.leaves[index] is None
            and not isinstance(node.meta.get("example_value"), torch.SymInt)
        ]
        self._graphs: dict[tuple[tuple[int, str], ...], _BySizes] = {}

    def __call__(self, *given: Any) -> Any:
        if transform := private.transform_in_effect():  # Dynamo has no guard for some of them
            warn_once(f"{self._label} runs eagerly under {transform}")
            count("eager_calls")
            return self._module.forward(*given)
        inputs, numbers = list(given), self._numbers
        for index in numbers:
            inputs[index] = inputs[index].item()
        constants = tuple((index, repr(inputs[index])) for index in (*numbers, *self._others))
        if graphs := self._graphs.get(constants):
            return graphs(inputs)
        with locking.loading():
            if numbers is self._numbers:
                self._add(constants)
        return self(*given)

    def _add(self, constants: tuple[tuple[int, str], ...]) -> None:
        if len(self._graphs) >= self._settings.max_graphs:
            unchanged = {index for index, _ in set(constants).intersection(*self._graphs)}
            if not unchanged.issuperset(self._numbers):
                self._numbers = [index for index in self._numbers if index in unchanged]
                self._graphs = {}
                return
        leaves = [None if at in self._numbers else s for at, s in enumerate(self._shapes.leaves)]
        module = dynamo.with_plain_numbers(self._module, self._numbers)
        shapes = Shapes(self._shapes.symbols, leaves)
        self._graphs.setdefault(constants, _BySizes(module, self._label, shapes, self._settings))


class _BySizes:
    """Where only the batch size is open, a graph for each up to a limit. Otherwise dynamic ones."""

    def __init__(
        self, module: fx.GraphModule, label: str, shapes: Shapes, settings: Settings
    ) -> None:
        self._label, self._shapes, self._settings = label, shapes, settings
        self._function = dynamo.as_function(module)
        self._portable = dynamo.as_function(dynamo.on_current_device(module))
        self._grad_switches = [
            node.args[0] for node in module.graph.nodes if node.target is private.set_grad_enabled
        ]
        self._max_fixed = settings.max_graphs if _has_only_a_batch_size(shapes) else 0
        self._size_limit = SizeLimit(label, can_run_eagerly=True)
        self._fixed: dict[Sizes, _Run] = {}
        self._dynamic: list[tuple[Callable[..., bool], _Run]] = []

    def __call__(self, inputs: Sequence[Any]) -> Any:
        sizes = self._shapes.sizes_of(inputs)
        if run := self._find(sizes):
            return run(inputs, sizes)
        try:
            with locking.loading():
                run = self._find(sizes) or self._add(Call(inputs), sizes)
        except NoGraphError as error:
            why = f"{self._label} {error}"
        except (TraceError, InputError) as error:
            why = f"part of {self._label} runs eagerly and skips the cache: {error}"
        else:
            return run(inputs, sizes)
        result = self._run_eagerly(inputs, sizes)  # if this raises too, the inputs were at fault
        warn_once(why)
        self._dynamic.append((lambda *any_sizes: True, self._run_eagerly))
        return result

    def _find(self, sizes: Sizes) -> _Run | None:
        holding = (run for holds_for, run in self._dynamic if holds_for(*sizes))
        return self._fixed.get(sizes) or next(holding, None)

    def _add(self, call: Call, sizes: Sizes) -> _Run:
        call.require_plain()
        spec = GraphSpec(self._portable, self._label, is_generated=True)
        if len(self._fixed) < self._max_fixed:
            spec = replace(spec, batch_sizes=[_batch_size(call)], example=lambda size: call)
        else:
            self._size_limit.count()
            spec = replace(spec, dynamic=Dynamic(self._shapes, sizes, lambda at: call))
        loaded = load_or_build(spec, self._settings, GraphStore.of(self._settings))
        [graph] = loaded.graphs.values()
        self._size_limit.note(graph)
        tree = loaded.output_trees[graph.calling.output_form]
        weights = [loaded.tensors[path] for path in graph.calling.weights]
        switches, is_dynamic = self._grad_switches, spec.dynamic is not None

        def run(inputs: Sequence[Any], sizes: Sizes) -> Any:
            tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
            outputs = graph.run(weights, tensors, sizes if is_dynamic else ())
            if switches:
                private.set_grad_enabled(switches[-1])
            return pytree.tree_unflatten(outputs, tree)

        if is_dynamic:
            self._dynamic.append((graph.holds_for, run))
        else:
            self._fixed[sizes] = run
        return run

    def _run_eagerly(self, inputs: Sequence[Any], sizes: Sizes) -> Any:
        count("eager_calls")
        return self._function(*inputs)


def _has_only_a_batch_size(shapes: Shapes) -> bool:
    """Or no open size at all."""
    tensors = [leaf.sizes for leaf in shapes.leaves if isinstance(leaf, TensorShape)]
    first = {size for sizes in tensors for size in sizes[:1] if isinstance(size, str)}
    rest = {size for sizes in tensors for size in sizes[1:] if isinstance(size, str)}
    return len(shapes.symbols) <= 1 and first.issuperset(shapes.symbols) and not rest


def _batch_size(call: Call) -> int:
    """For listings only: the first dimension of the first input that is no parameter."""
    data = (t for t in call.tensors if t.ndim and not isinstance(t, torch.nn.Parameter))
    return next((tensor.shape[0] for tensor in data), 1) or 1
