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
from typing import NamedTuple

from graph_backend._gc import without_garbage_collection
from graph_backend.cache import harmless
from graph_backend.cache.explain import ABSENT, differences, reason_of
from graph_backend.cache.key import digest
from graph_backend.graphs.key import origin, queries
from graph_backend.graphs.key.readings import variable
from graph_backend.runner.start.direct import patches
from graph_backend.runner.start.source import NotDirectError

# What transformers reads on import and on loading. What a trace reads is among its entry's reads.
_VARIABLES = ("USE_HUB_KERNELS", "ACCELERATE_", "FSDP_", "TRANSFORMERS_")
_OF_NO_EFFECT = ("TRANSFORMERS_VERBOSITY", "TRANSFORMERS_OFFLINE", "TRANSFORMERS_NO_ADVISORY")
_LOOKS_FOR = re.compile(rb"""(?:_is_package_available|find_spec)\(\s*["'](\w+)""")


class Process(NamedTuple):
    """This process as it was before anything in it had imported transformers."""

    ingredients: dict[str, str]
    since: float


class _OwnUse(NamedTuple):
    """What our last use of transformers has left. Its import changes torch and the search path."""

    process: Process
    surroundings: dict[str, str]
    namespaces: patches.Namespaces


_begun: Process | None = None
_ended: _OwnUse | None = None


def has_imported_transformers() -> bool:
    return bool(patches.transformers_modules())


def begin_own_use() -> Process:
    """Raises where Python in this process may have changed the model's code."""
    global _begun
    _begun = None
    if not has_imported_transformers():
        renamed = {"torch.functions": patches.renamed_in_torch()}
        process = Process(_surroundings() | renamed, time.time())
    elif _ended is None:
        raise NotDirectError("this process had imported transformers, and may have patched it")
    elif changed := _ended.namespaces.first_change():
        raise NotDirectError(f"this process has changed {changed} since transformers was imported")
    elif moved := differences(_ended.surroundings, _surroundings()):
        raise NotDirectError(f"{reason_of(moved)} since transformers was imported")
    else:
        process = _ended.process
    patches.require_no_hooks()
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
            _ended = _OwnUse(process, _surroundings(), patches.Namespaces())


@contextlib.contextmanager
def own_use() -> Iterator[None]:
    """Surrounds a use of transformers that goes ahead even where that has been patched."""
    with contextlib.suppress(Exception):
        begin_own_use()
    try:
        yield
    finally:
        end_own_use()


def _surroundings() -> dict[str, str]:
    names = (name for name in os.environ if name.startswith(_VARIABLES))
    return {
        # transformers takes other code where it finds other packages.
        **{f"package:{name}": code for name, code in _optional_packages()},
        **{f"package:{name}": version for name, version in _packages()},
        **{f"env:{name}": variable(name) for name in names if not name.startswith(_OF_NO_EFFECT)},
    }


def reads(of_entries: Iterable[str], started: float) -> dict[str, str]:
    """Returns each source file and each variable that has had a part in a full start.

    The entries' other reads are of objects, which follow from these where nothing is patched.
    """
    names = [f"source:{each}" for each in patches.transformers_modules() if _source_file(each)]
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
    """Returns the file that importing the package runs."""
    if loaded := sys.modules.get(package):
        return getattr(loaded, "__file__", None)
    spec = importlib.util.find_spec(package)
    return spec.origin if spec and spec.has_location else None


def _packages() -> Iterator[tuple[str, str]]:
    """Takes versions from folders' names, since reading metadata takes a hundred times as long."""
    for folder in reversed(sys.path):
        for path in sorted(Path(folder).glob("*-*.*-info")):  # a checkout's own has no version
            name, _, version = path.stem.partition("-")
            yield name.lower(), version


def _optional_packages() -> Iterator[tuple[str, str]]:
    """Yields those that transformers looks for and would find, with or without metadata."""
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
