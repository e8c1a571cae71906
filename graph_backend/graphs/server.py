"""Serving the calls of a captured model: by its graphs where they are right, and else eagerly."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend._counters import count
from graph_backend._errors import CacheMissError, InputError, TraceError
from graph_backend._log import warn_once
from graph_backend.graphs import locking
from graph_backend.graphs.build.trace import Trace
from graph_backend.graphs.checked import NoGraphError, WritesError
from graph_backend.graphs.dispatch import GraphSet
from graph_backend.graphs.dynamic import DynamicGraphSet
from graph_backend.graphs.key.snapshot import IDENTITY
from graph_backend.graphs.load import LoadedGraphs
from graph_backend.graphs.spec import Call, GraphSpec, is_plain
from graph_backend.graphs.watch import ChangedError

Dispatcher = GraphSet | DynamicGraphSet
_MAX_LOADS = 16


class Server:
    """A change that a library or an eager call has made gets new graphs, up to a limit.

    A change that the user has made raises, since a compile in the middle of serving would surprise.
    """

    def __init__(
        self,
        spec: GraphSpec,
        load: Callable[[GraphSpec], LoadedGraphs],
        dispatcher: Callable[[LoadedGraphs], Dispatcher],
        extra_key: object,
    ) -> None:
        self.model = spec.model
        self._spec, self._load, self._dispatcher = spec, load, dispatcher
        self._has_extra_key, self._loads_left = extra_key is not None, _MAX_LOADS
        self._settings = _torch_settings()
        self._is_serving = self._has_run_eagerly = self._has_written = False
        self._compares_identities = False
        self._graphs: Dispatcher | None = self._loaded()  # None once all calls run eagerly
        self._is_serving = True

    def __deepcopy__(self, memo: dict[int, Any]) -> "Server":
        twin = memo[id(self)] = copy.copy(self)
        twin.model, twin._graphs = copy.deepcopy((self.model, self._graphs), memo)
        return twin

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call = Call.of(args, kwargs)
        if circumstance := self._what_graphs_would_ignore(call):
            warn_once(f"{self._spec.label} runs eagerly {circumstance}")
            count("eager_calls")
            return self._run_model(args, kwargs)
        while (graphs := self._graphs) is not None:
            if self._has_written:
                self._load_again(graphs)
                continue
            try:
                return graphs.run(call)
            except ChangedError as change:
                if change.is_users and not self._has_run_eagerly and graphs is self._graphs:
                    raise
                warn_once(f"{self._spec.label} gets new graphs, since {change.change}")
                self._load_again(graphs)
            except NoGraphError as why:
                warn_once(f"{self._spec.label} {why}")
                writes = isinstance(why, WritesError)
                break
        else:
            writes = False
        count("eager_calls")
        with torch.no_grad():
            result = self._run_model(args, kwargs)
        self._has_written |= writes
        return result

    def _what_graphs_would_ignore(self, call: Call) -> str | None:
        if transform := private.transform_in_effect():
            return f"under {transform}"
        if (settings := _torch_settings()) != self._settings:
            names = (name for name in settings if settings[name] != self._settings[name])
            return f"while torch's {next(names)} is not what it was at capture"
        tensors = call.tensors
        if self._compares_identities and len(set(map(id, tensors))) < len(tensors):
            return "when it is given one tensor twice, since it may ask `a is b`; pass a view"
        for tensor in tensors:
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not is_plain(tensor):
                return "on subclasses of tensors, and on sparse, conjugate or negative views"
            if tensor.requires_grad and torch.is_grad_enabled():
                return "on arguments that require gradients; use torch.no_grad() for inference"
        return None

    def _run_model(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        with locking.using_models():
            self._has_run_eagerly = True
            return self.model(*args, **kwargs)

    def _loaded(self) -> Dispatcher:
        spec = replace(self._spec, model=self.model, validate_trace=self._validate)
        loaded = self._load(spec)
        for graph in loaded.graphs.values():
            if graph.calling.written_attributes and self._is_serving:
                raise WritesError(graph.calling.written_attributes)
        self._compares_identities = IDENTITY in loaded.reads
        return self._dispatcher(loaded)

    def _load_again(self, outdated: Dispatcher) -> None:
        with locking.changing_models():
            if self._graphs is not outdated:
                return  # another thread has done it
            try:
                if self._loads_left <= 0:
                    raise NoGraphError("changes again and again, so it runs eagerly from now on")
                self._loads_left -= 1
                self._graphs = self._loaded()
            except (InputError, TraceError, CacheMissError) as error:
                self._graphs = None
                why = error if isinstance(error, NoGraphError) else f"runs eagerly now: {error}"
                if not (self._has_written and isinstance(error, WritesError)):
                    warn_once(f"{self._spec.label} {why}")
            self._has_run_eagerly = self._has_written = False

    def _validate(self, trace: Trace) -> None:
        label = self._spec.label
        if trace.written_in_place:
            raise TraceError(
                f"cannot trace {label}: its forward pass changes {trace.written_in_place[0]} in "
                "place, which a graph would not repeat; keep such state in a buffer"
            )
        if trace.unchecked and not self._has_extra_key:
            raise TraceError(
                f"cannot capture {label}: {trace.unchecked[0]}, and a change to that could not "
                "be noticed at each call; pass what the model needs as an argument, or name it in "
                "extra_key and capture again whenever it changes"
            )
        # At capture such a graph is stored all the same, so that the next start need not trace.
        if trace.written_attributes and self._is_serving:
            raise WritesError(trace.written_attributes)


def _torch_settings() -> dict[str, object]:
    """Those of the key, but for autocast, which `CheckedGraphs` checks."""
    return {
        "default dtype": torch.get_default_dtype(),
        "default device": private.default_device(),
        "use of deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
    }
