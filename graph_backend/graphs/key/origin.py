"""Who wrote a file, a class or a function. That decides how closely it is watched for changes."""

import enum
import functools
import os
import sys
import sysconfig
from collections.abc import Callable, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy
import torch

PACKAGE = Path(__file__).parents[2]
_FRAMEWORKS = (f"{Path(torch.__file__).parent}{os.sep}", f"{PACKAGE}{os.sep}")
_NUMPY = f"{Path(numpy.__file__).parent}{os.sep}"
_STANDARD = (os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib"), "<frozen ")


class Origin(enum.Enum):
    STANDARD = "Python's library or NumPy: each counts by its version"
    FRAMEWORK = "torch, torch-npu, einops or this package: each counts by its version or source"
    INSTALLED = "another package"
    USER = "anything else"


VERSIONED = (Origin.STANDARD, Origin.FRAMEWORK)


@functools.cache
def of_file(filename: str) -> Origin:
    parts = Path(filename).parts
    # einops only spells torch's operators, and fills caches of its own as it does.
    if filename.startswith(_FRAMEWORKS) or "torch_npu" in parts or "einops" in parts[-3:-1]:
        return Origin.FRAMEWORK
    if filename.startswith(_NUMPY):
        return Origin.STANDARD
    if "site-packages" in parts or "dist-packages" in parts:
        return Origin.INSTALLED
    return Origin.STANDARD if filename.startswith(_STANDARD) else Origin.USER


def of_namespace(namespace: Mapping[str, Any]) -> Origin:
    """Takes a module's globals. Code that was typed in, or made by `exec`, is the user's."""
    name, filename = str(namespace.get("__name__")), namespace.get("__file__")
    if name.startswith("torch."):  # some of its modules have no file, or a made-up one
        return Origin.FRAMEWORK
    if isinstance(filename, str):
        return of_file(filename)
    is_built_in = getattr(namespace.get("__spec__"), "origin", None) in ("built-in", "frozen")
    return Origin.STANDARD if is_built_in or name.startswith("namedtuple_") else Origin.USER


def of_module(module: object) -> Origin:
    return of_namespace(getattr(module, "__dict__", {}))


def of_class(kind: type) -> Origin:
    return of_module(sys.modules.get(kind.__module__))


def is_standard_class(kind: type) -> bool:
    """`types.new_class` and `make_dataclass` put their own module's name on a user's class."""
    return of_class(kind) is Origin.STANDARD and _is_found_by_name(kind)


def is_versioned_function(function: FunctionType) -> bool:
    """Tells whether it is Python's or torch's own, and not their wrapper around other code."""
    if of_namespace(function.__globals__) not in VERSIONED:
        return False
    if not function.__closure__:
        return True
    is_theirs = of_module(sys.modules.get(function.__module__)) in VERSIONED
    return is_theirs and _is_found_by_name(function)


def qualified_name(named: type | Callable[..., Any]) -> str:
    return f"{named.__module__}.{named.__qualname__}"


def _is_found_by_name(named: Any) -> bool:
    found = sys.modules.get(named.__module__)
    for name in named.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is named
