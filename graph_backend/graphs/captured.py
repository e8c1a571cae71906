"""The module that `capture` returns. It stands wherever its model stood, and where the graphs
would not give the model's result, it gets new ones or calls the model.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn
from typing_extensions import Self

from graph_backend import _torch_private as private
from graph_backend._counters import count
from graph_backend._errors import CacheMissError, InputError, TraceError
from graph_backend._log import warn_once
from graph_backend.graphs import locking
from graph_backend.graphs.build.trace import Trace
from graph_backend.graphs.dispatch import Dispatcher
from graph_backend.graphs.guards import ChangedError, NoGraphError, WritesError
from graph_backend.graphs.load import LoadedGraphs
from graph_backend.graphs.shapes import Sizes
from graph_backend.graphs.spec import Call, GraphSpec, is_plain

_MAX_RELOADS = 16


class Server:
    """Decides between the dispatcher, new graphs and an eager call.

    A change that a library or an eager call has made gets new graphs, up to a limit. One that the
    user has made raises, since a compile in the middle of serving would surprise. Each dispatcher
    gets `limits`, and graphs for the sizes in `edges` at once.
    """

    def __init__(
        self,
        spec: GraphSpec,
        load: Callable[[GraphSpec], LoadedGraphs],
        extra_key: object,
        limits: Mapping[str, int] | None = None,
        edges: Sequence[Sizes] = (),
    ) -> None:
        self.model = spec.model
        self._spec, self._load, self._limits, self._edges = spec, load, limits, edges
        self._has_extra_key, self._reloads = extra_key is not None, 0
        self._is_serving = False
        self._has_run_eagerly = self._has_written = False  # since the graphs were loaded
        self._dispatcher: Dispatcher | None = self._load_graphs()  # None once all calls run eagerly
        self._is_serving = True

    def __deepcopy__(self, memo: dict[int, Any]) -> "Server":
        twin = memo[id(self)] = copy.copy(self)
        twin.model, twin._dispatcher = copy.deepcopy((self.model, self._dispatcher), memo)
        return twin

    def __call__(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        call = Call.of(args, kwargs)
        if circumstance := _what_graphs_would_ignore(call):
            warn_once(f"{self._spec.label} runs eagerly {circumstance}")
            return self._run_eagerly(args, kwargs)
        will_write = False
        while dispatcher := self._dispatcher:
            try:
                return dispatcher.run(call)
            except ChangedError as change:
                if change.is_users and not self._has_run_eagerly and dispatcher is self._dispatcher:
                    raise
                if not self._has_written:  # which has had its message
                    warn_once(f"{self._spec.label} gets new graphs, since {change.change}")
            except NoGraphError as why:
                will_write = isinstance(why, WritesError)
                if not (will_write and self._has_written):
                    warn_once(f"{self._spec.label} {why}")
                    break
            self._reload(dispatcher)
        with torch.no_grad():  # as the graphs run
            result = self._run_eagerly(args, kwargs)
        self._has_written |= will_write
        return result

    def _run_eagerly(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        count("eager_calls")
        with locking.using_models():
            self._has_run_eagerly = True
            return self.model(*args, **kwargs)

    def _load_graphs(self) -> Dispatcher:
        loaded = self._load(replace(self._spec, model=self.model, validate_trace=self._validate))
        for graph in loaded.graphs.values():
            if graph.calling.written_attributes and self._is_serving:
                raise WritesError(graph.calling.written_attributes)
        dispatcher = Dispatcher(loaded, "model", load=self._load, limits=self._limits)
        for sizes in self._edges:
            with contextlib.suppress(NoGraphError):  # the first such call says so
                dispatcher.cover(sizes)
        return dispatcher

    def _reload(self, outdated: Dispatcher) -> None:
        with locking.changing_models():
            if self._dispatcher is not outdated:
                return  # another thread has done it
            try:
                if self._reloads >= _MAX_RELOADS:
                    raise NoGraphError("changes again and again, so it runs eagerly from now on")
                self._reloads += 1
                self._dispatcher = self._load_graphs()
            except (InputError, TraceError, CacheMissError) as error:
                self._dispatcher = None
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


def _what_graphs_would_ignore(call: Call) -> str | None:
    """Names what must see each operator that runs, as autograd and subclasses of tensors must."""
    if transform := private.transform_in_effect():
        return f"under {transform}"
    for tensor in call.tensors:
        if type(tensor) not in (torch.Tensor, nn.Parameter) or not is_plain(tensor):
            return "on subclasses of tensors, and on sparse, conjugate or negative views"
        if tensor.requires_grad and torch.is_grad_enabled():
            return "on arguments that require gradients; use torch.no_grad() for inference"
    return None


class Captured(nn.Module):
    """Calls go to the graphs, and all else to the model.

    It has the model's own parameters and submodules under their own names, so a parent's
    `state_dict` keeps its keys.
    """

    def __init__(self, server: Server) -> None:
        super().__init__()
        model = server.model
        vars(self).update(_server=server, _model=model, forward=_forward(server))
        if isinstance(model, nn.Module):
            vars(self).update({group: vars(model)[group] for group in private.MODULE_MEMBERS})
            del vars(self)["training"]
            _replace_behind_properties()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The hooks for every module run for the model, so they must not run for this one too."""
        if not any(vars(self)[group] for group in private.MODULE_HOOKS):
            return self.forward(*args, **kwargs)
        if any(private.global_module_hooks()):
            raise InputError(
                "a captured model has hooks of its own, and so has every module; register them "
                "on the model itself, and capture it again"
            )
        return super().__call__(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if "_model" not in vars(self):
            raise AttributeError(name)
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_model" in vars(self) and name not in vars(self) and not hasattr(nn.Module, name):
            setattr(self._model, name, value)
        else:
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self._model)})

    def __repr__(self) -> str:
        return f"Captured({self._model!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Captured":
        twin = memo[id(self)] = Captured(copy.deepcopy(self._server, memo))
        hooks = {name: vars(self)[name] for name in vars(self) if "hook" in name}
        vars(twin).update(copy.deepcopy(hooks, memo))
        return twin

    def __copy__(self) -> "Captured":
        return Captured(self._server)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise InputError(
            "what capture returns holds native code, and cannot be pickled; pickle the model, and "
            "capture it in the other process, which loads the same graphs from the cache"
        )

    def train(self, mode: bool = True) -> Self:
        self._module.train(mode)
        return self

    def apply(self, fn: Any) -> Self:
        self._module.apply(fn)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        yield from self._module.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._module.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._module._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._module._apply(*args, **kwargs)
        return self

    @property
    def _module(self) -> Any:
        """Returns the model, or for a plain function an empty module, to call its methods."""
        return self._model if isinstance(self._model, nn.Module) else super()


def _forward(server: Server) -> Callable[..., Any]:
    """Libraries choose the keywords to pass by the signature of `forward`, so it is the model's."""
    model = server.model

    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or private.is_faking_tensors():
            return model(*args, **kwargs)  # as a part of a larger graph
        return server(args, kwargs)

    with contextlib.suppress(Exception):  # a builtin has no signature to ask
        original = model.forward if isinstance(model, nn.Module) else model
        forward.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    return forward


@functools.cache
def _replace_behind_properties() -> None:
    """torch ignores an assignment of a module to a read-only property, in silence.

    sentence-transformers' `auto_model` is one, which only shows the submodule `model`.
    """

    def on_assignment(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        is_property = isinstance(getattr(type(parent), name, None), property)
        if isinstance(child, Captured) and is_property:
            for own_name, submodule in list(parent.named_children()):
                if submodule is child._model and own_name != name:
                    setattr(parent, own_name, child)

    nn.modules.module.register_module_module_registration_hook(on_assignment)
