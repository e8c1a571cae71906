"""A model as it is now: the facts for its key, and the present value of what a trace read."""

import builtins
import contextlib
import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from graph_backend import _torch_private as private
from graph_backend.cache.explain import ABSENT
from graph_backend.cache.key import digest, digest_json
from graph_backend.graphs.key import bytecode, origin
from graph_backend.graphs.key.classes import Shared
from graph_backend.graphs.key.describe import PLAIN, Deferred, Description
from graph_backend.graphs.key.exemptions import EXEMPTIONS, Exemption
from graph_backend.graphs.key.origin import Origin
from graph_backend.graphs.key.places import Held, Slot, identity, restore

# Other values are stored as digests, since they may be secrets.
_HARMLESS = re.compile(r"[-+.\d]{1,6}|true|false|on|off|yes|no|", re.IGNORECASE)
# How the path of a tensor starts that a trace has found, and no description.
UNDESCRIBED = "<undescribed>"


class Reading(NamedTuple):
    value: str
    description: Description | None = None
    is_watched: bool = False  # whether `capture` checks it at each call too


class ModelSnapshot:
    """A read is named `source:<module>`, `env:<variable>`, `global:<module>:<dotted name>`, or
    `value:<path>` for what the snapshot or an earlier read has deferred.
    """

    def __init__(self, model: object, exemptions: Sequence[Exemption] = ()) -> None:
        self.model, self.exemptions = model, exemptions
        self._shared = Shared((*EXEMPTIONS, *exemptions))
        self.root = Description(self._shared)
        self.root.add("model", model)
        with self.root.failing_closed("torch"):
            for index, hooks in enumerate(private.global_module_hooks()):
                self.root.add_hooks(f"global_hooks.{index}", hooks)
            self.root.add("torch.classes", (torch.Tensor, torch.nn.Module))
            for path, replacement in _replaced_torch_functions():
                self.root.add(path, replacement)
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
            reading = _summarized(failed, is_watched=False)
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

    def has_values(self, name: str) -> bool:
        """Whether a read is of objects in this process, and not of a file or a variable."""
        return name.startswith(("global:", "value:"))

    def descriptions(self) -> list[Description]:
        found = (reading.description for reading in self._readings.values())
        return [self.root, *filter(None, found)]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[set[str]]:
        """Undo what a forward pass does to attributes. The set then holds their paths."""
        written: set[str] = set()
        # Globals may have been read in another state, such as inside an engine's step.
        before = {description: _state(description) for description in self.descriptions()[1:]}
        try:
            yield written
        finally:
            slots: dict[Any, Slot] = {}
            containers: dict[int, Held] = {}
            # A trace adds descriptions, and the last may be of what it has changed already.
            for description in reversed(self.descriptions()):
                state = before.get(description, (description.slots, description.containers))
                slots |= {(identity(slot.container), slot.key): slot for slot in state[0]}
                containers |= {identity(held.container): held for held in state[1]}
            written |= restore(slots.values(), containers.values())

    def again(self) -> "ModelSnapshot":
        """Of the model as it is by now."""
        return ModelSnapshot(self.model, self.exemptions)

    def _take(self, description: Description) -> None:
        self.tensors |= description.tensors
        self._deferred |= {path: (each, description) for path, each in description.deferred.items()}

    def _read(self, name: str) -> Reading | None:
        kind, _, what = name.partition(":")
        if kind == "source":
            return Reading(_source(what))
        if kind == "env":
            return Reading(variable(what))
        if kind == "global":
            return self._global(name, *what.rsplit(":", 1))
        if kind == "value" and what in self._deferred:
            return self._deferred_value(*self._deferred[what])
        return None

    def _global(self, path: str, module: str, dotted: str) -> Reading:
        description = Description(self._shared)
        if not dotted:  # the module itself, from an import inside a function
            description.add(path, import_or_none(module))
            return _summarized(description, is_watched=False)
        namespace = getattr(import_or_none(module), "__dict__", {})
        container, name, owner = _resolve(namespace, dotted.split("."))
        description.add_slot(path, container, name)
        # A library's registries and caches fill as a process runs, mostly with no effect.
        value = container.get(name)
        is_constant = type(value) in PLAIN or isinstance(value, FunctionType | type)
        is_watched = owner is Origin.USER or (owner is Origin.INSTALLED and is_constant)
        return _summarized(description, is_watched)

    def _deferred_value(self, deferred: Deferred, parent: Description) -> Reading:
        kind, path, owner, detail = deferred
        # Many descriptions defer the same class, and which comes first must not matter.
        description = Description(self._shared, None if kind == "class" else parent)
        if kind == "cache":
            return Reading("empty" if detail else "filled")
        if kind == "class":
            description.add_members(path, owner)
            return _summarized(description, is_watched=False)
        if kind == "attribute":
            description.add_slot(path, owner, detail)
            return _summarized(description, is_watched=True)
        description.add_bound(path, owner)
        if not is_module_namespace(owner.__globals__):
            # Generated code, whose globals a later process could not find by name.
            for dotted in _all_globals(owner):
                container, name, _ = _resolve(owner.__globals__, dotted.split("."))
                description.add_slot(f"{path}.{dotted}", container, name)
        return _summarized(description, origin.of_namespace(owner.__globals__) is Origin.USER)


def is_module_namespace(namespace: Mapping[str, Any]) -> bool:
    module = sys.modules.get(str(namespace.get("__name__")))
    return getattr(module, "__dict__", None) is namespace


def import_or_none(module: str) -> ModuleType | None:
    try:
        return sys.modules.get(module) or importlib.import_module(module)
    except Exception:
        return None  # whatever stops the import, an entry that needs the module must miss


def _summarized(description: Description, is_watched: bool) -> Reading:
    facts = list(description.facts.values())
    if not facts:
        return Reading(ABSENT, None, is_watched)
    is_shown = len(facts) == 1 and _HARMLESS.fullmatch(facts[0])
    value = facts[0] if is_shown else digest_json(description.facts)
    return Reading(value, description, is_watched)


def _resolve(namespace: dict[str, Any], dotted: list[str]) -> tuple[dict[str, Any], str, Origin]:
    """Follows a dotted global as far as it leads through modules and plain attributes."""
    name, *attributes = dotted
    container = namespace if name in namespace else vars(builtins)
    owner = origin.of_namespace(container)
    if name not in container and is_module_namespace(namespace):
        container = _holding(sys.modules[namespace["__name__"]], name)
    for attribute in attributes:
        value = container.get(name)
        if isinstance(value, ModuleType):
            owner, held = origin.of_module(value), _holding(value, attribute)
        else:
            held = getattr(value, "__dict__", {})
            if isinstance(value, type) or attribute not in held:
                break
        container, name = held, attribute
    return container, name, owner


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


def _replaced_torch_functions() -> Iterator[tuple[str, object]]:
    """torch's layers call these by name, in code whose reads are not recorded."""
    for module in (torch, torch.nn.functional):
        for name, value in list(vars(module).items()):
            if name.startswith("_") or not callable(value) or isinstance(value, type):
                continue
            is_python = isinstance(value, FunctionType)
            if is_python and origin.of_namespace(value.__globals__) not in origin.VERSIONED:
                yield f"{module.__name__}.{name}", value
            elif getattr(value, "__name__", None) != name:  # an alias, or another function
                label = getattr(value, "__name__", None)
                yield f"{module.__name__}.{name}", label or value


def _source(module: str) -> str:
    found = import_or_none(module)
    try:
        return digest(Path(vars(found)["__file__"]).read_bytes())
    except (KeyError, TypeError, OSError):
        return "no file" if found else ABSENT


def variable(name: str) -> str:
    value = os.environ.get(name)
    if value is None:
        return ABSENT
    return repr(value) if _HARMLESS.fullmatch(value) else digest(value)


def _state(description: Description) -> tuple[list[Slot], list[Held]]:
    return [*map(Slot.now, description.slots)], [*map(Held.now, description.containers)]
