"""Follows a model's Python as it is traced, and tells the record (`record.py`) what it reads.

Each line that runs is looked at for the globals, imports and attributes that it names, and each
call for whether it asks the process something, such as the time or an environment variable.
"""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend._gc import without_garbage_collection
from graph_backend.graphs.key import bytecode, calls, lookups, origin, queries
from graph_backend.graphs.key.origin import Origin
from graph_backend.graphs.key.readings import IDENTITY, import_or_none, is_module_namespace
from graph_backend.graphs.key.record import ReadRecord

# A global of generated code: from each of its line numbers to the line that it was made from.
ORIGINAL_LINES = "__original_lines__"
_ENVIRON = type(os.environ)
_ENVIRON_LOOKUP = _ENVIRON.__getitem__.__code__
_UNCHECKABLE_CODE = {
    _ENVIRON.__iter__.__code__: "goes through all environment variables",
    _ENVIRON.__len__.__code__: "counts the environment variables",
    importlib.import_module.__code__: "imports a module by its name",
}
_IMPORTING = ("importlib._bootstrap", "_frozen_importlib")
# What these do for the model gives it no value.
_SIDE_EFFECTS = ("logging", "warnings", "transformers.utils.logging", "vllm.logger", *_IMPORTING)
_ASKS_FOR_LOG_LEVEL = ("isEnabledFor", "get_verbosity")
# torch works out symbolic sizes with sympy, whose state changes as it is used.
_TORCHS_HELPERS = ("sympy", "mpmath", "typing_extensions")
_SEEDING = ("manual_seed", "seed", "set_state")


class ReadTracer:
    """Python's trace function sees lines and calls of Python, and its profiler native calls."""

    def __init__(self, record: ReadRecord) -> None:
        self.record = record
        self.seeded_at: str | None = None  # where the model set torch's random state
        self.branches: list[Any] = []  # what its Python asked of symbolic sizes
        self._lines: dict[tuple[int, CodeType], dict[int, bytecode.Line]] = {}  # not yet reached
        self._is_skipping = False  # inside a call whose reads do not count

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        queries.forget_answers()
        # Finalizers and callbacks of any library would run in the model's midst, and pass for it.
        with (
            without_garbage_collection(),
            self.record.running(),
            _listening(self._on_call, self._on_native_call),
        ):
            yield
            if sys.gettrace() != self._on_call:
                turned_off = "a debugger or the model has turned off Python's tracing"
                self.record.cannot_check(turned_off, is_gap=True)

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds torch's own work, which is most of a trace's calls."""
        return _listening(None, None)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        try:
            return None if self._is_skipping else self._note_call(frame)
        except Exception as error:
            self._note_failure(frame, error)
            return None

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        waiting = self._lines[id(frame.f_globals), frame.f_code]
        if event == "line" and (line := waiting.pop(frame.f_lineno, None)):
            try:
                self._note_line(line, frame.f_globals)
            except Exception as error:
                self._note_failure(frame, error)
        return self._on_line

    def _on_native_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and not self._is_skipping:
            try:
                self._note_native_call(frame, function)
            except Exception as error:
                self._note_failure(frame, error)

    def _on_skipped(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "return":
            self._is_skipping = False
            if frame.f_globals.get("__name__") in (*queries.INSTALLATION, *_IMPORTING):
                queries.forget_answers()  # it may have asked what the model will ask too
        return self._on_skipped

    def _note_call(self, frame: FrameType) -> Any:
        """Returns the trace function for the frame's own lines."""
        code, owner = frame.f_code, origin.of_namespace(frame.f_globals)
        module = str(frame.f_globals.get("__name__"))
        if (attribute := lookups.looked_up_in(frame)) is not None:
            self.record.look_up(attribute)
        query = queries.of_frame(frame)
        if query and _model_caller(frame.f_back):
            self.record.read(f"query:{query}")
        if query or _is_no_part_of_the_model(frame, module):
            self._is_skipping, frame.f_trace_lines = True, False
            return self._on_skipped
        if owner in origin.VERSIONED:
            self.record.read_deferred(code)  # it may be torch's wrapper around the model's code
            self._note_versioned_call(frame, owner, module)
            return None
        if (id(frame.f_globals), code) not in self._lines:
            self.record.use([code])
            self._lines[id(frame.f_globals), code] = bytecode.lines(code)
            if is_module_namespace(frame.f_globals):
                self.record.read(f"source:{module}")
        return self._on_line

    def _note_versioned_call(self, frame: FrameType, owner: Origin, module: str) -> None:
        # People do edit torch's layers in place, and the key has no version of einops.
        if module.startswith(("torch.nn.modules.", "einops.")):
            self.record.read(f"source:{module}")
        elif module.startswith("numpy.") and _model_caller(frame):
            self.record.read("global:numpy:__version__")
        code = frame.f_code
        if code is _ENVIRON_LOOKUP:
            if _model_caller(frame):
                self.record.read(f"env:{os.fsdecode(frame.f_locals['key'])}")
        elif (condition := private.branch_condition(frame)) is not None:
            self.branches.append(condition)
        elif code in _UNCHECKABLE_CODE:
            self._note_uncheckable(frame, _UNCHECKABLE_CODE[code])
        elif owner is Origin.FRAMEWORK and calls.asks_torch_for_state(_function_name(frame)):
            self._note_uncheckable(frame.f_back, f"calls {code.co_name}")

    def _note_native_call(self, frame: FrameType, function: Any) -> None:
        if function.__name__ in _SEEDING and type(function.__self__) is torch.Generator:
            self.seeded_at = self.seeded_at or model_line(frame)
        is_torchs = origin.of_namespace(frame.f_globals) is Origin.FRAMEWORK
        if is_torchs and function is open:  # as `torch.load` does
            self.record.cannot_check(f"{model_line(frame)} calls open")
        if is_torchs or calls.is_pure(function):
            return
        if (query := queries.of_native_call(frame, function)) and _model_caller(frame):
            self.record.read(f"query:{query}")
        else:
            self._note_uncheckable(frame, f"calls {function.__qualname__}")

    def _note_line(self, line: bytecode.Line, namespace: Mapping[str, Any]) -> None:
        def absolute(module: str) -> str:
            try:
                return importlib.util.resolve_name(module, namespace.get("__package__"))
            except ImportError:
                return module

        if is_module_namespace(namespace):  # otherwise they were read with the function
            for dotted in line.globals:
                self.record.read(f"global:{namespace['__name__']}:{'.'.join(dotted)}")
        for module in map(absolute, line.imports):
            if origin.of_module(import_or_none(module)) not in origin.VERSIONED:
                self.record.read(f"source:{module}")
        for module, dotted in line.imported:
            self.record.read(f"global:{absolute(module)}:{'.'.join(dotted)}")
        if line.compares_identities or ["id"] in line.globals:
            self.record.read(IDENTITY)
        self.record.use(sorted(line.words))

    def _note_failure(self, frame: FrameType, error: Exception) -> None:
        """An error that left a trace function would pass for the model's own."""
        where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        sentence = f"what {where} reads raised {type(error).__name__} when described"
        self.record.cannot_check(sentence, is_gap=True)

    def _note_uncheckable(self, frame: FrameType | None, predicate: str) -> None:
        if caller := _model_caller(frame):
            self.record.cannot_check(f"{caller.f_code.co_filename}:{caller.f_lineno} {predicate}")


def model_line(frame: FrameType | None) -> str:
    """Returns the innermost line of the stack that is neither Python's nor torch's."""
    while frame and origin.of_file(frame.f_code.co_filename) in origin.VERSIONED:
        frame = frame.f_back
    if frame is None:
        return "the model"
    original: str | None = frame.f_globals.get(ORIGINAL_LINES, {}).get(frame.f_lineno)
    return original or f"{frame.f_code.co_filename}:{frame.f_lineno}"


@contextlib.contextmanager
def _listening(to_python: Any, to_native: Any) -> Iterator[None]:
    previous = sys.gettrace(), sys.getprofile()
    sys.settrace(to_python)
    sys.setprofile(to_native)
    try:
        yield
    finally:
        sys.settrace(previous[0])
        # cProfile gives itself as the profiler, and cannot be set again as a function is.
        getattr(previous[1], "enable", lambda: sys.setprofile(previous[1]))()


def _is_no_part_of_the_model(frame: FrameType, module: str) -> bool:
    if module in _SIDE_EFFECTS:
        return frame.f_code.co_name not in _ASKS_FOR_LOG_LEVEL
    if frame.f_code.co_argcount == 1 and _function_name(frame) == "__getattr__":
        return True  # it is a module's, and what it returns is read as a global
    return module.partition(".")[0] in _TORCHS_HELPERS and not _model_caller(frame.f_back)


def _function_name(frame: FrameType) -> str:
    """Puts a dot before a method or an inner function. Python 3.10 has no `co_qualname`."""
    code = frame.f_code
    is_method = code.co_argcount and code.co_varnames[0] in ("self", "cls")
    is_inner = is_method or code.co_flags & inspect.CO_NESTED or code.co_name not in frame.f_globals
    return f".{code.co_name}" if is_inner else code.co_name


def _model_caller(frame: FrameType | None) -> FrameType | None:
    """Returns the model's frame on whose behalf this one runs, or None if it runs for torch."""
    while frame:
        owner = origin.of_namespace(frame.f_globals)
        if owner is not Origin.STANDARD:
            return None if owner is Origin.FRAMEWORK else frame
        frame = frame.f_back
    return None
