"""Walks the objects that a forward pass can reach, and states each as a fact under its path.

Facts hold no weight values or addresses, so they are equal in another process. Nothing is left out
in silence: a value becomes a fact, or is deferred until a trace needs it, or is noted as unknown.
Each fact comes with the places that it was read from, which is what each call checks.
The walk is breadth-first and has a budget, so it ends on any object graph.
"""

import collections
import contextlib
import functools
import reprlib
import threading
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

import torch

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend.cache import harmless
from graph_backend.cache.key import digest
from graph_backend.compilers.base import TensorSpec
from graph_backend.graphs.key import calls, exemptions, native_types, origin, places
from graph_backend.graphs.key.bytecode import code_digest
from graph_backend.graphs.key.exemptions import Exemption, is_deferred
from graph_backend.graphs.key.lookups import Routes
from graph_backend.graphs.key.origin import Origin, qualified_name
from graph_backend.graphs.key.places import MISSING, Attribute, Held, Ignores, Place, Probe, Slot

PLAIN = frozenset({type(None), type(...), type(NotImplemented), bool, int, float, str, bytes})
CACHE = ".<cache>"  # how the path ends of what a `functools.cache` holds
MAX_VALUES = 500_000
MAX_PATH_LENGTH = 2000
_LARGE_BUFFER_BYTES = 2**16  # the content of a larger one counts only if a trace can reach it
_NAMED = (type, ModuleType, BuiltinFunctionType, *private.OPERATOR_TYPES)
_SINGLE_DISPATCH = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_IMMUTABLE_TYPE = 1 << 8  # a type flag, which the types of C code have
_MODULES_WITH_STATE = ("sys", "os", "builtins", "numpy.random")
# A set's items are sorted by this. A full repr of nested containers can be of any length.
_SORT_KEY = reprlib.Repr()
_SORT_KEY.maxlevel, _SORT_KEY.maxstring, _SORT_KEY.maxother = 3, 1000, 1000


class Deferred(NamedTuple):
    """A part of the model that is left out of the key, and described only if a trace needs it.

    That is: a class's members, always; an exempt attribute or slot, if the code names it; a
    function's closure and defaults, if it runs; what a `functools.cache` holds, if it is called;
    and the content of a large array, if the trace can reach it.
    """

    kind: Literal["class", "attribute", "slot", "function", "cache", "content"]
    path: str
    owner: Any  # the class, the attribute's dict or class, the instance, or the value itself
    detail: Any = None  # the attribute's name, or whether the cache was empty


@dataclass
class ClassInfo:
    kind: type
    name: str  # unique among the model's classes
    exempt: Mapping[str, Exemption]

    @functools.cached_property
    def layout(self) -> tuple[type, list[Any]] | None:
        """Finding it is slow, and most classes are met without an instance."""
        return native_types.layout(self.kind)


@dataclass
class Shared:
    """The state that all descriptions of one model have in common."""

    exemptions: Sequence[Exemption]
    classes: dict[type, ClassInfo] = field(default_factory=dict)
    class_names: set[str] = field(default_factory=set)
    paths: Mapping[int, tuple[str, object]] = field(default_factory=dict)  # the model's own objects
    empty_caches: list[Any] = field(default_factory=list)  # each that a trace has found empty

    def class_info(self, kind: type) -> ClassInfo:
        if kind not in self.classes:
            name = qualified_name(kind)
            while name in self.class_names:
                name += "'"
            self.class_names.add(name)
            self.classes[kind] = ClassInfo(kind, name, exemptions.for_class(kind, self.exemptions))
        return self.classes[kind]


class Description:
    """The facts about some values. They hold for as long as all `places` are unchanged.

    `parent` is the description that has deferred what this one describes.
    """

    def __init__(self, shared: Shared, parent: "Description | None" = None) -> None:
        self.facts: dict[str, str] = {}
        self.unknown: dict[str, str] = {}  # by path, a sentence on why it cannot be described
        self.deferred: dict[str, Deferred] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.places: list[Place] = []
        self.routes = Routes()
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
        """Notes the path as unknown if the body raises."""
        try:
            yield
        except Exception as error:
            self._failed(path, error)

    def add(self, path: str, value: Any) -> str:
        """Describes a value and all that it holds. Returns the path, which it makes unique."""
        if not path.isprintable():  # an attribute's name may be any string
            path = repr(path)[1:-1]
        while path in self.facts:  # a dict's key and an attribute, say, of one name
            path += "'"
        self.facts[path] = ""
        self.size += 1 + len(path) // 200
        self._queue.append((path, value))
        if len(self._queue) > 1:  # a walk is under way, and will come to it
            self.routes.parents[path] = self._queue[0][0]
        else:
            self._walk()
        return path

    def add_slot(self, slot: Slot) -> None:
        self.places.append(slot)
        if slot.value is not MISSING:
            self.add(slot.path, slot.value)

    def hold(self, path: str, container: Any, ignores: Ignores | None = None) -> Held:
        """Watches a container's items. Describing them is left to the caller."""
        self.places.append(held := Held.of(path, container, ignores))
        return held

    def add_hooks(self, path: str, hooks: dict[int, Any]) -> None:
        # By position: their keys count the hooks of the whole process.
        for index, hook in enumerate(self.hold(path, hooks).values):
            self.add(f"{path}.{index}", hook)

    def _add_parts(self, path: str, value: Any) -> None:
        """Describes what an instance of a type that is written in C holds."""
        layout = self._shared.class_info(type(value)).layout
        assert layout
        read = functools.partial(native_types.PARTS[layout[0]], value)
        probe = Probe.of(path, read, native_types.size(value))
        if layout[0] in native_types.MUTABLE:
            self.places.append(probe)
        for name, part in probe.value.items():
            self.add(f"{path}.{name}", part)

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
                self.routes.aliases[seen[0]].append(path)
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
            # pybind11 binds each function to a record of itself.
            is_record = type(value.__self__).__name__.startswith(("pybind11_detail", "PyCapsule"))
            is_torchs = is_record or str(value.__module__).startswith("torch._C")
            if not (is_torchs or isinstance(value.__self__, ModuleType | None)):
                self.add(f"{path}.__self__", value.__self__)
            return f"{value.__module__}.{value.__name__}"
        return str(value)  # an operator, whose kernel runs in the graph as it is then

    def _tensor(self, path: str, tensor: torch.Tensor) -> str:
        if "fake_mode" in vars(tensor):
            return "fake"  # a trace has put it there, and is still running
        fact = str(TensorSpec.of(tensor) if tensor.layout == torch.strided else tensor.layout)
        fact += devices.format_note(tensor)
        self.tensors[path] = tensor
        self._attributes(path, vars(tensor), self._shared.class_info(type(tensor)).exempt)
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            return fact
        return f"{fact} as {self._class(type(tensor))}"

    def _function(self, path: str, function: FunctionType) -> str:
        if origin.is_versioned_function(function):
            return qualified_name(function)
        if original := private.compiled_original(function):
            self.add(f"{path}.<compiled>", original)
            return "torch.compile"
        if function.__code__ is _SINGLE_DISPATCH:  # the rest of it is a cache of this
            self.add(f"{path}.registry", vars(function)["registry"])
            return "functools.singledispatch"
        self._defer("function", f"{path}()", function)
        # Libraries' classes have hundreds of methods, which are given no attributes later.
        is_users = origin.of_namespace(function.__globals__) is Origin.USER
        if is_users or vars(function) or not path.startswith("<"):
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
        if base is functools.partial and calls.is_impure_builtin(value.func):
            return self._unknown(path, f"calls {value.func.__name__}")  # where no profiler sees it
        fact = self._class(type(value))
        if base not in native_types.PARTS:
            text = base.__repr__(value)  # type: ignore[call-arg]
            fact = text if type(value) is base else f"{fact} {text}"
        elif native_types.size(value) > _LARGE_BUFFER_BYTES:
            self._defer("content", f"{path}.<content>", value)
            self.routes.parents[f"{path}.<content>"] = path
        else:
            self._add_parts(path, value)
            fact += self._items(path, value)
        if isinstance(value, PurePath) and origin.of_class(type(value)) is Origin.STANDARD:
            # It fills its private attributes as it is used.
            return f"{fact} {str(value)!r}"
        if base is native_types.MEMOIZED:
            self._defer("cache", path + CACHE, value, value.cache_info().currsize == 0)
        if not type(value).__flags__ & _IMMUTABLE_TYPE:
            slot = Attribute.of(path, value, "__class__")
            self.places += [slot] if slot.value is type(value) else []  # a proxy shows another
        for name in (each.__name__ for each in slots):
            if not self._is_exempt("slot", path, value, name, info.exempt):
                self.add_slot(Attribute.of(f"{path}.{name}", value, name))
        if base is threading.local:  # each thread has a dict of its own
            self.places.append(Probe.of(path, lambda: dict(value.__dict__)))
        elif type(value).__dictoffset__:
            slot = Attribute.of(path, value, "__dict__")
            if slot.changes():
                return self._unknown(path, "makes up its attributes when asked")
            self.places.append(slot)
        else:
            return fact
        if isinstance(value, torch.nn.Module):
            self._torch_module(path, value.__dict__, info.exempt)
        else:
            self._attributes(path, value.__dict__, info.exempt)
        return fact

    def _items(self, path: str, value: Any) -> str:
        base = places.base_of(value)
        if base not in places.CONTAINERS:
            return ""
        if self.size + (length := base.__len__(value)) > MAX_VALUES:
            return self._unknown(path, f"holds {length} values, which is too many")
        held = Held.of(path, value) if base in (tuple, frozenset) else self.hold(path, value)
        if held.keys is not None:
            return self._dict_items(path, held)
        # Items that sort by address only cause a miss.
        is_set = base in (set, frozenset)
        ordered = sorted(held.values, key=_SORT_KEY.repr) if is_set else held.values
        for index, item in enumerate(ordered):
            self.add(f"{path}.{index}", item)
        return f" of {len(ordered)}"

    def _dict_items(self, path: str, held: Held) -> str:
        names = []
        for index, (key, value) in enumerate(held.items()):
            is_name = type(key) is str and key.isidentifier()
            name = harmless.key(key) if is_name else f"<{index}>"
            if not is_name:
                self.add(f"{path}.<key {index}>", key)
            self.add(f"{path}.{name}", value)
            names.append(name)
        return f" of {len(names)} {digest(' '.join(names))[:8]}"

    def _torch_module(
        self, path: str, attributes: dict[str, Any], exempt: Mapping[str, Exemption]
    ) -> None:
        self._attributes(path, attributes, exempt, private.MODULE_INTERNALS)
        for group in private.MODULE_MEMBERS:
            members = self.hold(path, attributes[group])
            for name, member in members.items():
                self.add(f"{path}.{name}", member)
            if len(members.values) > 1:
                self.facts[f"{path}.<order of {group}>"] = digest(" ".join(members.keys or ()))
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
        described_elsewhere: Container[str] = (),
    ) -> None:
        if exemptions.ALL in exempt:
            held = Held.of(path, container)
        else:
            held = self.hold(path, container, functools.partial(is_deferred, exempt))
        present = dict(held.items())
        for name, value in present.items():
            if name in described_elsewhere:
                continue
            if self._is_exempt("attribute", path, container, name, exempt):
                continue
            if is_deferred(exempt, name, value):
                self._defer("attribute", f"{path}.{name}", container, name)
            else:
                added = self.add(f"{path}.{name}", value)
                if type(container) is dict:  # a subclass's keys cannot be marked
                    self.routes.attributes[added] = container, name
        for name in exempt:
            if name not in present and name != exemptions.ALL:  # the next start may have it
                self._is_exempt("attribute", path, container, name, exempt)

    def _is_exempt(
        self, kind: str, path: str, owner: Any, name: str, exempt: Mapping[str, Exemption]
    ) -> bool:
        """An exempt attribute that may count after all is deferred."""
        exemption = exempt.get(name) or exempt.get(exemptions.ALL)
        if exemption and not exemption.even_if_named:
            self._defer(kind, f"{path}.{name}", owner, name)
        return exemption is not None

    def _class(self, kind: type) -> str:
        name = self._shared.class_info(kind).name
        if kind not in self._classes:
            self._classes.add(kind)
            if not (kind.__flags__ & _IMMUTABLE_TYPE or origin.is_standard_class(kind)):
                self._defer("class", f"<{name}>", kind)
        return name.removeprefix("builtins.")

    def _module(self, path: str, module: ModuleType) -> str:
        """Nothing tells which names are read from a module that is handed around as a value."""
        name = module.__name__
        if origin.of_module(module) in origin.VERSIONED and name not in _MODULES_WITH_STATE:
            return name
        return self._unknown(path, f"is the module {name}")

    def _unknown(self, path: str, predicate: str) -> str:
        shown = path if len(path) <= 200 else f"{path[:100]}..."
        self.unknown.setdefault(path, f"{shown.removeprefix('global:')} {predicate}")
        return f"unknown: {predicate}"

    def _failed(self, path: str, error: Exception) -> None:
        self.facts[path] = self._unknown(path, f"raised {type(error).__name__} when read")

    def _defer(self, kind: Any, path: str, owner: Any, detail: Any = None) -> None:
        if kind != "class":  # a class has one path, wherever it is found
            # Closures that hold each other would otherwise be deferred anew without end.
            key = kind, id(owner), detail
            for above in self._deferred_above:
                if key in above:
                    self.facts[f"{path}.<deferred>"] = f"same as {above[key]}"
                    return
            self._deferred_paths.setdefault(key, path)
        self.deferred[path] = Deferred(kind, path, owner, detail)
