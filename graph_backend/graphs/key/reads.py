"""Records what model code reads as it runs: source files, globals and environment variables."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Container, Iterator
from types import CodeType, FrameType
from typing import Any

from graph_backend import _torch_private as private
from graph_backend.graphs.key import origin
from graph_backend.graphs.key.bytecode import references
from graph_backend.graphs.key.origin import Origin
from graph_backend.graphs.key.snapshot import ModelSnapshot

_ENVIRON_LOOKUP = type(os.environ).__getitem__.__code__
_ALGEBRA = ("sympy", "mpmath")


class ReadRecorder:
    def __init__(self, snapshot: ModelSnapshot) -> None:
        self.reads: dict[str, str] = {}
        self._snapshot = snapshot
        self._seen: set[tuple[str, CodeType]] = set()
        self._imports: set[str] = set()
        self._memoized: dict[Any, int] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with _calls_reported_to(self._on_call):
            yield
        for module in sorted(self._imports & sys.modules.keys()):
            if origin.of_module(sys.modules[module]) not in origin.VERSIONED:
                self._note(f"source:{module}")

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """For torch's own work, which is most of a trace's calls."""
        return _calls_reported_to(None)

    def forget_memoized(self) -> None:
        """Empty each `functools.cache` that the run filled: a trace leaves fake tensors there."""
        for function, size in self._memoized.items():
            if function.cache_info().currsize != size:
                function.cache_clear()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        code = frame.f_code
        if code is _ENVIRON_LOOKUP:
            if _called_by_model(frame):
                self._note(f"env:{os.fsdecode(frame.f_locals['key'])}")
        elif origin.of_file(code.co_filename) not in origin.VERSIONED:
            module = frame.f_globals.get("__name__", "")
            is_new = (module, code) not in self._seen and code.co_name != "<module>"
            if is_new and not _is_size_arithmetic(frame):
                self._seen.add((module, code))
                if module and self._snapshot.namespace(module) is frame.f_globals:
                    self._note_function(module, code, frame.f_globals)

    def _note_function(self, module: str, code: CodeType, namespace: dict[str, Any]) -> None:
        self._note(f"source:{module}")
        chains, imports = references(code)
        for chain in sorted(chains):
            if (name := chain.partition(".")[0]) in namespace:
                self._note(f"global:{module}:{chain}")
                if hasattr(type(namespace[name]), "cache_info"):
                    function = namespace[name]
                    self._memoized.setdefault(function, function.cache_info().currsize)
        for imported in imports:
            with contextlib.suppress(ImportError):
                self._imports.add(importlib.util.resolve_name(imported, namespace["__package__"]))

    def _note(self, name: str) -> None:
        with private.without_function_modes():
            self.reads[name] = self._snapshot.read(name)


@contextlib.contextmanager
def _calls_reported_to(listener: Any) -> Iterator[None]:
    previous = sys.gettrace()
    sys.settrace(listener)
    try:
        yield
    finally:
        sys.settrace(previous)


def _is_size_arithmetic(frame: FrameType) -> bool:
    """torch works out symbolic sizes with sympy, whose state changes as it is used."""
    return _package(frame) in _ALGEBRA and not _called_by_model(frame, through=_ALGEBRA)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _called_by_model(frame: FrameType, through: Container[str] = ()) -> bool:
    caller = frame.f_back
    while caller and (
        origin.of_file(caller.f_code.co_filename) is Origin.STANDARD or _package(caller) in through
    ):
        caller = caller.f_back
    if caller is None or _package(caller) == "torch":  # its dataclasses' methods have no file
        return False
    return origin.of_file(caller.f_code.co_filename) is not Origin.FRAMEWORK
