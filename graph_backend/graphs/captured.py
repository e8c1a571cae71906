"""The module that `capture` returns. It stands wherever its model stood."""

import contextlib
import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from typing_extensions import Self

from graph_backend import _torch_private as private
from graph_backend._errors import InputError
from graph_backend.graphs.server import Server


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
        """Whose methods to call: the model's, or for a plain function those of an empty module."""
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
