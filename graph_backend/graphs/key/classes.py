"""What a description needs to know of a class or a function: its name, owner and layout."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple

from graph_backend.graphs.key import exemptions, native_types, origin
from graph_backend.graphs.key.exemptions import Exemption
from graph_backend.graphs.key.origin import Origin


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


def qualified_name(named: type | Callable[..., Any]) -> str:
    return f"{named.__module__}.{named.__qualname__}"


def owner_of(kind: type) -> Origin:
    return origin.of_module(sys.modules.get(kind.__module__))


def is_mutable(kind: type) -> bool:
    """The types of C code are not."""
    return not kind.__flags__ & (1 << 8)


def has_members_to_describe(kind: type) -> bool:
    # `types.new_class` and `make_dataclass` put their own module's name on a user's class.
    is_pythons = owner_of(kind) is Origin.STANDARD and _found_by_name(kind) is kind
    return is_mutable(kind) and not is_pythons


def is_method(value: object) -> bool:
    return isinstance(value, FunctionType | staticmethod | classmethod | property) or (
        callable(value) and not isinstance(value, type)
    )


def is_versioned(function: FunctionType) -> bool:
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
