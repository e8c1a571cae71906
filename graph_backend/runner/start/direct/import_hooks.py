"""Import hooks could patch transformers as it is imported, which a direct start would not see."""

import builtins
import importlib
import os
import sys
from collections.abc import Iterator
from fnmatch import fnmatchcase
from importlib import machinery
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from graph_backend.graphs.key import origin

# The modules of common hooks that only say where a module is, or that leave packages alone.
_HARMLESS = (
    *("_distutils_hack", "_virtualenv", "__editable__*", "editables.*", "_*_editable*"),
    *("six", "*.six", "importlib_metadata", "*.importlib_metadata", "_pytest.assertion.rewrite"),
    *("pkg_resources.extern", "setuptools.extern", "transformers.*"),
)
_MACHINERY = (machinery.PathFinder, machinery.FileFinder, machinery.SourceFileLoader)


def unknown() -> str | None:
    """The name of a hook that may change what is imported, if there is one."""
    for hook in _hooks():
        hook = hook.__func__ if isinstance(hook, staticmethod | classmethod | MethodType) else hook
        if not callable(hook) and not hasattr(hook, "find_spec"):
            continue
        if isinstance(hook, BuiltinFunctionType):
            continue
        code = hook if isinstance(hook, type | FunctionType) else type(hook)
        if isinstance(code, FunctionType):
            namespace = code.__globals__  # a wrapper takes the `__module__` of what it wraps
        else:
            namespace = getattr(sys.modules.get(code.__module__), "__dict__", {})
        module = str(namespace.get("__name__", code.__module__))
        is_known = origin.of_namespace(namespace) in origin.VERSIONED and module != "unittest.mock"
        if not (is_known or any(fnmatchcase(module, each) for each in _HARMLESS)):
            return f"{module}.{code.__name__}"
    return None


def _hooks() -> Iterator[Any]:
    yield from (builtins.__import__, importlib.import_module, *sys.meta_path, *sys.path_hooks)
    for kind in _MACHINERY:
        yield from (each for base in kind.__mro__[:-1] for each in vars(base).values())
    for name in ("_frozen_importlib", "_frozen_importlib_external"):
        functions = vars(sys.modules[name]).values()
        yield from (each for each in functions if isinstance(each, FunctionType))
    # Python's own finder for a folder can be given other loaders.
    finders = list(sys.path_importer_cache.values())
    for hook in sys.path_hooks:
        if getattr(hook, "__name__", None) == "path_hook_for_FileFinder":
            finders.append(hook(os.sep))
    for finder in finders:
        yield finder
        yield from (loader for _, loader in getattr(finder, "_loaders", ()))
