"""A model as it is now: the facts for its key, and the present value of what a trace read."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from graph_backend import _torch_private as private
from graph_backend.cache.explain import ABSENT
from graph_backend.cache.key import digest, digest_json
from graph_backend.graphs.key import origin
from graph_backend.graphs.key.describe import Description, Ignored, Slot, is_watched
from graph_backend.graphs.key.origin import Origin

# Other values are stored as digests, since they may be secrets.
_HARMLESS = re.compile(r"[-+.\d]{1,6}|true|false|on|off|yes|no|", re.IGNORECASE)


class ModelSnapshot:
    """A read is named `source:<module>`, `global:<module>:<dotted name>` or `env:<variable>`."""

    def __init__(self, model: object, is_ignored: Ignored | None = None) -> None:
        self.model, self.is_ignored = model, is_ignored
        self._root = Description(is_ignored)
        self._root.add("model", model)
        for index, hooks in enumerate(private.global_module_hooks()):
            self._root.add_hooks(f"global_hooks.{index}", hooks)
        self.facts = self._root.facts
        self.tensors = dict(self._root.tensors)
        self.slots = list(self._root.slots)
        self.containers = list(self._root.containers)
        self._namespaces = dict(self._root.namespaces)
        self._reads: dict[str, str] = {}

    def read(self, name: str) -> str:
        """The value when it was first asked for, which is before a forward pass can change it."""
        if name not in self._reads:
            kind, _, what = name.partition(":")
            reader = {"source": self._source, "global": self._global, "env": _variable}[kind]
            self._reads[name] = reader(what)
        return self._reads[name]

    def differences(self, reads: Mapping[str, str]) -> dict[str, str]:
        """The present value of each recorded read that has changed."""
        return {name: now for name, then in reads.items() if (now := self.read(name)) != then}

    def namespace(self, module: str) -> dict[str, Any]:
        if module not in self._namespaces:
            try:
                self._namespaces[module] = vars(
                    sys.modules.get(module) or importlib.import_module(module)
                )
            except Exception:
                return {}  # whatever stops the import, the entry that names it must miss
        return self._namespaces[module]

    def changed_slots(self) -> list[Slot]:
        return [slot for slot in self.slots if _held(slot) is not slot.value]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[set[str]]:
        """Undo what a forward pass does to attributes. The set then holds their paths."""
        written: set[str] = set()
        try:
            yield written
        finally:
            written.update(slot.path for slot in self.changed_slots())
            for path, container, copy in self.containers:
                if isinstance(container, dict):
                    if len(container) != len(copy):
                        written.update(f"{path}.{key}" for key in container.keys() ^ copy.keys())
                    if written and not _same_items(container, copy):
                        container.clear()
                        container.update(copy)
                elif len(container) != len(copy) or written:
                    written.update([path] if len(container) != len(copy) else [])
                    container[:] = copy

    def _source(self, module: str) -> str:
        try:
            return digest(Path(self.namespace(module)["__file__"]).read_bytes())
        except (KeyError, TypeError, OSError):
            return ABSENT

    def _global(self, what: str) -> str:
        module, _, chain = what.partition(":")
        container = self.namespace(module)
        owner = origin.of_file(container.get("__file__") or "")
        name, *attributes = chain.split(".")
        if name not in container:
            return ABSENT
        for attribute in attributes:
            value = container[name]
            if isinstance(value, ModuleType):
                owner = origin.of_module(value)
                if owner is Origin.STANDARD:
                    return value.__name__
                held = vars(value)
                if attribute not in held:  # computed on demand, as settings modules do
                    held = {attribute: getattr(value, attribute, None)}
            else:
                held = getattr(value, "__dict__", {})
                if isinstance(value, type) or attribute not in held:
                    break
            container, name = held, attribute
        if not is_watched(container[name], owner):
            return "not watched"
        return self._describe(f"global:{what}", container, name)

    def _describe(self, path: str, container: dict[str, Any], name: str) -> str:
        description = Description(self.is_ignored)
        description.add_slot(path, container, name)
        self.tensors |= description.tensors
        self.slots += description.slots
        self.containers += description.containers
        self._namespaces = description.namespaces | self._namespaces
        facts = description.facts
        if len(facts) == 1 and _HARMLESS.fullmatch(facts[path]):
            return facts[path]
        return digest_json(facts)


def _variable(name: str) -> str:
    value = os.environ.get(name)
    if value is None:
        return ABSENT
    return repr(value) if _HARMLESS.fullmatch(value) else digest(value)


def _held(slot: Slot) -> object:
    try:
        return slot.container[slot.key]
    except LookupError:
        return slot


def _same_items(container: dict[Any, Any], copy: dict[Any, Any]) -> bool:
    return container.keys() == copy.keys() and all(container[key] is copy[key] for key in copy)
