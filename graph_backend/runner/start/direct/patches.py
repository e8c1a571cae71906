"""Tells whether the program has patched torch or transformers, or could as they are imported."""

import builtins
import functools
import importlib
import operator
import os
import sys
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from importlib import machinery
from types import BuiltinFunctionType, CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend.cache.key import digest_json
from graph_backend.graphs.key import origin
from graph_backend.runner.start.source import NotDirectError

# Python sets these by itself, when it warns, copies an object or is asked for annotations.
_BOOKKEEPING = ("__warningregistry__", "__slotnames__", "__annotations__", "__builtins__")
_WRAPPERS = {
    FunctionType: ("__code__", "__defaults__", "__kwdefaults__", "__closure__", "__dict__"),
    MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
}
_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})
_NATIVE = (type(len), type(str.join), type(int.__add__))  # functions and methods written in C
# The modules of common hooks that only say where a module is, or that leave packages alone.
_HARMLESS_HOOKS = (
    *("_distutils_hack", "_virtualenv", "__editable__*", "editables.*", "_*_editable*"),
    *("six", "*.six", "importlib_metadata", "*.importlib_metadata", "_pytest.assertion.rewrite"),
    *("pkg_resources.extern", "setuptools.extern", "transformers.*"),
)
_MACHINERY = (machinery.PathFinder, machinery.FileFinder, machinery.SourceFileLoader)


def transformers_modules() -> dict[str, ModuleType]:
    loaded = sys.modules.copy().items()
    return {name: module for name, module in loaded if module is not None and _is_own(name)}


class Namespaces:
    """All that transformers' modules hold at one moment, and torch's functions and layers.

    It follows classes, functions and registries, as far as they are transformers' own.
    """

    def __init__(self) -> None:
        self._modules = transformers_modules()
        self._torch = [(name, each, _flat(_torch_members(each))) for name, each in _torch_owners()]
        self._held: list[tuple[str, Any, list[Any]]] = []
        seen = set(map(id, self._modules.values()))
        for name, module in self._modules.items():
            waiting: list[Any] = [module]
            while waiting:
                holder = waiting.pop()
                if _is_the_programs(holder):
                    raise ValueError(f"another thread has patched {name}")
                if (members := _members(holder)) is None:
                    continue
                self._held.append((name, holder, members))
                for member in members:
                    if type(member) not in _PLAIN and id(member) not in seen:
                        seen.add(id(member))
                        waiting.append(member)

    def first_change(self) -> str | None:
        """Names a module or class in which something has been replaced, added or removed."""
        now = transformers_modules()
        for name in sorted(now.keys() | self._modules.keys()):
            if now.get(name) is not self._modules.get(name):
                return name
        for name, owner, members in self._torch:
            if not _are_same(members, _flat(_torch_members(owner))):
                return name
        for name, holder, members in self._held:
            if not _are_same(members, _members(holder) or []):
                return name
        return None


def _members(holder: Any) -> list[Any] | None:
    """Returns all that an object refers to, or None if it is not followed."""
    kind = type(holder)
    if names := _WRAPPERS.get(kind):
        return [getattr(holder, name) for name in names]
    if kind is CellType:
        try:
            return [holder.cell_contents]
        except ValueError:  # it is empty
            return []
    if issubclass(kind, type):
        is_own = _is_own(holder.__module__)
        return [*holder.__mro__, *_flat(vars(holder))] if is_own else None
    members = None
    # Subclasses load lazily in their own methods, so these are the base classes'.
    if issubclass(kind, dict):
        members = _flat(dict(dict.items(holder)))
    elif issubclass(kind, (list, tuple, set)):
        members = list(holder)
    is_module = issubclass(kind, ModuleType)
    if _is_own(vars(holder).get("__name__") if is_module else kind.__module__):
        members = [*(members or ()), kind, *_flat(getattr(holder, "__dict__", {}))]
    return members


def _flat(members: Mapping[Any, Any]) -> list[Any]:
    copied = dict(members)
    for name in _BOOKKEEPING:
        copied.pop(name, None)
    return [*copied, *copied.values()]


def _are_same(before: list[Any], now: list[Any]) -> bool:
    return len(before) == len(now) and all(map(operator.is_, before, now))


def _is_own(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] == "transformers"


def _is_the_programs(value: Any) -> bool:
    if type(value) is not FunctionType or _is_own(value.__globals__.get("__name__")):
        return False
    return origin.of_namespace(value.__globals__) is origin.Origin.USER


def renamed_in_torch() -> str:
    """Returns a digest of torch's functions that stand under another's name.

    That tells of `F.silu = F.gelu`. A function that is not torch's own at all raises.
    """
    renamed = {}
    for owner, holder in _torch_owners():
        for name, value in _torch_members(holder).items():
            value = _unbound(value)
            if not callable(value):
                continue
            if not _is_torchs(value):
                raise NotDirectError(f"this process has replaced {owner}.{name}")
            if (own_name := getattr(value, "__name__", None)) != name:
                renamed[f"{owner}.{name}"] = str(own_name)
    return digest_json(renamed)


def _torch_owners() -> Iterator[tuple[str, Any]]:
    yield from ((module.__name__, module) for module in (torch, torch.nn, torch.nn.functional))
    layers = (value for value in vars(torch.nn).values() if isinstance(value, type))
    yield from ((f"{kind.__module__}.{kind.__name__}", kind) for kind in (torch.Tensor, *layers))


def _torch_members(owner: Any) -> dict[str, Any]:
    """Returns the functions and layers of a module of torch, or all that a class of it has."""
    members = dict(vars(owner))
    if isinstance(owner, type):
        return {name: value for name, value in members.items() if name not in _BOOKKEEPING}
    return {name: value for name, value in members.items() if name[0] != "_" and callable(value)}


def _is_torchs(value: Any) -> bool:
    if isinstance(value, _NATIVE):
        return True
    if isinstance(value, functools.partial):
        return False
    if isinstance(value, FunctionType):
        is_deprecation = value.__globals__.get("__name__") == "typing_extensions"
        is_known = is_deprecation or origin.of_namespace(value.__globals__) in origin.VERSIONED
        return is_known and _is_torchs(vars(value).get("__wrapped__", len))
    kind = value if isinstance(value, type) else type(value)
    is_mock = kind.__module__ == "unittest.mock"
    module = sys.modules.get(kind.__module__)
    return not is_mock and module is not None and origin.of_module(module) in origin.VERSIONED


def require_no_hooks() -> None:
    """A hook could change the model as it is imported or run, which a record would not show."""
    if any(private.global_module_hooks()):
        raise NotDirectError("this process has set a hook on all modules")
    for hook in map(_unbound, _import_hooks()):
        if not callable(hook) and not hasattr(hook, "find_spec"):
            continue
        if isinstance(hook, BuiltinFunctionType):
            continue
        code = hook if isinstance(hook, type | FunctionType) else type(hook)
        if isinstance(code, FunctionType):
            namespace = code.__globals__  # a wrapper takes the `__module__` of what it wraps
        else:
            namespace = getattr(sys.modules.get(code.__module__), "__dict__", {})
        module = str(namespace.get("__name__", code.__module__))
        is_known = origin.of_namespace(namespace) in origin.VERSIONED and module != "unittest.mock"
        if not (is_known or any(fnmatchcase(module, each) for each in _HARMLESS_HOOKS)):
            raise NotDirectError(
                f"this process has an import hook, {module}.{code.__name__}, "
                "which may patch the model"
            )


def _import_hooks() -> Iterator[Any]:
    yield from (builtins.__import__, importlib.import_module, *sys.meta_path, *sys.path_hooks)
    for kind in _MACHINERY:
        yield from (each for base in kind.__mro__[:-1] for each in vars(base).values())
    for name in ("_frozen_importlib", "_frozen_importlib_external"):
        functions = vars(sys.modules[name]).values()
        yield from (each for each in functions if isinstance(each, FunctionType))
    # Python's own finder for a folder can be given other loaders.
    finders = list(sys.path_importer_cache.values())
    for hook in sys.path_hooks:
        if getattr(hook, "__name__", None) == "path_hook_for_FileFinder":
            finders.append(hook(os.sep))
    for finder in finders:
        yield finder
        yield from (loader for _, loader in getattr(finder, "_loaders", ()))


def _unbound(value: Any) -> Any:
    return value.__func__ if isinstance(value, staticmethod | classmethod | MethodType) else value
