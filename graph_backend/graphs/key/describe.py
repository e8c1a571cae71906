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
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, Literal, NamedTuple

import torch

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend.cache import harmless
from graph_backend.cache.key import digest
from graph_backend.compilers.base import TensorSpec
from graph_backend.graphs.key import calls, classes, exemptions, native_types, origin, places
from graph_backend.graphs.key.bytecode import code_digest
from graph_backend.graphs.key.classes import Shared, qualified_name
from graph_backend.graphs.key.exemptions import Exemption
from graph_backend.graphs.key.origin import Origin
from graph_backend.graphs.key.places import MISSING, Attributes, Held, Ignores, Place, Probe, Slot
from graph_backend.graphs.key.reach import Reach, Unknown

PLAIN = frozenset({type(None), type(...), type(NotImplemented), bool, int, float, str, bytes})
CACHE = ".<cache>"  # how the path ends of what a `functools.cache` holds
MAX_VALUES = 500_000
MAX_PATH_LENGTH = 2000
_LARGE_BUFFER_BYTES = 2**16  # the content of a larger one counts only if a trace can reach it
_NAMED = (type, ModuleType, BuiltinFunctionType, *private.OPERATOR_TYPES)
_DISPATCHER = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_MODULES_WITH_STATE = ("sys", "os", "builtins", "numpy.random")
# What `functools.wraps` and its like leave on a wrapper.
_METADATA = frozenset({"__doc__", "__annotations__", "__signature__", "__type_params__"})
# A set's items are sorted by this. A full repr of nested containers can be of any length.
_SORT_KEY = reprlib.Repr()
_SORT_KEY.maxlevel, _SORT_KEY.maxstring, _SORT_KEY.maxother = 3, 1000, 1000


class Deferred(NamedTuple):
    """What is described only where a trace needs it.

    That is: a class's members, always; an exempt attribute, if the code names it; what a function
    has bound, if it runs; what a `functools.cache` holds, if it is called; and the content of a
    large array, if the trace can reach it.
    """

    kind: Literal["class", "attribute", "function", "cache", "content"]
    path: str
    owner: Any  # the class, the attributes' container, the function, the cache or the array
    detail: Any = None  # the attribute's name, or whether the cache was empty


class Description:
    """The facts hold for as long as all `places` do.

    `parent` is the description that has deferred what this one describes.
    """

    def __init__(self, shared: Shared, parent: "Description | None" = None) -> None:
        self.facts: dict[str, str] = {}
        self.unknown: list[Unknown] = []
        self.deferred: dict[str, Deferred] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        self.places: list[Place] = []
        self.reach = Reach()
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

    def add(self, path: str, value: Any) -> str:
        """Returns the path that it got."""
        if not path.isprintable():  # an attribute's name may be any string
            path = repr(path)[1:-1]
        while path in self.facts:  # a dict's key and an attribute, say, of one name
            path += "'"
        self.facts[path] = ""
        self.size += 1 + len(path) // 200
        self._queue.append((path, value))
        if len(self._queue) > 1:  # a walk is under way, and will come to it
            self.reach.add(path, self._queue[0][0])
        else:
            self._walk()
        return path

    def add_slot(self, path: str, container: Any, key: Any) -> None:
        self.places.append(slot := Slot.of(path, container, key))
        if slot.value is not MISSING:
            self.add(path, slot.value)

    def add_answer(self, path: str, ask: Callable[[], Any]) -> None:
        probe = Probe.of(path, ask)
        if not is_constant(probe.value):
            self.facts[path] = self._unknown(path, "gives an object of its own")
            return
        self.places.append(probe)
        self.add(path, probe.value)

    def hold(self, path: str, container: Any, ignores: Ignores | None = None) -> Held:
        self.places.append(held := Held.of(path, container, ignores))
        return held

    def add_hooks(self, path: str, hooks: dict[int, Any]) -> None:
        # By position: their keys count the hooks of the whole process.
        for index, hook in enumerate(self.hold(path, hooks).values):
            self.add(f"{path}.{index}", hook)

    def add_members(self, path: str, kind: type) -> None:
        """A class's bases, methods and data."""
        self.places.append(Slot.of(path, Attributes(kind), "__mro__"))
        self.add(f"{path}.<bases>", (type(kind), *kind.__bases__))
        owner, exempt = classes.owner_of(kind), self._shared.class_info(kind).exempt

        def ignores(name: str, value: Any) -> bool:
            if name in exempt and exempt[name].even_if_named:
                return True
            # Python and torch keep counters and caches on classes.
            is_private = name in exempt or name.startswith("__") or owner is Origin.FRAMEWORK
            return is_private and not classes.is_method(value)

        held = self.hold(path, Attributes(kind), ignores)
        for name, value in zip(held.keys or (), held.values, strict=True):
            member, is_ignored = f"{path}.{name}", ignores(name, value)
            if not is_ignored:
                added = self.add(member, value)
                self.reach.add(added, path)
                if not classes.is_method(value):
                    self.reach.add_attribute(added, kind, name)
            if name in exempt and exempt[name].even_if_named:
                continue
            if not classes.is_method(value) and (is_ignored or owner is Origin.USER):
                self._defer("attribute", member, Attributes(kind), name)

    def add_bound(self, path: str, function: FunctionType) -> None:
        """A function's defaults and closure."""
        self.places.append(Slot.of(path, Attributes(function), "__code__"))
        self.hold(path, vars(function), functools.partial(_is_deferred, {}))
        self.add_slot(f"{path}.<defaults>", Attributes(function), "__defaults__")
        self.add_slot(f"{path}.<keyword defaults>", Attributes(function), "__kwdefaults__")
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self.add_slot(f"{path}.{name}", Attributes(cell), "cell_contents")

    def add_parts(self, path: str, value: Any) -> None:
        """What an instance of a type that is written in C holds."""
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
                self.reach.add_alias(seen[0], path)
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
        if classes.is_versioned(function):
            return qualified_name(function)
        if original := private.compiled_original(function):
            self.add(f"{path}.<compiled>", original)
            return "torch.compile"
        if function.__code__ is _DISPATCHER:  # the rest of it is a cache of this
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
            self.reach.add(f"{path}.<content>", path)
        else:
            self.add_parts(path, value)
            fact += self._items(path, value)
        if isinstance(value, PurePath) and classes.owner_of(type(value)) is Origin.STANDARD:
            # It fills its private attributes as it is used.
            return f"{fact} {str(value)!r}"
        if base is native_types.MEMOIZED:
            self._defer("cache", path + CACHE, value, value.cache_info().currsize == 0)
        if classes.is_mutable(type(value)):
            slot = Slot.of(path, Attributes(value), "__class__")
            self.places += [slot] if slot.value is type(value) else []  # a proxy shows another
        for name in (each.__name__ for each in slots):
            if not self._is_exempt(path, Attributes(value), name, info.exempt):
                self.add_slot(f"{path}.{name}", Attributes(value), name)
        if base is threading.local:  # each thread has a dict of its own
            self.places.append(Probe.of(path, lambda: dict(value.__dict__)))
        elif type(value).__dictoffset__:
            slot = Slot.of(path, Attributes(value), "__dict__")
            if slot.changes():
                return self._unknown(path, "makes up its attributes when asked")
            self.places.append(slot)
        else:
            return fact
        if isinstance(value, torch.nn.Module):
            self._torch_module(path, value.__dict__, info.exempt)
        else:
            self._attributes(path, places.items_of(value.__dict__), info.exempt)
        return fact

    def _items(self, path: str, value: Any) -> str:
        kind, items = type(value), places.items_of(value)
        if not issubclass(kind, places.CONTAINERS):
            return ""
        if self.size + len(items) > MAX_VALUES:
            return self._unknown(path, f"holds {len(items)} values, which is too many")
        is_frozen = issubclass(kind, tuple | frozenset)
        held = Held.of(path, items) if is_frozen else self.hold(path, items)
        if held.keys is not None:
            return self._dict_items(path, held.keys, held.values)
        # Items that sort by address only cause a miss.
        is_set = issubclass(kind, set | frozenset)
        ordered = sorted(held.values, key=_SORT_KEY.repr) if is_set else held.values
        for index, item in enumerate(ordered):
            self.add(f"{path}.{index}", item)
        return f" of {len(ordered)}"

    def _dict_items(self, path: str, keys: list[Any], values: list[Any]) -> str:
        names = []
        for index, (key, value) in enumerate(zip(keys, values, strict=True)):
            is_name = type(key) is str and key.isidentifier()
            name = harmless.key(key) if is_name else f"<{index}>"
            if not is_name:
                self.add(f"{path}.<key {index}>", key)
            self.add(f"{path}.{name}", value)
            names.append(name)
        return f" of {len(keys)} {digest(' '.join(names))[:8]}"

    def _torch_module(
        self, path: str, attributes: dict[str, Any], exempt: Mapping[str, Exemption]
    ) -> None:
        self._attributes(path, attributes, exempt, private.MODULE_INTERNALS)
        for group in private.MODULE_MEMBERS:
            members = self.hold(path, attributes[group])
            names = members.keys or []
            for name, member in zip(names, members.values, strict=True):
                self.add(f"{path}.{name}", member)
            if len(names) > 1:
                self.facts[f"{path}.<order of {group}>"] = digest(" ".join(names))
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
        described_elsewhere: Iterable[str] = (),
    ) -> None:
        if exemptions.ALL in exempt:
            held = Held.of(path, container)
        else:
            held = self.hold(path, container, functools.partial(_is_deferred, exempt))
        present = dict(zip(held.keys or (), held.values, strict=True))
        for name, value in present.items():
            if name in described_elsewhere or self._is_exempt(path, container, name, exempt):
                continue
            if _is_deferred(exempt, name, value):
                self._defer("attribute", f"{path}.{name}", container, name)
            else:
                self.reach.add_attribute(self.add(f"{path}.{name}", value), container, name)
        for name in exempt:
            if name not in present and name != exemptions.ALL:  # the next start may have it
                self._is_exempt(path, container, name, exempt)

    def _is_exempt(
        self, path: str, container: Any, name: str, exempt: Mapping[str, Exemption]
    ) -> bool:
        """An exempt attribute that may count after all is deferred."""
        exemption = exempt.get(name) or exempt.get(exemptions.ALL)
        if exemption and not exemption.even_if_named:
            self._defer("attribute", f"{path}.{name}", container, name)
        return exemption is not None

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
        self.unknown.append(Unknown(path, predicate))
        return f"unknown: {predicate}"

    def _failed(self, path: str, error: Exception) -> None:
        self.facts[path] = self._unknown(path, f"raised {type(error).__name__} when read")

    def _defer(self, kind: Any, path: str, owner: Any, detail: Any = None) -> None:
        if kind != "class":  # a class has one path, wherever it is found
            # Closures that hold each other would otherwise be deferred anew without end.
            key = kind, id(places.owner_of(owner)), detail
            for above in self._deferred_above:
                if key in above:
                    self.facts[f"{path}.<deferred>"] = f"same as {above[key]}"
                    return
            self._deferred_paths.setdefault(key, path)
        self.deferred[path] = Deferred(kind, path, owner, detail)


def is_constant(value: object) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))  # type: ignore[call-overload]
    return type(value) in PLAIN or type(value) in (torch.dtype, torch.device)


def _is_deferred(exempt: Mapping[str, Exemption], name: str, value: Any) -> bool:
    return name in exempt or (name in _METADATA and not classes.is_method(value))
