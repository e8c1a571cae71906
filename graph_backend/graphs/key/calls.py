"""Telling calls that depend on their arguments alone from those that ask the process something."""

import re
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType

# Their functions depend on their arguments alone. Every other module is taken to read a file, the
# clock, a random state or the like.
_PURE_MODULES = frozenset(
    "builtins math cmath operator _operator itertools functools _functools collections "
    "_collections _abc re _sre _string _struct array _bisect _heapq _json _hashlib _weakref "
    "_contextvars _warnings _typing _thread decimal datetime unicodedata numpy torch torch_npu "
    "pybind11_builtins".split()
)
# The exceptions, in those modules and in the others.
_IMPURE = frozenset(
    "builtins.input builtins.eval builtins.exec builtins.globals builtins.__import__ "
    "datetime.now datetime.utcnow datetime.today numpy.fromfile _thread.start_new_thread "
    "_thread.start_joinable_thread _thread.get_ident _thread.get_native_id _thread.locked".split()
)
_PURE = frozenset(
    "posix.fspath io.text_encoding _io.text_encoding sys.intern sys.exc_info "
    "sys.getrecursionlimit".split()
)

_NOT_NATIVE = (NoneType, FunctionType, classmethod)
_ASKS_FOR_STATE = re.compile(r"_?(get|is|are|current|initial)_|.*(_count|_enabled)$")
# The key holds the answer, or each trace gets the same one, or it depends on the arguments alone.
_KNOWN_ANSWERS = frozenset(
    "get_default_dtype get_default_device get_autocast_dtype is_autocast_enabled "
    "are_deterministic_algorithms_enabled is_grad_enabled is_inference_mode_enabled is_compiling "
    "is_dynamo_compiling is_exporting is_tracing is_scripting is_fx_tracing is_in_onnx_export "
    "is_current_stream_capturing is_available is_autocast_available is_tensor is_floating_point "
    "is_complex is_nonzero is_same_size".split()
)


def is_pure(function: BuiltinFunctionType) -> bool:
    package = _package(function)
    name = f"{package}.{function.__name__}"
    if package == "torch" and not _is_method(function):
        return not asks_torch_for_state(function.__name__)
    return name in _PURE or (package in _PURE_MODULES and name not in _IMPURE)


def is_impure_builtin(function: object) -> bool:
    return isinstance(function, BuiltinFunctionType) and not is_pure(function)


def asks_torch_for_state(function_name: str) -> bool:
    """Tells by its name whether it asks for something like the rank or the number of threads."""
    return bool(_ASKS_FOR_STATE.match(function_name)) and function_name not in _KNOWN_ANSWERS


def _is_method(function: BuiltinFunctionType) -> bool:
    return function.__module__ is None and not isinstance(function.__self__, ModuleType | None)


def _package(function: BuiltinFunctionType) -> str:
    module, owner = function.__module__, function.__self__
    if _is_method(function):
        bases = (*getattr(owner, "__mro__", ()), *type(owner).__mro__)
        # An override in Python is skipped. It has reached this method through `super()`.
        members = ((base, vars(base).get(function.__name__)) for base in bases)
        native = (base for base, member in members if not isinstance(member, _NOT_NATIVE))
        module = next((base.__module__ for base in native), "")
    return str(module).partition(".")[0]
