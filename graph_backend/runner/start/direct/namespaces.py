"""All that transformers' modules hold at one moment, to tell later whether anything was patched."""

import functools
import operator
import sys
from collections.abc import Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from graph_backend.graphs.key import origin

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


def transformers_modules() -> dict[str, ModuleType]:
    loaded = sys.modules.copy().items()
    return {name: module for name, module in loaded if module is not None and _is_own(name)}


def torch_members(owner: Any) -> dict[str, Any]:
    """The functions and layers of one of torch's modules, or all that one of its classes has."""
    members = dict(vars(owner))
    if isinstance(owner, type):
        return {name: value for name, value in members.items() if name not in _BOOKKEEPING}
    return {name: value for name, value in members.items() if name[0] != "_" and callable(value)}


class Namespaces:
    """It follows classes, functions and registries, as far as they are transformers' own."""

    def __init__(self, of_torch: Mapping[str, Any]) -> None:
        self._modules = transformers_modules()
        self._torch = [(name, each, _flat(torch_members(each))) for name, each in of_torch.items()]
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
        """The name of a module or class in which something has been replaced, added or removed."""
        now = transformers_modules()
        for name in sorted(now.keys() | self._modules.keys()):
            if now.get(name) is not self._modules.get(name):
                return name
        for name, owner, members in self._torch:
            if not _are_same(members, _flat(torch_members(owner))):
                return name
        for name, holder, members in self._held:
            if not _are_same(members, _members(holder) or []):
                return name
        return None


def _members(holder: Any) -> list[Any] | None:
    """All that it refers to. None for an object that is not followed."""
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
