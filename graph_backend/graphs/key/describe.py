"""Walks the objects that a forward pass can reach, and states each as a fact under its path.

Facts hold no weight values or addresses, so they are equal in another process. Nothing is left out
in silence: a value becomes a fact, or is deferred until a trace needs it, or is noted as unknown.
"""

import collections
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

import torch

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend.cache.key import digest
from graph_backend.compilers.base import TensorSpec
from graph_backend.graphs.key import exemptions, native_types, origin
from graph_backend.graphs.key.bytecode import code_digest
from graph_backend.graphs.key.exemptions import Exemption
from graph_backend.graphs.key.origin import Origin

PLAIN = frozenset({type(None), type(...), type(NotImplemented), bool, int, float, str, bytes})
MAX_DEPTH = 100
MAX_VALUES = 500_000
_NAMED = (type, ModuleType, BuiltinFunctionType, *private.OPERATOR_TYPES)
_CONTAINERS = (tuple, list, dict, set, frozenset, collections.deque)
_MODULES_WITH_STATE = ("sys", "os", "builtins")


class Slot(NamedTuple):
    """A place that held `value` when it was described."""

    path: str
    container: Any
    key: Any
    value: Any


class Held(NamedTuple):
    """A container, and its items when it was described."""

    path: str
    container: Any
    copy: Any

    @classmethod
    def of(cls, path: str, container: Any) -> "Held":
        is_mapping = hasattr(container, "keys")
        return cls(path, container, dict(container) if is_mapping else list(container))


class Deferred(NamedTuple):
    """What is described only where a trace needs it.

    That is: a class's members, always; an exempt attribute, if the code names it; what a function
    has bound, if it runs; and whether a `functools.cache` was empty, if it is called.
    """

    kind: Literal["class", "attribute", "function", "cache"]
    path: str
    owner: Any  # the class, the attributes' container, the function or the cache
    detail: Any = None  # the attribute's name, or whether the cache was empty


class Attributes:
    """An object's `__slots__`, a cell or a class, indexed as a dict is."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> Any:
        if isinstance(self._owner, type):
            return vars(self._owner)[name]
        try:
            return object.__getattribute__(self._owner, name)
        except (AttributeError, ValueError):  # ValueError is from an empty cell
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self._owner, name, value)


class ClassInfo(NamedTuple):
    name: str
    exempt: Mapping[str, Exemption]
    layout: tuple[type, list[Any]] | None


@dataclass
class Shared:
    """What the descriptions of one model have in common."""

    exemptions: Sequence[Exemption]
    classes: dict[type, ClassInfo] = field(default_factory=dict)
    class_names: set[str] = field(default_factory=set)
    paths: Mapping[int, tuple[str, object]] = field(default_factory=dict)  # the model's own objects

    def class_info(self, kind: type) -> ClassInfo:
        if kind not in self.classes:
            name = qualified_name(kind)
            while name in self.class_names:
                name += "'"
            self.class_names.add(name)
            exempt = exemptions.for_class(kind, self.exemptions)
            self.classes[kind] = ClassInfo(name, exempt, native_types.layout(kind))
        return self.classes[kind]


class Description:
    """`slots` and `containers` say where the facts came from, to see cheaply if they still hold."""

    def __init__(self, shared: Shared) -> None:
        self.facts: dict[str, str] = {}
        self.unknown: list[str] = []  # a sentence for each value that cannot be described
        self.deferred: dict[str, Deferred] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.slots: list[Slot] = []
        self.containers: list[Held] = []
        self.paths: dict[int, tuple[str, object]] = {}  # each object is held, to keep its id
        self._shared = shared
        self._classes: set[type] = set()
        self._depth = 0

    def add(self, path: str, value: Any) -> None:
        while path in self.facts:  # a dict's key and an attribute, say, of one name
            path += "'"
        self.facts[path] = ""
        self._depth += 1
        try:
            self.facts[path] = repr(value) if type(value) in PLAIN else self._fact(path, value)
        except Exception as error:
            self.facts[path] = self._unknown(path, f"raised {type(error).__name__} when read")
        finally:
            self._depth -= 1

    def add_slot(self, path: str, container: Any, key: Any) -> None:
        try:
            value = container[key]
        except KeyError:
            return  # not assigned yet
        self.slots.append(Slot(path, container, key, value))
        self.add(path, value)

    def add_hooks(self, path: str, hooks: dict[int, Any]) -> None:
        # By position: their keys count the hooks of the whole process.
        self._hold(path, hooks)
        for index, key in enumerate(hooks):
            self.add_slot(f"{path}.{index}", hooks, key)

    def add_members(self, path: str, kind: type) -> None:
        """A class's bases, methods and data."""
        self.add(f"{path}.<bases>", (type(kind), *kind.__bases__))
        owner, exempt = _owner(kind), self._shared.class_info(kind).exempt
        for name, value in list(vars(kind).items()):
            if name in exempt and exempt[name].even_if_named:
                continue
            member, is_method = f"{path}.{name}", _is_method(value)
            # Python and torch keep counters and caches on classes.
            is_private = name in exempt or name.startswith("__") or owner is Origin.FRAMEWORK
            if is_method or not is_private:
                self.add(member, value)
            if not is_method and (is_private or owner is Origin.USER):
                self._defer("attribute", member, Attributes(kind), name)

    def add_bound(self, path: str, function: FunctionType) -> None:
        """A function's defaults and closure."""
        self.add(f"{path}.<defaults>", (function.__defaults__, function.__kwdefaults__))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self.add_slot(f"{path}.{name}", Attributes(cell), "cell_contents")

    def _fact(self, path: str, value: Any) -> str:
        if self._depth > MAX_DEPTH or len(self.facts) > MAX_VALUES:
            return self._unknown(path, "lies in a structure that is too large")
        if issubclass(type(value), _NAMED):
            return self._named(path, value)
        # Whether two equal constants are one object is chance.
        if type(value) not in (tuple, torch.dtype, torch.device, torch.Size):
            if seen := self.paths.get(id(value)) or self._shared.paths.get(id(value)):
                return f"same as {seen[0]}"
            self.paths[id(value)] = (path, value)
        if type(value) is FunctionType:
            return self._function(path, value)
        if issubclass(type(value), torch.Tensor):
            return self._tensor(path, value)
        return self._instance(path, value)

    def _named(self, path: str, value: Any) -> str:
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return self._module(path, value)
        if isinstance(value, BuiltinFunctionType):
            if not isinstance(value.__self__, ModuleType | None):
                self.add(f"{path}.__self__", value.__self__)
            return f"{value.__module__}.{value.__name__}"
        return str(value)  # an operator, whose kernel runs in the graph as it is then

    def _tensor(self, path: str, tensor: torch.Tensor) -> str:
        self.tensors[path] = tensor
        fact = str(TensorSpec.of(tensor) if tensor.layout == torch.strided else tensor.layout)
        fact += devices.format_note(tensor)
        if attributes := vars(tensor):
            self._attributes(path, attributes, self._shared.class_info(type(tensor)).exempt)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            return fact
        return f"{fact} as {self._class(type(tensor))}"

    def _function(self, path: str, function: FunctionType) -> str:
        if _is_versioned(function):
            return qualified_name(function)
        if original := private.compiled_original(function):
            self.add(f"{path}.<compiled>", original)
            return "torch.compile"
        self._defer("function", f"{path}()", function)
        self._attributes(path, vars(function), {})
        code, module = code_digest(function.__code__)[:16], function.__globals__.get("__name__")
        return f"{function.__name__} {code} in {module}"

    def _instance(self, path: str, value: Any) -> str:
        info = self._shared.class_info(type(value))
        if info.layout is None:
            if hasattr(type(value), "__members__"):  # an enum of pybind11's
                return repr(value)
            return self._unknown(path, f"is a {info.name}")
        base, slots = info.layout
        fact = self._class(type(value))
        if base in native_types.PARTS:
            for name, part in native_types.PARTS[base](value).items():
                self.add(f"{path}.{name}", part)
            fact += self._items(path, value)
        else:
            text = base.__repr__(value)  # type: ignore[call-arg]
            fact = text if type(value) is base else f"{fact} {text}"
        if isinstance(value, PurePath) and _owner(type(value)) is Origin.STANDARD:
            # It fills its private attributes as it is used.
            return f"{fact} {str(value)!r}"
        if base is native_types.MEMOIZED:
            self._defer("cache", f"{path}.<cache>", value, value.cache_info().currsize == 0)
        self._attributes(path, Attributes(value), info.exempt, [each.__name__ for each in slots])
        if type(value).__dictoffset__ or base is threading.local:
            attributes = value.__dict__
            if isinstance(value, torch.nn.Module):
                self._torch_module(path, attributes, info.exempt)
            elif exemptions.ALL in info.exempt:
                self._attributes(path, attributes, info.exempt)
            else:
                self._hold(path, attributes)
                self._attributes(path, attributes, info.exempt)
        return fact

    def _items(self, path: str, value: Any) -> str:
        if not isinstance(value, _CONTAINERS):
            return ""
        if len(value) > MAX_VALUES:
            return self._unknown(path, f"holds {len(value)} values")
        if not isinstance(value, tuple | frozenset):
            self._hold(path, value)
        if isinstance(value, dict):
            return self._dict_items(path, value)
        if isinstance(value, list | collections.deque):
            for index in range(len(value)):
                self.add_slot(f"{path}.{index}", value, index)
        else:
            # Items that sort by address only cause a miss.
            ordered = value if isinstance(value, tuple) else sorted(value, key=repr)
            for index, item in enumerate(ordered):
                self.add(f"{path}.{index}", item)
        return f" of {len(value)}"

    def _dict_items(self, path: str, items: dict[Any, Any]) -> str:
        names = []
        for index, (key, value) in enumerate(list(dict.items(items))):
            name = key if type(key) is str and key.isidentifier() else f"<{index}>"
            if name is not key:
                self.add(f"{path}.<key {index}>", key)
            self.slots.append(Slot(f"{path}.{name}", items, key, value))
            self.add(f"{path}.{name}", value)
            names.append(name)
        if isinstance(items, collections.OrderedDict):  # it keeps an order of its own
            names += [repr(key) for key in items if type(key) in PLAIN]
        return f" of {len(items)} {digest(' '.join(names))[:8]}"

    def _torch_module(
        self, path: str, attributes: dict[str, Any], exempt: Mapping[str, Exemption]
    ) -> None:
        self._hold(path, attributes)
        own = [name for name in attributes if name not in private.MODULE_INTERNALS]
        self._attributes(path, attributes, exempt, own)
        for group in private.MODULE_MEMBERS:
            members = attributes[group]
            self._hold(path, members)
            for name in list(members.keys()):
                self.add_slot(f"{path}.{name}", members, name)
            if len(members) > 1:
                self.facts[f"{path}.<order of {group}>"] = digest(" ".join(members.keys()))
        for group in private.MODULE_HOOKS:
            self.add_hooks(f"{path}.{group}", attributes[group])
            for index, key in enumerate(attributes[group]):
                options = [name for name in private.MODULE_HOOK_OPTIONS if key in attributes[name]]
                self.facts[f"{path}.{group}.{index}.<options>"] = " ".join(options)

    def _attributes(
        self,
        path: str,
        container: Any,
        exempt: Mapping[str, Exemption],
        names: Iterable[str] | None = None,
    ) -> None:
        for name in list(container) if names is None else names:
            exemption = exempt.get(name) or exempt.get(exemptions.ALL)
            if exemption and exemption.even_if_named:
                continue
            if exemption or (name in _METADATA and not _is_method(container[name])):
                self._defer("attribute", f"{path}.{name}", container, name)
            else:
                self.add_slot(f"{path}.{name}", container, name)

    def _class(self, kind: type) -> str:
        name = self._shared.class_info(kind).name
        if kind not in self._classes:
            self._classes.add(kind)
            if _has_members_to_describe(kind):
                self._defer("class", f"<{name}>", kind)
        return name.removeprefix("builtins.")

    def _module(self, path: str, module: ModuleType) -> str:
        """Handed around as a value. Which of its names are then read cannot be told."""
        name = module.__name__
        if origin.of_module(module) in origin.VERSIONED and name not in _MODULES_WITH_STATE:
            return name
        return self._unknown(path, f"is the module {name}")

    def _unknown(self, path: str, predicate: str) -> str:
        self.unknown.append(f"{path} {predicate}")
        return f"unknown: {predicate}"

    def _defer(self, kind: Any, path: str, owner: Any, detail: Any = None) -> None:
        self.deferred[path] = Deferred(kind, path, owner, detail)

    def _hold(self, path: str, container: Any) -> None:
        self.containers.append(Held.of(path, container))


# What `functools.wraps` and its like leave on a wrapper.
_METADATA = frozenset({"__doc__", "__annotations__", "__signature__", "__type_params__"})


def qualified_name(named: type | Callable[..., Any]) -> str:
    return f"{named.__module__}.{named.__qualname__}"


def _owner(kind: type) -> Origin:
    return origin.of_module(sys.modules.get(kind.__module__))


def _has_members_to_describe(kind: type) -> bool:
    is_immutable = kind.__flags__ & (1 << 8)  # as the types of C code are
    if is_immutable or _owner(kind) is Origin.STANDARD:
        # `types.new_class` and `make_dataclass` put their own module's name on a user's class.
        return not is_immutable and _found_by_name(kind) is not kind
    return True


def _is_method(value: object) -> bool:
    return isinstance(value, FunctionType | staticmethod | classmethod | property) or (
        callable(value) and not isinstance(value, type)
    )


def _is_versioned(function: FunctionType) -> bool:
    """One of Python's or torch's own, and no wrapper that they have made of another's code."""
    if origin.of_namespace(function.__globals__) not in origin.VERSIONED:
        return False
    if not function.__closure__:
        return True
    owner = origin.of_module(sys.modules.get(function.__module__))
    return owner in origin.VERSIONED and _found_by_name(function) is function


def _found_by_name(named: Any) -> object:
    found = sys.modules.get(named.__module__)
    for name in named.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found
