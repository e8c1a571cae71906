"""What instances of types written in C hold. A type that is not listed here cannot be described."""

import array
import collections
import contextvars
import datetime
import decimal
import functools
import gc
import operator
import re
import struct
import threading
import types
import weakref
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy
import torch

from graph_backend.cache.key import digest

MEMOIZED: type = type(functools.cache(len))
_POINTER_BYTES = struct.calcsize("P")
_MANAGED_DICT = 1 << 4  # a type flag: an instance's dict is not counted in its size

# The base's own repr is exact, and holds no address.
BY_REPR: tuple[Any, ...] = (
    *(int, float, complex, str, bytes, range, decimal.Decimal),
    *(datetime.date, datetime.timedelta, datetime.timezone, zoneinfo.ZoneInfo),
    *(types.GenericAlias, types.UnionType, types.MemberDescriptorType, types.GetSetDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(torch.dtype, torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo),
    *(numpy.ufunc, type(collections.namedtuple("_", "field").field)),  # type: ignore[attr-defined]
)


def _attributes(*names: str) -> Callable[[Any], dict[str, Any]]:
    return lambda value: {name: getattr(value, name) for name in names}


def _array(value: Any) -> dict[str, Any]:
    values = numpy.asarray(value)
    content = values.tolist() if values.dtype.hasobject else digest(values.tobytes())
    return {"dtype": values.dtype, "shape": values.shape, "content": content}


def _as_pickled(value: Any) -> dict[str, Any]:
    return {"arguments": value.__reduce__()[:2]}


_UNSET = "<not set>"
# From an instance to its parts. The containers' items are left to the caller.
PARTS: dict[Any, Callable[[Any], dict[str, Any]]] = {
    **dict.fromkeys((object, dict, list, tuple, set, frozenset), _attributes()),
    **dict.fromkeys((collections.OrderedDict, threading.local, MEMOIZED), _attributes()),
    **dict.fromkeys((datetime.datetime, datetime.time, datetime.tzinfo), _as_pickled),
    **dict.fromkeys((operator.itemgetter, operator.attrgetter, operator.methodcaller), _as_pickled),
    **dict.fromkeys((staticmethod, classmethod), _attributes("__func__")),
    **dict.fromkeys((numpy.ndarray, numpy.generic), _array),
    array.array: lambda values: {"type": values.typecode, "content": digest(memoryview(values))},
    bytearray: lambda values: {"content": digest(memoryview(values))},
    collections.defaultdict: _attributes("default_factory"),
    collections.deque: _attributes("maxlen"),
    contextvars.ContextVar: lambda variable: {"value": _value_of(variable)},
    functools.partial: _attributes("func", "args", "keywords"),
    numpy.dtype: lambda dtype: {"repr": repr(dtype)},
    property: _attributes("fget", "fset", "fdel"),
    re.Pattern: _attributes("pattern", "flags"),
    slice: _attributes("start", "stop", "step"),
    struct.Struct: _attributes("format"),
    torch.device: _attributes("type"),  # its index differs from pod to pod
    torch.Size: _attributes(),
    type(numpy.sum): _attributes("__wrapped__"),
    type(threading.Lock()): _attributes(),
    type(threading.RLock()): _attributes(),
    types.MappingProxyType: lambda proxy: {"items": dict(proxy)},
    types.MethodType: _attributes("__func__", "__self__"),
    weakref.ref: lambda reference: {"target": reference()},
}

_BUFFERS = (numpy.ndarray, array.array, bytearray)
# Their parts can change while they stay the same object.
MUTABLE = frozenset(
    (
        *(*_BUFFERS, numpy.generic, collections.defaultdict, contextvars.ContextVar),
        *(types.MappingProxyType, weakref.ref),
    )
)


def size(value: Any) -> int:
    """Returns the number of bytes that are hashed to describe it."""
    if issubclass(type(value), numpy.ndarray):
        # The objects in an array may be tensors, which a trace has to find.
        return 0 if value.dtype.hasobject else int(value.nbytes)
    return memoryview(value).nbytes if issubclass(type(value), _BUFFERS) else 0


def memoized(cache: Any) -> list[Any]:
    """Returns a `functools.cache`'s keys and results by turns. Only `gc` can list them."""
    held, info = gc.get_referents(cache), cache.cache_info()
    if info.maxsize is None:
        [table] = (each for each in held if type(each) is dict and each is not vars(cache))
        return [each for item in list(table.items()) for each in item]
    # After its own type, a bounded one lists each key, its result and the type of their link.
    return [each for at, each in enumerate(held[1 : 1 + 3 * info.currsize]) if at % 3 < 2]


def _value_of(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError:
        return _UNSET


def layout(kind: type) -> tuple[type, list[Any]] | None:
    """Returns the listed type that a class derives from, and the `__slots__` that it adds.

    Returns None if its instances hold anything more, which only C code could see.
    """
    base = next(base for base in kind.__mro__ if base in PARTS or base in BY_REPR)
    slots = [
        member
        for owner in kind.__mro__
        if owner not in base.__mro__
        for name, member in vars(owner).items()
        if isinstance(member, types.MemberDescriptorType) and name != "__dict__"
    ]
    if issubclass(kind, numpy.generic | numpy.dtype):  # each has a size of its own
        return base, slots
    adds_dict = bool(kind.__dictoffset__) and not base.__dictoffset__
    adds_weak_references = kind.__weakrefoffset__ > 0 and not base.__weakrefoffset__
    pointers = len(slots) + adds_weak_references
    pointers += adds_dict and not kind.__flags__ & _MANAGED_DICT
    is_larger = kind.__basicsize__ > base.__basicsize__ + pointers * _POINTER_BYTES
    return None if is_larger else (base, slots)
