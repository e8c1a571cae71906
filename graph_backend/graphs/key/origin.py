"""Whose code a file is, which decides how closely a change to it is watched for."""

import enum
import functools
import os
import sysconfig
from pathlib import Path

import torch

PACKAGE = Path(__file__).parent.parent
_FRAMEWORKS = (f"{Path(torch.__file__).parent}{os.sep}", f"{PACKAGE}{os.sep}")
_STANDARD = (os.path.dirname(os.__file__) + os.sep, sysconfig.get_path("stdlib"), "<frozen ")


class Origin(enum.Enum):
    STANDARD = "Python's library: its version is in the key"
    FRAMEWORK = "torch or this package: their versions are in the key"
    INSTALLED = "another package: its code is watched, but not its registries and caches"
    USER = "anything else: all that it refers to is watched"


@functools.cache
def of_file(filename: str) -> Origin:
    if filename.startswith(_FRAMEWORKS):
        return Origin.FRAMEWORK
    parts = Path(filename).parts
    if "site-packages" in parts or "dist-packages" in parts:
        return Origin.INSTALLED
    return Origin.STANDARD if filename.startswith(_STANDARD) else Origin.USER


def of_module(module: object) -> Origin:
    """A module that is gone, or was typed in, is the user's."""
    namespace = getattr(module, "__dict__", {})
    if isinstance(filename := namespace.get("__file__"), str):
        return of_file(filename)
    if getattr(namespace.get("__spec__"), "origin", None) in ("built-in", "frozen"):
        return Origin.STANDARD
    is_torch = namespace.get("__name__", "").startswith("torch.")
    return Origin.FRAMEWORK if is_torch else Origin.USER


VERSIONED = (Origin.STANDARD, Origin.FRAMEWORK)
