"""A model as it is now: the facts for its key, and the present value of what a trace read.

A later start compares the facts and the values. Each call checks the places that they came from.
"""

import builtins
import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from graph_backend import _torch_private as private
from graph_backend.cache import harmless
from graph_backend.cache.explain import ABSENT
from graph_backend.cache.key import digest, digest_json
from graph_backend.graphs.key import bytecode, classes, native_types, origin, queries
from graph_backend.graphs.key.classes import Shared
from graph_backend.graphs.key.describe import CACHE, PLAIN, Deferred, Description, is_constant
from graph_backend.graphs.key.exemptions import EXEMPT_GLOBALS, EXEMPTIONS, Exemption
from graph_backend.graphs.key.origin import Origin
from graph_backend.graphs.key.places import (
    Attributes,
    Held,
    Place,
    Probe,
    Slot,
    changes,
    owner_of,
    restore,
)

# A read of this name says that the code asks whether two objects are the same one.
IDENTITY = "code:is"
# How the path of a tensor starts that a trace has found, and no description.
UNDESCRIBED = "<undescribed>"


class Reading(NamedTuple):
    value: str
    description: Description | None = None
    is_users: bool = False  # libraries change their own state as a process runs


class Writes(NamedTuple):
    """The paths that a forward pass has written to."""

    undone: list[str]
    in_place: list[str]  # these cannot be put back


class ModelSnapshot:
    """A read is named `source:<module>`, `env:<variable>`, `global:<module>:<dotted name>`,
    `query:<query>`, or `value:<path>` for what the snapshot or an earlier read has deferred.
    """

    def __init__(self, model: object, exemptions: Sequence[Exemption] = ()) -> None:
        self.model, self.exemptions = model, exemptions
        self._empty_caches: list[Any] = []  # each `functools.cache` that a trace has found empty
        self._shared = Shared((*EXEMPTIONS, *exemptions))
        self.root = Description(self._shared)
        self.root.add("model", model)
        with self.root.failing_closed("torch"):
            for index, hooks in enumerate(private.global_module_hooks()):
                self.root.add_hooks(f"global_hooks.{index}", hooks)
            self.root.add("torch.classes", (torch.Tensor, torch.nn.Module))
            for module in (torch, torch.nn.functional):
                functions = self.root.hold(module.__name__, vars(module), _is_no_public_function)
                for name, replacement in _replaced(functions):
                    self.root.add(f"{module.__name__}.{name}", replacement)
        self._shared.paths = self.root.paths
        self.facts = self.root.facts
        self.tensors: dict[str, torch.Tensor] = {}
        self._deferred: dict[str, tuple[Deferred, Description]] = {}
        self._readings: dict[str, Reading] = {}
        self._take(self.root)

    def reading(self, name: str) -> Reading:
        """As it was when first asked for, which is before a forward pass can change it."""
        if name in self._readings:
            return self._readings[name]
        failed, reading = Description(self._shared), None
        with failed.failing_closed(name):
            reading = self._read(name)
        if failed.unknown:
            reading = _summarized(failed)
        if reading is None:
            return Reading(ABSENT)  # not kept: a later read may lead to it
        if reading.description:
            self._take(reading.description)
        self._readings[name] = reading
        return reading

    def adopt(self, tensor: torch.Tensor) -> str:
        """A path for a tensor that lies in something unknown. Only a trace can find it again."""
        path = f"{UNDESCRIBED}.{sum(path.startswith(UNDESCRIBED) for path in self.tensors)}"
        self.tensors[path] = tensor
        return path

    def differences(self, reads: Mapping[str, str]) -> dict[str, str]:
        """The present value of each recorded read that has changed."""
        now = {name: self.reading(name).value for name in reads}
        return {name: value for name, value in now.items() if value != reads[name]}

    def descriptions(self) -> list[Description]:
        found = (reading.description for reading in self._readings.values())
        return [self.root, *filter(None, found)]

    def places(self) -> list[Place]:
        return [place for description in self.descriptions() for place in description.places]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[Writes]:
        """Undo what a forward pass writes to Python's objects, and tell what that was."""
        writes = Writes([], [])
        # Globals may have been read in another state, such as inside an engine's step.
        before = [place.now() for place in self.places() if not _is_torchs(place)]
        count = len(self.descriptions())
        try:
            yield writes
        finally:
            earliest: dict[Any, Slot | Held] = {}
            probes = []
            for place in (*before, *self._places_found_since(count)):
                if isinstance(place, Probe):
                    probes += [] if place.path.endswith(CACHE) else [place]
                else:
                    key = place.key if isinstance(place, Slot) else Held
                    earliest.setdefault((id(owner_of(place.container)), key), place)
            writes.undone.extend(sorted(restore(earliest.values())))
            for cache in self._empty_caches:
                cache.cache_clear()
            writes.in_place.extend(changes(probes))

    def again(self, model: object = None) -> "ModelSnapshot":
        """Of the model as it is by now, or of a copy of it."""
        snapshot = ModelSnapshot(self.model if model is None else model, self.exemptions)
        snapshot._empty_caches += self._empty_caches
        return snapshot

    def _places_found_since(self, count: int) -> Iterator[Place]:
        """Not those in an object that was known before, which the trace may have been changing."""
        descriptions = self.descriptions()
        known = {identity for description in descriptions[:count] for identity in description.paths}
        for description in descriptions[count:]:
            again = tuple(f"{description.paths[at][0]}." for at in known & description.paths.keys())
            for place in description.places:
                # A slot has the path of its value, and lies in what is above that.
                path = place.path if isinstance(place, Slot) else f"{place.path}."
                if not (path.startswith(again) or _is_torchs(place)):
                    yield place
            known |= description.paths.keys()

    def _take(self, description: Description) -> None:
        self.tensors |= description.tensors
        self._deferred |= {path: (each, description) for path, each in description.deferred.items()}

    def _read(self, name: str) -> Reading | None:
        kind, _, what = name.partition(":")
        if name == IDENTITY:
            return Reading("true")
        if kind == "source":
            return Reading(_source(what))
        if kind == "env":
            description = Description(self._shared)
            description.places.append(Probe.of(name, functools.partial(os.environ.get, what)))
            return Reading(variable(what), description)
        if kind == "query":
            description = Description(self._shared)
            description.add_answer(name, queries.asking(what))
            return _summarized(description)
        if kind == "global":
            return self._global(name, *what.rsplit(":", 1))
        if kind == "value" and what in self._deferred:
            return self._deferred_value(*self._deferred[what])
        return None

    def _global(self, path: str, module: str, dotted: str) -> Reading:
        description, found = Description(self._shared), import_or_none(module)
        description.places.append(Slot.of(path, sys.modules, module))
        if not dotted:  # the module itself, from an import inside a function
            description.add(path, found)
            return _summarized(description)
        if f"{module}:{(name := dotted.partition('.')[0])}" in EXEMPT_GLOBALS:
            description.add(path, type(getattr(found, name, None)))  # its methods may run
            return _summarized(description)
        value, owner = _add_global(description, path, getattr(found, "__dict__", {}), dotted)
        # A library's registries and caches fill as a process runs, mostly with no effect.
        is_fixed = type(value) in PLAIN or isinstance(value, FunctionType | type)
        is_users = owner is Origin.USER or (owner is Origin.INSTALLED and is_fixed)
        return _summarized(description, is_users=is_users)

    def _deferred_value(self, deferred: Deferred, parent: Description) -> Reading:
        kind, path, owner, detail = deferred
        # Many descriptions defer the same class, and which comes first must not matter.
        description = Description(self._shared, None if kind == "class" else parent)
        if kind == "cache":
            return self._cache(description, deferred)
        if kind == "class":
            description.add_members(path, owner)
            return _summarized(description)
        if kind == "content":
            description.add_parts(path, owner)
            return _summarized(description, is_users=True)
        if kind == "attribute":
            description.add_slot(path, owner, detail)
            return _summarized(description, is_users=True)
        description.add_bound(path, owner)
        if not is_module_namespace(owner.__globals__):
            # Generated code, whose globals a later process could not find by name.
            for dotted in _all_globals(owner):
                _add_global(description, f"{path}.{dotted}", owner.__globals__, dotted)
        is_users = origin.of_namespace(owner.__globals__) is Origin.USER
        return _summarized(description, is_users=is_users)

    def _cache(self, description: Description, deferred: Deferred) -> Reading:
        """A trace has run the function of an empty cache. So the results that it gets later are
        those of the graph, unless they are objects that someone can change."""
        cache = deferred.owner
        if deferred.detail and cache not in self._empty_caches:
            self._empty_caches.append(cache)
        was_empty = cache in self._empty_caches
        read = functools.partial(_changeable_results if was_empty else native_types.memoized, cache)
        description.places.append(Probe.of(deferred.path, lambda: sorted(read(), key=id)))
        if not (contents := tuple(read())):
            return Reading("empty", description)
        description.add(deferred.path, contents)
        return _summarized(description)


def is_module_namespace(namespace: Mapping[str, Any]) -> bool:
    module = sys.modules.get(str(namespace.get("__name__")))
    return getattr(module, "__dict__", None) is namespace


def import_or_none(module: str) -> ModuleType | None:
    try:
        return sys.modules.get(module) or importlib.import_module(module)
    except Exception:
        return None  # whatever stops the import, an entry that needs the module must miss


def _summarized(description: Description, *, is_users: bool = False) -> Reading:
    facts = list(description.facts.values())
    if not facts:
        return Reading(ABSENT, description, is_users)
    value = harmless.value(facts[0]) if len(facts) == 1 else digest_json(description.facts)
    return Reading(value, description, is_users)


def _is_torchs(place: Place) -> bool:
    """torch patches its own functions and classes as more of it is imported."""
    owner = None if isinstance(place, Probe) else owner_of(place.container)
    is_class = isinstance(owner, type) and classes.owner_of(owner) is Origin.FRAMEWORK
    return is_class or owner is vars(torch) or owner is vars(torch.nn.functional)


def _changeable_results(cache: Any) -> list[Any]:
    def is_as_made(value: Any) -> bool:
        if type(value) is torch.Tensor:
            return private.was_never_written(value)
        return all(map(is_as_made, value)) if type(value) is tuple else is_constant(value)

    return [result for result in native_types.memoized(cache)[1::2] if not is_as_made(result)]


def _add_global(
    description: Description, path: str, namespace: dict[str, Any], dotted: str
) -> tuple[Any, Origin]:
    """Follows a dotted global as far as it leads through modules and plain attributes.

    Returns the value that it has come to, and whose that is.
    """

    def attribute_of(module: ModuleType, name: str) -> dict[str, Any]:
        held = _holding(module, name)
        description.places.append(Slot.of(path, vars(module), name))
        if name not in vars(module) and is_constant(held.get(name, held)):
            description.places.append(Probe.of(path, functools.partial(getattr, module, name)))
        return held

    name, *attributes = dotted.split(".")
    description.places.append(Slot.of(path, namespace, name))
    container = namespace if name in namespace else vars(builtins)
    owner = origin.of_namespace(container)
    if name not in container and is_module_namespace(namespace):
        description.places.append(Slot.of(path, container, name))
        container = attribute_of(sys.modules[namespace["__name__"]], name)
    for attribute in attributes:
        value = container.get(name)
        if isinstance(value, ModuleType):
            owner, held = origin.of_module(value), attribute_of(value, attribute)
        else:
            held = getattr(value, "__dict__", {})
            if isinstance(value, type) or type(held) is not dict or attribute not in held:
                break
            description.places.append(Slot.of(path, Attributes(value), "__dict__"))
        description.places.append(Slot.of(path, container, name))
        container, name = held, attribute
    description.add_slot(path, container, name)
    return container.get(name), owner


def _holding(module: ModuleType, name: str) -> dict[str, Any]:
    """A dict that has the module's attribute, if there is one."""
    if name in vars(module):
        return vars(module)
    try:
        return {name: getattr(module, name)}  # computed on demand, as in settings modules
    except Exception:
        submodule = import_or_none(f"{module.__name__}.{name}")
        return {name: submodule} if submodule else {}


def _all_globals(function: FunctionType) -> list[str]:
    codes = bytecode.with_nested(function.__code__)
    lines = (line for code in codes for line in bytecode.lines(code).values())
    return sorted({".".join(dotted) for line in lines for dotted in line.globals})


def _is_no_public_function(name: str, value: object) -> bool:
    return name.startswith("_") or not callable(value) or isinstance(value, type)


def _replaced(functions: Held) -> Iterator[tuple[str, object]]:
    """torch's layers call these by name, in code whose reads are not recorded."""
    for name, value in zip(functions.keys or (), functions.values, strict=True):
        if _is_no_public_function(name, value):
            continue
        is_python = isinstance(value, FunctionType)
        if is_python and origin.of_namespace(value.__globals__) not in origin.VERSIONED:
            yield name, value
        elif getattr(value, "__name__", None) != name:  # an alias, or another function
            yield name, getattr(value, "__name__", None) or value


def _source(module: str) -> str:
    found = import_or_none(module)
    try:
        return digest(Path(vars(found)["__file__"]).read_bytes())
    except (KeyError, TypeError, OSError):
        # Typed in, or made by `exec`. Each function that runs still counts by its bytecode.
        return "no file" if found else ABSENT


def variable(name: str) -> str:
    value = os.environ.get(name)
    if value is None:
        return ABSENT
    return harmless.value(repr(value))
