"""The dynamic graphs of one model, called as the model is."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from graph_backend._errors import InputError
from graph_backend._log import warn_once
from graph_backend.graphs import buckets, locking
from graph_backend.graphs.checked import (
    CheckedGraphs,
    NoGraphError,
    Route,
    Watch,
    keywords_of,
    require_keywords,
)
from graph_backend.graphs.graph import Graph
from graph_backend.graphs.load import LoadedGraphs
from graph_backend.graphs.shapes import Sizes
from graph_backend.graphs.spec import DYNAMIC, Call, GraphSpec

_MAX_GRAPHS = 16  # of a user's model, which can run eagerly instead
_MAX_ROUTES = 4096


class DynamicGraphSet:
    """Sizes that break the conditions of every graph so far get another, through `load`.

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
        self._keywords = [keywords_of(example)]
        self._size_limit = SizeLimit(self._spec.label, can_run_eagerly=watch == "model")
        self._size_limit.count()
        self._checked = [self._checked_of(loaded)]
        self._routes: dict[buckets.Signature, tuple[CheckedGraphs, Route]] = {}
        self.reports = [report for report in loaded.reports if report.batch_size == DYNAMIC]

    def __deepcopy__(self, memo: dict[int, Any]) -> "DynamicGraphSet":
        twin = memo[id(self)] = copy.copy(self)
        twin._checked, twin._routes = copy.deepcopy(self._checked, memo), {}
        twin._size_limit = copy.copy(self._size_limit)
        return twin

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(Call.of(args, kwargs))

    def run(self, call: Call) -> Any:
        signature = buckets.signature(call)
        if (found := self._routes.get(signature)) is None:
            sizes = self._sizes(call)
            checked = self.cover(sizes)
            graph = checked.graphs[DYNAMIC]
            route = Route(graph, checked.output_tree(graph), [()] * len(call.tensors), sizes=sizes)
            if len(self._routes) >= _MAX_ROUTES:
                self._routes = {}
            found = self._routes[signature] = checked, route
        return found[0].run(found[1], call)

    def cover(self, sizes: Sizes) -> CheckedGraphs:
        """The graph for these sizes, which is loaded or built now if need be."""
        if found := self._find(sizes):
            return found
        self._size_limit.require_room()
        with locking.changing_models():
            return self._find(sizes) or self._add(sizes)

    def _find(self, sizes: Sizes) -> CheckedGraphs | None:
        holding = (each for each in self._checked if each.graphs[DYNAMIC].holds_for(*sizes))
        return next(holding, None)

    def _add(self, sizes: Sizes) -> CheckedGraphs:
        first = self._checked[0]
        first.weights(first.graphs[DYNAMIC])  # or the new graph would be of a changed model
        self._size_limit.count()
        dynamic = replace(self._dynamic, sizes=sizes)
        loaded = self._load(replace(self._spec, model=first.model, batch_sizes=(), dynamic=dynamic))
        self._checked.append(self._checked_of(loaded))
        self.reports = self.reports + loaded.reports
        return self._checked[-1]

    def _checked_of(self, loaded: LoadedGraphs) -> CheckedGraphs:
        self._size_limit.note(loaded.graphs[DYNAMIC])
        return CheckedGraphs(loaded, [DYNAMIC], self._watch)

    def _sizes(self, call: Call) -> Sizes:
        shapes = self._dynamic.shapes
        given = buckets.describe_dynamic(call, shapes)
        if given != self._expected:
            require_keywords(call, self._keywords)
        call.require_plain()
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


class SizeLimit:
    """Counts the graphs of one model, and says once why there are many."""

    def __init__(self, label: str, *, can_run_eagerly: bool) -> None:
        self._label, self._limit = label, _MAX_GRAPHS if can_run_eagerly else None
        self._then = f". After {self._limit} graphs, further sizes run eagerly" * can_run_eagerly
        self._attempts, self._why = 0, ""

    def require_room(self) -> None:
        if self._attempts == self._limit:
            raise NoGraphError(self._why or f"takes another path at many sizes{self._then}")

    def count(self) -> None:
        """Before each graph is loaded or built."""
        self.require_room()
        self._attempts += 1

    def note(self, graph: Graph) -> None:
        for condition in graph.calling.conditions:
            if not self._why and (fixed := re.fullmatch(r"(\w+) == ([2-9]|\d\d+)", condition)):
                self._why = (
                    f"takes the size {fixed[1]!r} as a plain number, as len(x) or range(n) does, "
                    "so each value of it is compiled on its own; x.shape[0] and tensor operations "
                    f"would spare that{self._then}"
                )
                warn_once(f"{self._label} {self._why}")
