"""What decides, beside the checkpoint, which model transformers would build in this process.

It is all found out with no import, from files and from the modules that are loaded already.
"""

import functools
import importlib.util
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend.cache.explain import ABSENT
from graph_backend.cache.key import digest, digest_json
from graph_backend.graphs.key import origin
from graph_backend.graphs.key.snapshot import variable
from graph_backend.runner.start import NotDirectError

# What transformers reads on import and on loading. What a trace reads is among its entry's reads.
_VARIABLES = ("USE_HUB_KERNELS", "ACCELERATE_", "FSDP_", "TRANSFORMERS_")
_OF_NO_EFFECT = ("TRANSFORMERS_VERBOSITY", "TRANSFORMERS_OFFLINE", "TRANSFORMERS_NO_ADVISORY")
# Functions and methods that are written in C.
_NATIVE = (type(len), type(str.join), type(int.__add__))
_METHODS = (staticmethod, classmethod, MethodType)


def has_imported_transformers() -> bool:
    return sys.modules.get("transformers") is not None


def describe() -> dict[str, str]:
    """Key ingredients. Raises where Python in this process may have changed the model's code."""
    if has_imported_transformers():
        raise NotDirectError("this process had imported transformers, and may have patched it")
    if any(private.global_module_hooks()):
        raise NotDirectError("this process has set a hook on all modules")
    names = (name for name in os.environ if name.startswith(_VARIABLES))
    return {
        "torch.functions": digest_json(_renamed_in_torch()),
        # transformers takes other code where it finds other packages.
        **{f"package:{name}": version for name, version in _packages()},
        **{f"env:{name}": variable(name) for name in names if not name.startswith(_OF_NO_EFFECT)},
    }


def reads(of_entries: Iterable[str], started: float) -> dict[str, str]:
    """After a full start: each source file that has had a part in it, and each variable.

    The entries' other reads are of objects, which follow from these where nothing is patched.
    """
    modules = [name for name in sys.modules if name.partition(".")[0] == "transformers"]
    names = [f"source:{module}" for module in modules if _source_file(module)]
    for name in of_entries:
        kind, _, what = name.partition(":")
        if kind == "source" and not what.startswith("transformers."):
            _require_installed(what)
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
        return variable(what)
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
        for path in sorted(Path(folder).glob("*.dist-info")):
            name, _, version = path.stem.rpartition("-")
            yield name.lower(), version


def _renamed_in_torch() -> dict[str, str]:
    """The functions and layers that stand under another's name, as after `F.silu = F.gelu`."""
    renamed = {}
    for owner, members in _torch_namespaces():
        for name, value in list(members.items()):
            value = value.__func__ if isinstance(value, _METHODS) else value
            if not callable(value):
                continue
            if not _is_torchs(value):
                raise NotDirectError(f"this process has replaced {owner}.{name}")
            if (own_name := getattr(value, "__name__", None)) != name:
                renamed[f"{owner}.{name}"] = str(own_name)
    return renamed


def _torch_namespaces() -> Iterator[tuple[str, Mapping[str, Any]]]:
    for module in (torch, torch.nn, torch.nn.functional):
        public = {name: value for name, value in vars(module).items() if name[0] != "_"}
        yield module.__name__, public
    layers = (value for value in vars(torch.nn).values() if isinstance(value, type))
    for kind in (torch.Tensor, *layers):
        yield f"{kind.__module__}.{kind.__name__}", vars(kind)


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
