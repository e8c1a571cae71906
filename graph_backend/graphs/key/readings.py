"""The present value of one thing that a trace has read, found by the name that an entry stores.

A read is named `source:<module>`, `env:<variable>`, `global:<module>:<dotted name>`,
`query:<query>`, or `value:<path>` for what the snapshot or an earlier read has deferred.
"""

import builtins
import functools
import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend.cache import harmless
from graph_backend.cache.explain import ABSENT
from graph_backend.cache.key import digest, digest_json
from graph_backend.graphs.key import bytecode, native_types, origin, queries
from graph_backend.graphs.key.describe import PLAIN, Deferred, Description, Shared
from graph_backend.graphs.key.exemptions import EXEMPT_GLOBALS, is_deferred, is_method
from graph_backend.graphs.key.origin import Origin
from graph_backend.graphs.key.places import Attribute, Probe, Slot

# A read of this name says that the code asks whether two objects are the same one.
IDENTITY = "code:is"


class Reading(Description):
    """The description of one read. `value` sums it up, for an entry to store and compare."""

    def __init__(
        self, name: str, shared: Shared, deferred: Deferred | None, parent: Description | None
    ) -> None:
        # Many descriptions defer the same class, and which comes first must not matter.
        super().__init__(shared, None if deferred and deferred.kind == "class" else parent)
        self.value = ABSENT
        self.is_users = False  # libraries change their own state as a process runs
        kind, _, what = name.partition(":")
        with self.failing_closed(name):
            if deferred:
                self._add_deferred(deferred)
            elif kind == "global":
                self._add_global(name, *what.rsplit(":", 1))
            elif kind == "query":
                self._add_answer(Probe.of(name, queries.asking(what)))
            elif kind == "env":
                self.places.append(Probe.of(name, functools.partial(os.environ.get, what)))
                self.value = variable(what)
            elif kind == "source":
                self.value = _source_digest(what)
            elif name == IDENTITY:
                self.value = "true"
        if facts := list(self.facts.values()):
            self.value = harmless.value(facts[0]) if len(facts) == 1 else digest_json(self.facts)

    def _add_answer(self, probe: Probe) -> None:
        if _is_constant(probe.value):
            self.places.append(probe)
            self.add(probe.path, probe.value)
        else:
            self.facts[probe.path] = self._unknown(probe.path, "gives an object of its own")

    def _add_global(self, path: str, module: str, dotted: str) -> None:
        found, name = import_or_none(module), dotted.partition(".")[0]
        self.places.append(Slot.of(path, sys.modules, module))
        if not dotted:  # the module itself, from an import inside a function
            self.add(path, found)
        elif f"{module}:{name}" in EXEMPT_GLOBALS:
            self.add(path, type(getattr(found, name, None)))  # its methods may run
        else:
            value, owner = self._follow(path, getattr(found, "__dict__", {}), dotted)
            # A library's registries and caches fill as a process runs, mostly with no effect.
            is_fixed = type(value) in PLAIN or isinstance(value, FunctionType | type)
            self.is_users = owner is Origin.USER or (owner is Origin.INSTALLED and is_fixed)

    def _follow(self, path: str, namespace: dict[str, Any], dotted: str) -> tuple[Any, Origin]:
        """Describes a dotted global, as far as it leads through modules and plain attributes.

        Returns the value that it has come to, and whose that is.
        """
        name, *attributes = dotted.split(".")
        self.places.append(Slot.of(path, namespace, name))
        container = namespace if name in namespace else vars(builtins)
        owner = origin.of_namespace(container)
        if name not in container and is_module_namespace(namespace):
            self.places.append(Slot.of(path, container, name))
            container = self._dict_with(path, sys.modules[namespace["__name__"]], name)
        for attribute in attributes:
            value = container.get(name)
            if isinstance(value, ModuleType):
                owner, held = origin.of_module(value), self._dict_with(path, value, attribute)
            else:
                held = getattr(value, "__dict__", {})
                if isinstance(value, type) or type(held) is not dict or attribute not in held:
                    break
                self.places.append(Attribute.of(path, value, "__dict__"))
            self.places.append(Slot.of(path, container, name))
            container, name = held, attribute
        self.add_slot(Slot.of(path, container, name))
        return container.get(name), owner

    def _dict_with(self, path: str, module: ModuleType, name: str) -> dict[str, Any]:
        """Watches a module's attribute, and returns a dict that has it, if there is one."""
        held = vars(module)
        if name not in held:
            try:
                held = {name: getattr(module, name)}  # computed on demand, as in settings modules
            except Exception:
                submodule = import_or_none(f"{module.__name__}.{name}")
                held = {name: submodule} if submodule else {}
        self.places.append(Slot.of(path, vars(module), name))
        if name not in vars(module) and _is_constant(held.get(name, held)):
            self.places.append(Probe.of(path, functools.partial(getattr, module, name)))
        return held

    def _add_deferred(self, deferred: Deferred) -> None:
        kind, path, owner, detail = deferred
        if kind == "class":
            self._add_class(path, owner)
        elif kind == "function":
            self._add_function(path, owner)
        elif kind == "cache":
            self._add_cache(path, owner, was_empty=detail)
        elif kind == "content":
            self._add_parts(path, owner)
        else:
            self.add_slot((Attribute if kind == "slot" else Slot).of(path, owner, detail))
        self.is_users |= kind in ("content", "attribute", "slot")

    def _add_class(self, path: str, kind: type) -> None:
        """Describes a class's bases, methods and data."""
        self.places.append(Attribute.of(path, kind, "__mro__"))
        self.add(f"{path}.<bases>", (type(kind), *kind.__bases__))
        owner, exempt = origin.of_class(kind), self._shared.class_info(kind).exempt
        never_counted = {name for name, exemption in exempt.items() if exemption.even_if_named}

        def ignores(name: str, value: Any) -> bool:
            # Python and torch keep counters and caches on classes.
            is_private = name in exempt or name.startswith("__") or owner is Origin.FRAMEWORK
            return name in never_counted or (is_private and not is_method(value))

        for name, value in self.hold(path, kind, ignores).items():
            if name in never_counted:
                continue
            member, is_data = f"{path}.{name}", not is_method(value)
            if not (is_ignored := ignores(name, value)):
                added = self.add(member, value)
                self.routes.parents[added] = path
                if is_data:
                    self.routes.attributes[added] = kind, name
            if is_data and (is_ignored or owner is Origin.USER):
                self._defer("attribute", member, kind, name)

    def _add_function(self, path: str, function: FunctionType) -> None:
        """Describes a function's defaults and closure."""
        self.places.append(Attribute.of(path, function, "__code__"))
        self.hold(path, vars(function), functools.partial(is_deferred, {}))
        self.add_slot(Attribute.of(f"{path}.<defaults>", function, "__defaults__"))
        self.add_slot(Attribute.of(f"{path}.<keyword defaults>", function, "__kwdefaults__"))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self.add_slot(Attribute.of(f"{path}.{name}", cell, "cell_contents"))
        if not is_module_namespace(function.__globals__):
            # It is generated code, whose globals a later process could not find by name.
            for dotted in bytecode.all_globals(function.__code__):
                self._follow(f"{path}.{dotted}", function.__globals__, dotted)
        self.is_users = origin.of_namespace(function.__globals__) is Origin.USER

    def _add_cache(self, path: str, cache: Any, *, was_empty: bool) -> None:
        """A trace has run the function of an empty cache. So the results that it gets later are
        those of the graph, unless they are objects that someone can change."""
        if was_empty and cache not in self._shared.empty_caches:
            self._shared.empty_caches.append(cache)
        was_empty = cache in self._shared.empty_caches
        read = functools.partial(_changeable_results if was_empty else native_types.memoized, cache)
        self.places.append(Probe.of(path, lambda: sorted(read(), key=id)))
        self.value = "empty"
        if contents := tuple(read()):
            self.add(path, contents)


def variable(name: str) -> str:
    """Returns an environment variable's value as an entry stores it."""
    value = os.environ.get(name)
    return ABSENT if value is None else harmless.value(repr(value))


def is_module_namespace(namespace: Mapping[str, Any]) -> bool:
    module = sys.modules.get(str(namespace.get("__name__")))
    return getattr(module, "__dict__", None) is namespace


def import_or_none(module: str) -> ModuleType | None:
    try:
        return sys.modules.get(module) or importlib.import_module(module)
    except Exception:
        return None  # whatever stops the import, an entry that needs the module must miss


def _source_digest(module: str) -> str:
    found = import_or_none(module)
    try:
        return digest(Path(vars(found)["__file__"]).read_bytes())
    except (KeyError, TypeError, OSError):
        # It was typed in, or made by `exec`. Each function that runs still counts by its bytecode.
        return "no file" if found else ABSENT


def _is_constant(value: object) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_constant, value))  # type: ignore[call-overload]
    return type(value) in PLAIN or type(value) in (torch.dtype, torch.device)


def _changeable_results(cache: Any) -> list[Any]:
    def is_as_made(value: Any) -> bool:
        if type(value) is torch.Tensor:
            return private.was_never_written(value)
        return all(map(is_as_made, value)) if type(value) is tuple else _is_constant(value)

    return [result for result in native_types.memoized(cache)[1::2] if not is_as_made(result)]
