"""Walks the objects that a forward pass can reach, and states each as a fact under its path.

Facts hold no weight values, addresses or file paths, so they are equal in another process.
"""

import collections
import enum
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy
import torch

from graph_backend import _torch_private as private
from graph_backend.cache.key import digest
from graph_backend.compilers.base import TensorSpec
from graph_backend.graphs.key import origin
from graph_backend.graphs.key.bytecode import code_digest, references
from graph_backend.graphs.key.origin import Origin

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
_BY_REPR = (
    *(_PLAIN - {type(None)}),
    *(enum.Enum, range, slice, numpy.generic, numpy.dtype),
    *(torch.dtype, torch.layout, torch.memory_format),
)
_BY_TYPE = (logging.Logger, logging.LoggerAdapter, PurePath, type(os.environ))
# Where a checkpoint came from, and settings of transformers that no forward pass reads.
_EXEMPT = private.MODULE_INTERNALS | {
    *("name_or_path", "_name_or_path", "_commit_hash", "transformers_version", "architectures"),
    *("generation_config", "bos_token_id", "eos_token_id", "transformers.js_config"),
    *("_is_hf_initialized", "_weight_conversions"),
}
_MAX_DEPTH = 100
Ignored = Callable[[str, object], bool]  # from an attribute's name and value


class Slot(NamedTuple):
    """A place that held `value` when it was described."""

    path: str
    container: Any
    key: Any
    value: Any


class Description:
    """`slots` and `containers` say where the facts came from, to see cheaply if they still hold."""

    def __init__(self, is_ignored: Ignored | None = None) -> None:
        self._is_ignored = is_ignored
        self.facts: dict[str, str] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.slots: list[Slot] = []
        self.containers: list[tuple[str, Any, Any]] = []  # path, container, copy
        self.namespaces: dict[str, dict[str, Any]] = {}
        self._paths: dict[int, tuple[str, object]] = {}
        self._classes: dict[type, str] = {}
        self._depth = 0

    def add(self, path: str, value: Any) -> None:
        if type(value) in _PLAIN:
            self.facts[path] = repr(value)
        elif self._depth < _MAX_DEPTH and not (self._is_ignored and self._is_ignored("", value)):
            self._depth += 1
            self.facts[path] = self._fact(path, value)
            self._depth -= 1

    def add_slot(self, path: str, container: Any, key: Any) -> None:
        self.slots.append(Slot(path, container, key, container[key]))
        self.add(path, container[key])

    def add_hooks(self, path: str, hooks: dict[int, Any]) -> None:
        # By position: their keys count the hooks of the whole process.
        self._hold(path, hooks)
        for index, key in enumerate(hooks):
            self.add_slot(f"{path}.{index}", hooks, key)

    def _fact(self, path: str, value: Any) -> str:
        if isinstance(value, _BY_REPR):
            return repr(value)
        if isinstance(value, torch.device):
            return value.type
        if isinstance(value, tuple):
            for index, item in enumerate(value):
                self.add(f"{path}.{index}", item)
            return f"{type(value).__name__} of {len(value)}"
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, private.OPERATOR_TYPES):
            return str(value)
        if isinstance(value, ModuleType | BuiltinFunctionType):
            return str(value.__name__)
        if isinstance(value, _BY_TYPE):
            return type(value).__name__
        if id(value) in self._paths:
            return f"same as {self._paths[id(value)][0]}"
        self._paths[id(value)] = (path, value)  # held, so that its id is not reused
        return self._first_sight(path, value)

    def _first_sight(self, path: str, value: Any) -> str:
        if isinstance(value, torch.Tensor):
            self.tensors[path] = value
            return str(TensorSpec.of(value) if value.layout == torch.strided else value.layout)
        if isinstance(value, numpy.ndarray):
            return f"{value.dtype}{list(value.shape)} {digest(value.tobytes())}"
        if isinstance(value, FunctionType):
            return self._function(path, value)
        if isinstance(value, set | frozenset):
            return repr(sorted(repr(i) if type(i) in _PLAIN else _name(i) for i in value))
        if isinstance(value, dict | list):
            self._hold(path, value)
            for key in list(value if isinstance(value, dict) else range(len(value))):
                self.add_slot(f"{path}.{key if type(key) in _PLAIN else _name(key)}", value, key)
            order = [key for key in value if type(key) in _PLAIN] if isinstance(value, dict) else ""
            return f"{type(value).__name__} of {len(value)} {order}"
        for name, part in _parts(value):
            self.add(f"{path}.{name}", part)
        if isinstance(attributes := getattr(value, "__dict__", None), dict):
            self._attributes(path, attributes)
            for name in private.MODULE_MEMBERS if isinstance(value, torch.nn.Module) else ():
                self._attributes(path, attributes[name], exempt=())
            for name in private.MODULE_HOOKS if isinstance(value, torch.nn.Module) else ():
                self.add_hooks(f"{path}.{name}", attributes[name])
            if isinstance(value, torch.nn.Module) and len(attributes["_modules"]) > 1:
                self.facts[f"{path}.<order>"] = digest(" ".join(attributes["_modules"]))
        return self._class(type(value))

    def _attributes(self, path: str, held: dict[str, Any], exempt: Iterable[str] = _EXEMPT) -> None:
        self._hold(path, held)
        for name in list(held):
            if name not in exempt and not (self._is_ignored and self._is_ignored(name, None)):
                self.add_slot(f"{path}.{name}", held, name)

    def _hold(self, path: str, container: Any) -> None:
        copy = list(container) if isinstance(container, list) else dict(container)
        self.containers.append((path, container, copy))

    def _function(self, path: str, function: FunctionType) -> str:
        code, namespace = function.__code__, function.__globals__
        owner = origin.of_file(code.co_filename)
        if owner in origin.VERSIONED:
            if wrapped := getattr(function, "__wrapped__", None):  # by torch.no_grad(), say
                self.add(f"{path}.<wrapped>", wrapped)
            return _name(function)
        bound = {"<defaults>": function.__defaults__, "<keywords>": function.__kwdefaults__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            try:
                bound[name] = cell.cell_contents
            except ValueError:
                continue  # not assigned yet
        if "__name__" in namespace:
            self.namespaces.setdefault(namespace["__name__"], namespace)
        else:  # generated code, whose globals a later process could not find by name
            used = {chain.partition(".")[0] for chain in references(code)[0]}
            bound |= {name: namespace[name] for name in sorted(used & namespace.keys())}
        for name, value in bound.items():
            if value is not None and is_watched(value, owner):
                self.add(f"{path}.{name}", value)
        return f"{function.__name__} {code_digest(code)[:16]}"

    def _class(self, kind: type) -> str:
        """Its name. Its members become facts of their own, once."""
        if kind not in self._classes:
            name = _name(kind)
            while name in self._classes.values():
                name += "'"
            self._classes[kind] = name
            for base in kind.__mro__[1:-1]:
                self._class(base)
            owner = origin.of_module(sys.modules.get(kind.__module__))
            for member, value in list(vars(kind).items()):
                if _is_watched_member(member, value, owner):
                    self.add(f"<{name}>.{member}", value)
        return self._classes[kind]


def is_watched(value: object, owner: Origin) -> bool:
    """A library's registries and caches fill as a process runs, and would cause needless misses."""
    return owner is Origin.USER or isinstance(value, _BY_REPR) or _is_code(value)


def _is_code(value: object) -> bool:
    wrappers = (staticmethod, classmethod, property, functools.partial)
    return isinstance(value, (FunctionType, BuiltinFunctionType, type, *wrappers)) or (
        "__wrapped__" in getattr(value, "__dict__", ())
    )


def _is_watched_member(name: str, value: object, owner: Origin) -> bool:
    if owner in origin.VERSIONED:
        return name == "forward"  # in case it was patched
    if owner is Origin.INSTALLED:
        return name in ("forward", "__call__") or not (name[0] == "_" or _is_code(value))
    return _is_code(value) or not name.startswith(("__", "_abc_"))


def _parts(value: Any) -> list[tuple[str, Any]]:
    """What an object holds outside its `__dict__`."""
    names: Iterable[str] = ()
    if isinstance(value, MethodType):
        names = ("__func__", "__self__")
    elif isinstance(value, staticmethod | classmethod):
        names = ("__func__",)
    elif isinstance(value, property):
        names = ("fget",)
    elif isinstance(value, functools.partial):
        names = ("func", "args", "keywords")
    elif isinstance(value, collections.deque):
        return [("items", tuple(value))]
    elif isinstance(value, Mapping) and not hasattr(value, "__dict__"):
        return [("items", dict(value))]
    elif not isinstance(value, torch.nn.Module):
        slots = (vars(base).get("__slots__", ()) for base in type(value).__mro__)
        names = [name for listed in slots for name in listed if not name.startswith("__")]
    return [(name, getattr(value, name, None)) for name in names]


def _name(value: Any) -> str:
    named = value if isinstance(value, type | FunctionType) else type(value)
    return f"{named.__module__}.{named.__qualname__}"
