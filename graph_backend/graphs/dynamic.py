"""The dynamic graphs of one model, called as the model is."""

import copy
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from graph_backend._errors import InputError
from graph_backend.graphs import buckets
from graph_backend.graphs.checked import CheckedGraphs, Route, Watch
from graph_backend.graphs.loading import LoadedGraphs
from graph_backend.graphs.shapes import Sizes
from graph_backend.graphs.spec import DYNAMIC, Call, GraphSpec


class DynamicGraphSet:
    """Mostly there is one. Sizes that break its conditions get another, through `load`.

    `limits` are the largest values that some of the symbols may take.
    """

    def __init__(
        self,
        loaded: LoadedGraphs,
        load: Callable[[GraphSpec], LoadedGraphs],
        limits: Mapping[str, int],
        watch: Watch = "model",
    ) -> None:
        assert loaded.spec.dynamic
        self._spec, self._dynamic = loaded.spec, loaded.spec.dynamic
        self._load, self._limits, self._watch = load, limits, watch
        example = self._spec.example_of(DYNAMIC)
        self._expected = buckets.describe_dynamic(example, self._dynamic.shapes)
        self._shown = buckets.signature_text(example, self._expected)
        self._checked = [CheckedGraphs(loaded, [DYNAMIC], watch)]
        self._lock = threading.Lock()
        self.reports = [report for report in loaded.reports if report.batch_size == DYNAMIC]

    def __deepcopy__(self, memo: dict[int, Any]) -> "DynamicGraphSet":
        twin = memo[id(self)] = copy.copy(self)
        twin._checked = copy.deepcopy(self._checked, memo)
        return twin

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Call.of(args, kwargs)
        sizes = self._sizes(call)
        checked = self.cover(sizes)
        graph = checked.graphs[DYNAMIC]
        route = Route(graph, checked.output_tree(graph), [()] * len(call.tensors), sizes=sizes)
        return checked.run(route, call)

    def cover(self, sizes: Sizes) -> CheckedGraphs:
        """The graph for these sizes, which is loaded or built now if need be."""
        if found := self._find(sizes):
            return found
        with self._lock:
            return self._find(sizes) or self._add(sizes)

    def _find(self, sizes: Sizes) -> CheckedGraphs | None:
        holding = (each for each in self._checked if each.graphs[DYNAMIC].holds_for(*sizes))
        return next(holding, None)

    def _add(self, sizes: Sizes) -> CheckedGraphs:
        first = self._checked[0]
        first.weights(first.graphs[DYNAMIC])  # or the new graph would be of a changed model
        dynamic = replace(self._dynamic, sizes=sizes)
        loaded = self._load(replace(self._spec, model=first.model, batch_sizes=(), dynamic=dynamic))
        self._checked.append(CheckedGraphs(loaded, [DYNAMIC], self._watch))
        self.reports = self.reports + loaded.reports
        return self._checked[-1]

    def _sizes(self, call: Call) -> Sizes:
        shapes = self._dynamic.shapes
        call.require_plain()
        given = buckets.describe_dynamic(call, shapes)
        if given != self._expected or not shapes.fit(call.leaves):
            raise InputError(
                f"the graphs take ({self._shown}) but were given "
                f"({buckets.signature_text(call, buckets.describe_call(call))}); "
                "pass such arguments, or capture again with these"
            )
        self._checked[0].require_same_device(call)
        sizes = shapes.sizes_of(call.leaves)
        for name, size in zip(shapes.symbols, sizes, strict=True):
            if size < 1:
                raise InputError(f"the {name} is {size}; pass at least 1")
            if size > self._limits.get(name, size):
                raise InputError(
                    f"a {name} of {size} is over max_{name}, which is {self._limits[name]}; "
                    "shorten it, or capture again with a larger one"
                )
        return sizes
