"""Whose code a file is, which decides how closely a change to it is watched for."""

import enum
import functools
import os
import sysconfig
from collections.abc import Mapping
from pathlib import Path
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
    """From a module's globals. Code that was typed in, or made by `exec`, is the user's."""
    name, filename = str(namespace.get("__name__")), namespace.get("__file__")
    if name.startswith("torch."):  # some of its modules have no file, or a made-up one
        return Origin.FRAMEWORK
    if isinstance(filename, str):
        return of_file(filename)
    is_built_in = getattr(namespace.get("__spec__"), "origin", None) in ("built-in", "frozen")
    return Origin.STANDARD if is_built_in or name.startswith("namedtuple_") else Origin.USER


def of_module(module: object) -> Origin:
    return of_namespace(getattr(module, "__dict__", {}))
