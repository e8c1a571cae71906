"""Turns a torch or transformers that is broken, too old or too new into a one-line error."""

import contextlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from graph_backend import _versions
from graph_backend._errors import GraphError, VersionError, summary

_PACKAGE = Path(__file__).parent
_LIBRARIES = ("torch", "transformers")
# A library's functions that only look a name up for their caller.
_LOOKUPS = ("__getattr__", "__setattr__", "__enter__", "get_original")


def import_torch() -> ModuleType:
    try:
        import torch
    except Exception as error:
        fix = _versions.NO_CANN_FIX if _versions.installed("torch-npu") else "reinstall it"
        cause = summary(error.__cause__ or error)
        raise GraphError(f"torch cannot be imported ({cause}); {fix}") from error
    return torch


def require_torch() -> None:
    if reason := _versions.too_old("torch", import_torch().__version__):
        raise VersionError(
            f"graphs cannot be built or served: {reason}; "
            "upgrade it, on Ascend by taking a newer image"
        )


def require_transformers() -> None:
    version = _versions.installed("transformers")
    if reason := version and _versions.too_old("transformers", version):
        raise VersionError(f"the runner cannot start: {reason}; upgrade it")


@contextlib.contextmanager
def naming_the_tested_version() -> Iterator[None]:
    """Replaces the error of a name or a parameter that a library no longer has."""
    try:
        yield
    except VersionError:
        raise
    except Exception as error:
        cause: BaseException | None = error
        while cause and not (library := _library_that_changed(cause)):
            cause = cause.__cause__
        if cause is None:
            raise
        version = getattr(sys.modules.get(library), "__version__", "")
        raise VersionError(
            f"{library} {version} lacks what ascend-graph uses ({summary(cause)}); upgrade "
            f"ascend-graph, or install {library} {_versions.NEWEST[library]}, the newest that "
            "it was tested with"
        ) from None


def _library_that_changed(error: BaseException) -> str:
    """Returns the library that lacks a name, if our code asked for it, and not a model's."""
    if not isinstance(error, ImportError | AttributeError | TypeError):
        return ""
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    files = [Path(code.co_filename) for code in codes if code.co_name not in _LOOKUPS]
    if not (files and files[-1].is_relative_to(_PACKAGE)):
        return ""
    if files[-1].name == "_torch_private.py":
        return "torch"
    if isinstance(error, AttributeError):
        owner = error.obj if isinstance(error.obj, ModuleType | type) else type(error.obj)
        module = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__
    else:
        module = getattr(error, "name", None) or ""
    library = module.partition(".")[0]
    return library if library in _LIBRARIES and library in sys.modules else ""
