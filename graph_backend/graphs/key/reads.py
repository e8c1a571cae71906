"""Records what a model's Python reads as it is traced, for later starts and calls to recheck.

Each line that runs is looked at for the globals, imports and attributes that it names. Whatever
cannot be rechecked is noted as unseen, and the graph is then found by tracing again. Where that
would also escape the check of each call, it is noted as unchecked too.
"""

import contextlib
import importlib
import importlib.util
import inspect
import os
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from types import CodeType, FrameType
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend._gc import without_garbage_collection
from graph_backend.graphs.key import bytecode, calls, origin, queries
from graph_backend.graphs.key.describe import MAX_VALUES, Deferred, Description
from graph_backend.graphs.key.lookups import Lookups
from graph_backend.graphs.key.origin import Origin
from graph_backend.graphs.key.places import MAX_HASHED_BYTES, Probe
from graph_backend.graphs.key.reach import Reach, Unknown
from graph_backend.graphs.key.snapshot import (
    IDENTITY,
    ModelSnapshot,
    import_or_none,
    is_module_namespace,
)

_ENVIRON = type(os.environ)
_ENVIRON_LOOKUP = _ENVIRON.__getitem__.__code__
_UNSEEN_CODE = {
    _ENVIRON.__iter__.__code__: "goes through all environment variables",
    _ENVIRON.__len__.__code__: "counts the environment variables",
    importlib.import_module.__code__: "imports a module by its name",
}
# What these do for the model gives it no value.
_IMPORTING = ("importlib._bootstrap", "_frozen_importlib")
_SIDE_EFFECTS = ("logging", "warnings", "transformers.utils.logging", "vllm.logger", *_IMPORTING)
_ASKS_FOR_LOG_LEVEL = ("isEnabledFor", "get_verbosity")
# torch works out symbolic sizes with sympy, whose state changes as it is used.
_TORCHS_HELPERS = ("sympy", "mpmath", "typing_extensions")
_SEEDING = ("manual_seed", "seed", "set_state")
_MAX_READS = 50_000


class ReadRecorder:
    def __init__(self, snapshot: ModelSnapshot) -> None:
        self.reads: dict[str, None] = {}  # names, in their order
        self.unseen: list[str] = []  # each says what cannot be rechecked
        self.unchecked: list[str] = []  # what the model may have read, and no call could check
        self.has_gaps = False  # whether something was left undescribed, which may hold tensors
        self.seeded_at: str | None = None  # where the model set torch's random state
        self.branches: list[Any] = []  # what its Python asked of the batch size
        self._snapshot = snapshot
        self._ran: dict[CodeType, str] = {}  # with where it is
        self._lines: dict[tuple[int, CodeType], dict[int, bytecode.Line]] = {}  # not yet reached
        self._words: set[str] = set()
        # Deferred values, by the code or the word that would make them count.
        self._waiting: dict[CodeType | str, list[Deferred]] = defaultdict(list)
        self._looked_up: set[str] = set()  # the attributes, of those that `_lookups` can see
        self._lookups, self._reach = Lookups(), Reach()
        self._unknown: list[Unknown] = []
        self._large: list[Deferred] = []  # arrays that the trace has not reached yet
        self._to_mark: list[tuple[Any, str]] = []
        self._is_recording = self._has_ended = False
        self._known_code: set[CodeType] = set()
        self._caches: dict[str, tuple[Deferred, Any]] = {}  # with `cache_info` before the trace
        self._skipping: FrameType | None = None
        self._queue: deque[str] = deque()
        self._size = 0
        self._take(snapshot.root)
        self._note("source:torch.nn.functional")

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        queries.forget_answers()
        # Finalizers and callbacks of any library would run in the model's midst, and pass for it.
        with without_garbage_collection():
            try:
                self._is_recording = True
                self._mark_attributes()
                with _listening(self._on_call, self._on_native_call):
                    yield
                    if sys.gettrace() != self._on_call:
                        self._note_gap("a debugger or the model has turned off Python's tracing")
            finally:
                self._is_recording, self._has_ended = False, True
                self._lookups.unmark()
        self._note_caches()
        for unknown in self._unknown:
            if self._reach.reaches(unknown.path, self._looked_up):
                self.unchecked.append(str(unknown))
        reached = {nested for code in self._ran for nested in list(bytecode.with_nested(code))[1:]}
        for code, where in self._ran.items():
            if code not in self._known_code and code not in reached:
                self._note_unchecked(f"{code.co_name} at {where} is called indirectly")

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """For torch's own work, which is most of a trace's calls."""
        return _listening(None, None)

    def forget_memoized(self) -> None:
        """Empty each `functools.cache` that the run filled: a trace leaves fake tensors there."""
        for deferred, before in self._caches.values():
            if deferred.owner.cache_info().currsize != before.currsize:
                deferred.owner.cache_clear()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Any:
        try:
            return None if self._skipping else self._note_call(frame)
        except Exception as error:
            self._note_failure(frame, error)
            return None

    def _note_call(self, frame: FrameType) -> Any:
        code, owner = frame.f_code, origin.of_namespace(frame.f_globals)
        module = str(frame.f_globals.get("__name__"))
        if (attribute := Lookups.name_in(frame)) is not None:
            self._note_lookup(attribute)
        query = queries.of_frame(frame)
        if query and _model_caller(frame.f_back):
            self._note(f"query:{query}")
        if query or _is_no_part_of_the_model(frame, module):
            self._skipping, frame.f_trace_lines = frame, False
            return self._on_skipped
        if code in self._waiting:
            self._note_waiting(code)
        if owner in origin.VERSIONED:
            # People do edit torch's layers in place, and the key has no version of einops.
            if module.startswith(("torch.nn.modules.", "einops.")):
                self._note(f"source:{module}")
            elif module.startswith("numpy.") and _model_caller(frame):
                self._note("global:numpy:__version__")
            self._on_library_call(frame, owner)
            return None
        if code not in self._ran:
            self._ran[code] = f"{code.co_filename}:{code.co_firstlineno}"
        if (id(frame.f_globals), code) not in self._lines:
            self._lines[id(frame.f_globals), code] = dict(bytecode.lines(code))
            if is_module_namespace(frame.f_globals):
                self._note(f"source:{module}")
        return self._on_line

    def _on_library_call(self, frame: FrameType, owner: Origin) -> None:
        code = frame.f_code
        if code is _ENVIRON_LOOKUP:
            if _model_caller(frame):
                self._note(f"env:{os.fsdecode(frame.f_locals['key'])}")
        elif (condition := private.branch_condition(frame)) is not None:
            self.branches.append(condition)
        elif code in _UNSEEN_CODE:
            self._note_unseen(frame, _UNSEEN_CODE[code])
        elif owner is Origin.FRAMEWORK and calls.asks_torch_for_state(_function_name(frame)):
            self._note_unseen(frame.f_back, f"calls {code.co_name}")

    def _on_skipped(self, frame: FrameType, event: str, argument: object) -> Any:
        if event == "return":
            self._skipping = None
            if frame.f_globals.get("__name__") in (*queries.INSTALLATION, *_IMPORTING):
                queries.forget_answers()  # it may have asked what the model will ask too
        return self._on_skipped

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Any:
        waiting = self._lines[id(frame.f_globals), frame.f_code]
        if event == "line" and (line := waiting.pop(frame.f_lineno, None)):
            try:
                self._note_line(line, frame.f_globals)
            except Exception as error:
                self._note_failure(frame, error)
        return self._on_line

    def _on_native_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and not self._skipping:
            try:
                self._note_native_call(frame, function)
            except Exception as error:
                self._note_failure(frame, error)

    def _note_native_call(self, frame: FrameType, function: Any) -> None:
        if function.__name__ in _SEEDING and type(function.__self__) is torch.Generator:
            self.seeded_at = self.seeded_at or model_line(frame)
        is_torchs = origin.of_namespace(frame.f_globals) is Origin.FRAMEWORK
        if is_torchs and function is open:  # as `torch.load` does
            self._note_unchecked(f"{model_line(frame)} calls open")
        if is_torchs or calls.is_pure(function):
            return
        if (query := queries.of_native_call(frame, function)) and _model_caller(frame):
            self._note(f"query:{query}")
        else:
            self._note_unseen(frame, f"calls {function.__qualname__}")

    def _note_line(self, line: bytecode.Line, namespace: Mapping[str, Any]) -> None:
        def absolute(module: str) -> str:
            try:
                return importlib.util.resolve_name(module, namespace.get("__package__"))
            except ImportError:
                return module

        if is_module_namespace(namespace):  # otherwise they were read with the function
            for dotted in line.globals:
                self._note(f"global:{namespace['__name__']}:{'.'.join(dotted)}")
        for module in map(absolute, line.imports):
            if origin.of_module(import_or_none(module)) not in origin.VERSIONED:
                self._note(f"source:{module}")
        for module, dotted in line.imported:
            self._note(f"global:{absolute(module)}:{'.'.join(dotted)}")
        if line.compares_identities or ["id"] in line.globals:
            self._note(IDENTITY)
        self._words |= line.words
        for word in sorted(line.words & self._waiting.keys()):
            self._note_waiting(word)

    def _note_lookup(self, attribute: str) -> None:
        if attribute not in self._looked_up:
            self._looked_up.add(attribute)
            self._words.add(attribute)
            self._note_waiting(attribute)
            self._note_reached_arrays()

    def _note(self, name: str) -> None:
        if name in self.reads:
            return
        self._queue.append(name)
        if len(self._queue) > 1:
            return  # the loop below is under way, and will come to it
        try:
            while self._queue:
                self._read(self._queue[0])
                self._queue.popleft()
        finally:
            self._queue.clear()

    def _read(self, name: str) -> None:
        if name in self.reads:
            return
        if len(self.reads) >= _MAX_READS or self._size > 2 * MAX_VALUES:
            self._note_gap("its forward pass reads too many values")
            return
        with private.without_function_modes():
            description = self._snapshot.reading(name).description
        self.reads[name] = None
        if description:
            self._size += description.size
            self._take(description)

    def _take(self, description: Description) -> None:
        if not self._has_ended:  # what is found afterwards was not marked, and counts as reached
            self._reach.update(description.reach)
        large = [each for each in description.deferred.values() if each.kind == "content"]
        self._unknown += description.unknown
        self._large += large
        self.unseen += map(str, description.unknown)
        self.has_gaps |= bool(description.unknown)
        for probe in description.places:
            if isinstance(probe, Probe) and probe.size > MAX_HASHED_BYTES:
                self.unchecked.append(f"{probe.path} has {probe.size} bytes, too many to compare")
        for deferred in description.deferred.values():
            if deferred.kind == "attribute" and type(deferred.owner) is dict:
                self._to_mark.append((deferred.owner, deferred.detail))
            if deferred.kind == "class":
                self._note(f"value:{deferred.path}")
            elif deferred.kind == "cache":
                self._watch_cache(deferred)
            elif deferred.kind != "content":
                trigger = deferred.detail or deferred.owner.__code__
                self._waiting[trigger].append(deferred)
                if deferred.kind == "function":
                    self._known_code.add(trigger)
                if trigger in self._ran or trigger in self._words:
                    self._note_waiting(trigger)
        # An alias is a new way to what was found before.
        is_all = description.reach.has_aliases
        for unknown in self._unknown if is_all else description.unknown:
            self._to_mark += self._reach.attributes_above(unknown.path)
        for deferred in self._large if is_all else large:
            self._to_mark += self._reach.attributes_above(deferred.path)
        self._mark_attributes()
        self._note_reached_arrays()

    def _watch_cache(self, deferred: Deferred) -> None:
        """What it holds counts only if it is called, but is described before it can be changed."""
        if deferred.path in self._caches or queries.is_memoized_query(deferred.owner):
            return
        if deferred.detail:  # it was empty, so only our own runs have filled it since
            deferred.owner.cache_clear()
        self._caches[deferred.path] = deferred, deferred.owner.cache_info()
        if not deferred.detail:
            with private.without_function_modes():
                contents = self._snapshot.reading(f"value:{deferred.path}").description
            for inner in contents.deferred.values() if contents else ():
                if inner.kind == "cache":
                    self._watch_cache(inner)

    def _mark_attributes(self) -> None:
        if self._is_recording:
            self._lookups.mark(self._to_mark)
            self._to_mark = []

    def _note_reached_arrays(self) -> None:
        for deferred in self._large:
            if self._reach.reaches(deferred.path, self._looked_up):
                self._note(f"value:{deferred.path}")

    def _note_waiting(self, trigger: CodeType | str) -> None:
        for deferred in self._waiting.pop(trigger, ()):
            self._note(f"value:{deferred.path}")

    def _note_caches(self) -> None:
        watched = self._caches.values()
        used = [deferred for deferred, before in watched if deferred.owner.cache_info() != before]
        self.forget_memoized()
        for deferred in used:
            self._note(f"value:{deferred.path}")
            if not deferred.detail:
                name = getattr(deferred.owner, "__qualname__", deferred.path)
                self.unseen.append(f"{name} has results in a functools cache")

    def _note_unchecked(self, sentence: str) -> None:
        self.unseen.append(sentence)
        self.unchecked.append(sentence)

    def _note_gap(self, sentence: str) -> None:
        self._note_unchecked(sentence)
        self.has_gaps = True

    def _note_failure(self, frame: FrameType, error: Exception) -> None:
        """Raised from a trace function, it would pass for the model's own error."""
        where = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        self._note_gap(f"what {where} reads raised {type(error).__name__} when described")

    def _note_unseen(self, frame: FrameType | None, predicate: str) -> None:
        if caller := _model_caller(frame):
            self._note_unchecked(f"{caller.f_code.co_filename}:{caller.f_lineno} {predicate}")


# A global of generated code: from each of its line numbers to the line that it was made from.
ORIGINAL_LINES = "__original_lines__"


def model_line(frame: FrameType | None) -> str:
    """The innermost line of the stack that is neither Python's nor torch's."""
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
        return True  # a module's: what it returns is read as a global
    return module.partition(".")[0] in _TORCHS_HELPERS and not _model_caller(frame.f_back)


def _function_name(frame: FrameType) -> str:
    """With a dot before it, unless it is a function of the module. Python 3.10 has no more."""
    code = frame.f_code
    is_method = code.co_argcount and code.co_varnames[0] in ("self", "cls")
    is_inner = is_method or code.co_flags & inspect.CO_NESTED or code.co_name not in frame.f_globals
    return f".{code.co_name}" if is_inner else code.co_name


def _model_caller(frame: FrameType | None) -> FrameType | None:
    """The model's frame on whose behalf this one runs. None if it is torch's."""
    while frame:
        owner = origin.of_namespace(frame.f_globals)
        if owner is not Origin.STANDARD:
            return None if owner is Origin.FRAMEWORK else frame
        frame = frame.f_back
    return None
