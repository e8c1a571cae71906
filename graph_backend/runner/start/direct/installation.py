"""What decides, beside the checkpoint, which model transformers would build in this process.

It is all found out with no import, from files and from the modules that are loaded already.
"""

import contextlib
import functools
import importlib.util
import os
import re
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch

from graph_backend import _torch_private as private
from graph_backend._gc import without_garbage_collection
from graph_backend.cache import harmless
from graph_backend.cache.explain import ABSENT, differences, reason_of
from graph_backend.cache.key import digest, digest_json
from graph_backend.graphs.key import origin, queries
from graph_backend.graphs.key.snapshot import variable
from graph_backend.runner.start.base import NotDirectError
from graph_backend.runner.start.direct import import_hooks
from graph_backend.runner.start.direct.namespaces import (
    Namespaces,
    torch_members,
    transformers_modules,
)

# What transformers reads on import and on loading. What a trace reads is among its entry's reads.
_VARIABLES = ("USE_HUB_KERNELS", "ACCELERATE_", "FSDP_", "TRANSFORMERS_")
_OF_NO_EFFECT = ("TRANSFORMERS_VERBOSITY", "TRANSFORMERS_OFFLINE", "TRANSFORMERS_NO_ADVISORY")
# Functions and methods that are written in C.
_NATIVE = (type(len), type(str.join), type(int.__add__))
_METHODS = (staticmethod, classmethod, MethodType)
_LOOKS_FOR = re.compile(rb"""(?:_is_package_available|find_spec)\(\s*["'](\w+)""")


class Process(NamedTuple):
    """This process as it was before anything in it had imported transformers."""

    ingredients: dict[str, str]
    since: float


class _OwnUse(NamedTuple):
    """What our last use of transformers has left. Its import changes torch and the search path."""

    process: Process
    surroundings: dict[str, str]
    namespaces: Namespaces


_begun: Process | None = None
_ended: _OwnUse | None = None


def has_imported_transformers() -> bool:
    return bool(transformers_modules())


def begin_own_use() -> Process:
    """Raises where Python in this process may have changed the model's code."""
    global _begun
    _begun = None
    if not has_imported_transformers():
        process = Process(_surroundings() | {"torch.functions": _torch_functions()}, time.time())
    elif _ended is None:
        raise NotDirectError("this process had imported transformers, and may have patched it")
    elif changed := _ended.namespaces.first_change():
        raise NotDirectError(f"this process has changed {changed} since transformers was imported")
    elif moved := differences(_ended.surroundings, _surroundings()):
        raise NotDirectError(f"{reason_of(moved)} since transformers was imported")
    else:
        process = _ended.process
    if any(private.global_module_hooks()):
        raise NotDirectError("this process has set a hook on all modules")
    if hook := import_hooks.unknown():
        raise NotDirectError(f"this process has an import hook, {hook}, which may patch the model")
    _begun = process
    return process


def end_own_use() -> None:
    """Notes what transformers is like now. None of the program's code has run since the begin."""
    global _begun, _ended
    process, _begun = _begun, None
    if process and has_imported_transformers():
        _ended = None
        # Without the note, later starts in this process are full, and nothing else is lost.
        with contextlib.suppress(Exception), without_garbage_collection():
            _ended = _OwnUse(process, _surroundings(), Namespaces(dict(_torch_owners())))


def _surroundings() -> dict[str, str]:
    names = (name for name in os.environ if name.startswith(_VARIABLES))
    return {
        # transformers takes other code where it finds other packages.
        **{f"package:{name}": code for name, code in _optional_packages()},
        **{f"package:{name}": version for name, version in _packages()},
        **{f"env:{name}": variable(name) for name in names if not name.startswith(_OF_NO_EFFECT)},
    }


def reads(of_entries: Iterable[str], started: float) -> dict[str, str]:
    """After a full start: each source file that has had a part in it, and each variable.

    The entries' other reads are of objects, which follow from these where nothing is patched.
    """
    names = [f"source:{module}" for module in transformers_modules() if _source_file(module)]
    for name in of_entries:
        kind, _, what = name.partition(":")
        if kind == "source" and not what.startswith("transformers."):
            _require_installed(what)
        if kind == "query" and not what.startswith(queries.INSTALLATION):
            raise NotDirectError(f"the model asks for {what}, which only a full start asks again")
        if kind in ("source", "env"):
            names.append(name)
    values = {name: read(name) for name in sorted(names)}
    for module in (name.removeprefix("source:") for name in names if name.startswith("source:")):
        if (path := _source_file(module)) and os.stat(path).st_ctime > started:
            raise NotDirectError(f"the source of {module} changed during the start")
    return values


def read(name: str) -> str:
    kind, _, what = name.partition(":")
    if kind == "env":
        return harmless.value(variable(what), name)
    path = _source_file(what)
    return digest(Path(path).read_bytes()) if path else ABSENT


def _require_installed(module: str) -> None:
    loaded = sys.modules.get(module)
    if loaded and origin.of_module(loaded) is origin.Origin.USER:
        raise NotDirectError(f"the model runs code of {module}, which is no installed package")


def _source_file(module: str) -> str | None:
    package, *below = module.split(".")
    home = _home(package, tuple(sys.path))
    if home is None or not below:
        return home
    stem = os.path.join(os.path.dirname(home), *below)
    return next(
        (path for path in (f"{stem}/__init__.py", f"{stem}.py") if os.path.isfile(path)), None
    )


@functools.cache
def _home(package: str, search_path: tuple[str, ...]) -> str | None:
    """The file that importing it runs."""
    if loaded := sys.modules.get(package):
        return getattr(loaded, "__file__", None)
    spec = importlib.util.find_spec(package)
    return spec.origin if spec and spec.has_location else None


def _packages() -> Iterator[tuple[str, str]]:
    """From the folders' names: reading their metadata takes a hundred times as long."""
    for folder in reversed(sys.path):
        for path in sorted(Path(folder).glob("*-*.*-info")):  # a checkout's own has no version
            name, _, version = path.stem.partition("-")
            yield name.lower(), version


def _optional_packages() -> Iterator[tuple[str, str]]:
    """Those that transformers looks for and would find, with or without metadata."""
    source = _source_file("transformers.utils.import_utils")
    for name in sorted(set(_LOOKS_FOR.findall(Path(source).read_bytes())) if source else ()):
        if loaded := sys.modules.get(name.decode()):
            path = vars(loaded).get("__file__")
        elif spec := importlib.util.find_spec(name.decode()):
            path = spec.origin
        else:
            continue
        # Where there is no metadata, transformers takes the version from the code.
        is_source = (code := Path(path or "")).suffix == ".py" and code.is_file()
        yield name.decode().lower(), digest(code.read_bytes() if is_source else b"")


def _torch_functions() -> str:
    """A digest of the functions that stand under another's name, as after `F.silu = F.gelu`."""
    renamed = {}
    for owner, holder in _torch_owners():
        for name, value in torch_members(holder).items():
            value = value.__func__ if isinstance(value, _METHODS) else value
            if not callable(value):
                continue
            if not _is_torchs(value):
                raise NotDirectError(f"this process has replaced {owner}.{name}")
            if (own_name := getattr(value, "__name__", None)) != name:
                renamed[f"{owner}.{name}"] = str(own_name)
    return digest_json(renamed)


def _torch_owners() -> Iterator[tuple[str, Any]]:
    yield from ((module.__name__, module) for module in (torch, torch.nn, torch.nn.functional))
    layers = (value for value in vars(torch.nn).values() if isinstance(value, type))
    yield from ((f"{kind.__module__}.{kind.__name__}", kind) for kind in (torch.Tensor, *layers))


def _is_torchs(value: Any) -> bool:
    if isinstance(value, _NATIVE):
        return True
    if isinstance(value, functools.partial):
        return False
    if isinstance(value, FunctionType):
        is_deprecation = value.__globals__.get("__name__") == "typing_extensions"
        is_known = is_deprecation or origin.of_namespace(value.__globals__) in origin.VERSIONED
        return is_known and _is_torchs(vars(value).get("__wrapped__", len))
    kind = value if isinstance(value, type) else type(value)
    is_mock = kind.__module__ == "unittest.mock"
    module = sys.modules.get(kind.__module__)
    return not is_mock and module is not None and origin.of_module(module) in origin.VERSIONED
