"""Walks the objects that a forward pass can reach, and states each as a fact under its path.

Facts hold no weight values or addresses, so they are equal in another process. Nothing is left out
in silence: a value becomes a fact, or is deferred until a trace needs it, or is noted as unknown.
The walk is breadth-first and has a budget, so it ends on any object graph.
"""

import collections
import contextlib
import reprlib
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

import torch

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend.cache.key import digest
from graph_backend.compilers.base import TensorSpec
from graph_backend.graphs.key import classes, exemptions, native_types, origin, places
from graph_backend.graphs.key.bytecode import code_digest
from graph_backend.graphs.key.classes import Shared, qualified_name
from graph_backend.graphs.key.exemptions import Exemption
from graph_backend.graphs.key.origin import Origin
from graph_backend.graphs.key.places import Attributes, Held, Slot

PLAIN = frozenset({type(None), type(...), type(NotImplemented), bool, int, float, str, bytes})
MAX_VALUES = 500_000
MAX_PATH_LENGTH = 2000
_NAMED = (type, ModuleType, BuiltinFunctionType, *private.OPERATOR_TYPES)
_MODULES_WITH_STATE = ("sys", "os", "builtins")
# What `functools.wraps` and its like leave on a wrapper.
_METADATA = frozenset({"__doc__", "__annotations__", "__signature__", "__type_params__"})
# A set's items are sorted by this. A full repr of nested containers can be of any length.
_SORT_KEY = reprlib.Repr()
_SORT_KEY.maxlevel, _SORT_KEY.maxstring, _SORT_KEY.maxother = 3, 1000, 1000


class Deferred(NamedTuple):
    """What is described only where a trace needs it.

    That is: a class's members, always; an exempt attribute, if the code names it; what a function
    has bound, if it runs; and whether a `functools.cache` was empty, if it is called.
    """

    kind: Literal["class", "attribute", "function", "cache"]
    path: str
    owner: Any  # the class, the attributes' container, the function or the cache
    detail: Any = None  # the attribute's name, or whether the cache was empty


class Description:
    """`slots` and `containers` say where the facts came from, to see cheaply if they still hold.

    `parent` is the description that has deferred what this one describes.
    """

    def __init__(self, shared: Shared, parent: "Description | None" = None) -> None:
        self.facts: dict[str, str] = {}
        self.unknown: list[str] = []  # a sentence for each value that cannot be described
        self.deferred: dict[str, Deferred] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.slots: list[Slot] = []
        self.containers: list[Held] = []
        self.paths: dict[int, tuple[str, object]] = {}  # each object is held, to keep its id
        self.size = 0  # in values, of which one with a long path counts as several
        self._shared = shared
        self._classes: set[type] = set()
        self._queue: collections.deque[tuple[str, Any]] = collections.deque()
        self._deferred_paths: dict[object, str] = {}
        self._deferred_above: list[dict[object, str]] = (
            [parent._deferred_paths, *parent._deferred_above] if parent else []
        )

    @contextlib.contextmanager
    def failing_closed(self, path: str) -> Iterator[None]:
        """Whatever is raised makes the path unknown."""
        try:
            yield
        except Exception as error:
            self._failed(path, error)

    def add(self, path: str, value: Any) -> None:
        if not path.isprintable():  # an attribute's name may be any string
            path = repr(path)[1:-1]
        while path in self.facts:  # a dict's key and an attribute, say, of one name
            path += "'"
        self.facts[path] = ""
        self.size += 1 + len(path) // 200
        self._queue.append((path, value))
        if len(self._queue) == 1:  # otherwise a walk is under way, and will come to it
            self._walk()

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
        owner, exempt = classes.owner_of(kind), self._shared.class_info(kind).exempt
        for name, value in list(vars(kind).items()):
            if name in exempt and exempt[name].even_if_named:
                continue
            member, is_method = f"{path}.{name}", classes.is_method(value)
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

    def _walk(self) -> None:
        while self._queue:
            path, value = self._queue[0]
            try:
                self.facts[path] = repr(value) if type(value) in PLAIN else self._fact(path, value)
            except Exception as error:
                self._failed(path, error)
            self._queue.popleft()

    def _fact(self, path: str, value: Any) -> str:
        if len(path) > MAX_PATH_LENGTH:
            return self._unknown(path, "lies in a structure that is too deep")
        # A large table beside the layers must not hide their weights.
        may_hold_weights = issubclass(type(value), torch.nn.Module | torch.Tensor)
        if self.size > MAX_VALUES * (2 if may_hold_weights else 1):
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
            # pybind11 binds each of torch's functions to a record of itself.
            is_torchs = str(value.__module__).startswith("torch._C")
            if not (is_torchs or isinstance(value.__self__, ModuleType | None)):
                self.add(f"{path}.__self__", value.__self__)
            return f"{value.__module__}.{value.__name__}"
        return str(value)  # an operator, whose kernel runs in the graph as it is then

    def _tensor(self, path: str, tensor: torch.Tensor) -> str:
        fact = str(TensorSpec.of(tensor) if tensor.layout == torch.strided else tensor.layout)
        fact += devices.format_note(tensor)
        self.tensors[path] = tensor
        if attributes := vars(tensor):
            self._attributes(path, attributes, self._shared.class_info(type(tensor)).exempt)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            return fact
        return f"{fact} as {self._class(type(tensor))}"

    def _function(self, path: str, function: FunctionType) -> str:
        if classes.is_versioned(function):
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
        if isinstance(value, PurePath) and classes.owner_of(type(value)) is Origin.STANDARD:
            # It fills its private attributes as it is used.
            return f"{fact} {str(value)!r}"
        if base is native_types.MEMOIZED:
            self._defer("cache", f"{path}.<cache>", value, value.cache_info().currsize == 0)
        self._attributes(path, Attributes(value), info.exempt, [each.__name__ for each in slots])
        if type(value).__dictoffset__ or base is threading.local:
            attributes = places.items_of(value.__dict__)
            if isinstance(value, torch.nn.Module):
                self._torch_module(path, attributes, info.exempt)
            elif exemptions.ALL in info.exempt:
                self._attributes(path, attributes, info.exempt)
            else:
                self._hold(path, attributes)
                self._attributes(path, attributes, info.exempt)
        return fact

    def _items(self, path: str, value: Any) -> str:
        kind, items = type(value), places.items_of(value)
        if not issubclass(kind, places.CONTAINERS):
            return ""
        if self.size + len(items) > MAX_VALUES:
            return self._unknown(path, f"holds {len(items)} values, which is too many")
        if not issubclass(kind, tuple | frozenset):
            self._hold(path, items)
        if issubclass(kind, dict):
            return self._dict_items(path, items)
        if issubclass(kind, list | collections.deque):
            for index, item in enumerate(list(items)):
                self.slots.append(Slot(f"{path}.{index}", items, index, item))
                self.add(f"{path}.{index}", item)
        else:
            # Items that sort by address only cause a miss.
            ordered = items if issubclass(kind, tuple) else sorted(items, key=_SORT_KEY.repr)
            for index, item in enumerate(ordered):
                self.add(f"{path}.{index}", item)
        return f" of {len(items)}"

    def _dict_items(self, path: str, items: Any) -> str:
        names = []
        for index, key in enumerate(list(items)):
            name = key if type(key) is str and key.isidentifier() else f"<{index}>"
            if name is not key:
                self.add(f"{path}.<key {index}>", key)
            value = items[key]
            self.slots.append(Slot(f"{path}.{name}", items, key, value))
            self.add(f"{path}.{name}", value)
            names.append(name)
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
            if exemption or (name in _METADATA and not classes.is_method(container[name])):
                self._defer("attribute", f"{path}.{name}", container, name)
            else:
                self.add_slot(f"{path}.{name}", container, name)

    def _class(self, kind: type) -> str:
        name = self._shared.class_info(kind).name
        if kind not in self._classes:
            self._classes.add(kind)
            if classes.has_members_to_describe(kind):
                self._defer("class", f"<{name}>", kind)
        return name.removeprefix("builtins.")

    def _module(self, path: str, module: ModuleType) -> str:
        """Handed around as a value. Which of its names are then read cannot be told."""
        name = module.__name__
        if origin.of_module(module) in origin.VERSIONED and name not in _MODULES_WITH_STATE:
            return name
        return self._unknown(path, f"is the module {name}")

    def _unknown(self, path: str, predicate: str) -> str:
        shown = path if len(path) <= 200 else f"{path[:100]}..."
        self.unknown.append(f"{shown} {predicate}")
        return f"unknown: {predicate}"

    def _failed(self, path: str, error: Exception) -> None:
        self.facts[path] = self._unknown(path, f"raised {type(error).__name__} when read")

    def _defer(self, kind: Any, path: str, owner: Any, detail: Any = None) -> None:
        if kind != "class":  # a class has one path, wherever it is found
            # Closures that hold each other would otherwise be deferred anew without end.
            key = kind, places.identity(owner), detail
            for above in self._deferred_above:
                if key in above:
                    self.facts[f"{path}.<deferred>"] = f"same as {above[key]}"
                    return
            self._deferred_paths.setdefault(key, path)
        self.deferred[path] = Deferred(kind, path, owner, detail)

    def _hold(self, path: str, container: Any) -> None:
        self.containers.append(Held.of(path, container))
