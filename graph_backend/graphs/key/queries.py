"""Questions about the process that a forward pass asks, and that can be asked again.

Each is named `<module>:<function>:<arguments>`. Its answer takes the place of all that the
function reads.
"""

import ast
import dis
import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FrameType
from typing import Any

from graph_backend.graphs.key import calls, native_types

# Their memoized functions tell which packages and devices are installed.
INSTALLATION = ("transformers.utils.import_utils",)
_TORCH = ("torch", "torch_npu")
_LOG_LEVEL = (logging.Logger.isEnabledFor.__code__, logging.Logger.getEffectiveLevel.__code__)
_LITERALS = (type(None), bool, int, str)


def of_frame(frame: FrameType) -> str | None:
    """Returns the query that a Python function stands for, if any, as it is entered."""
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    if code in _LOG_LEVEL:
        return f"logging:level:{(frame.f_locals['self'].name,)!r}"
    function = frame.f_globals.get(code.co_name)
    if not _may_ask(module, code.co_name, function):
        return None
    if getattr(inspect.unwrap(function), "__code__", None) is not code:  # type: ignore[arg-type]
        return None
    arguments = tuple(frame.f_locals[name] for name in code.co_varnames[: code.co_argcount])
    has_more = code.co_kwonlyargcount or code.co_flags & (
        inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    )
    if has_more or not all(type(each) in _LITERALS for each in arguments):
        return None
    return f"{module}:{code.co_name}:{arguments!r}"


def of_native_call(frame: FrameType, function: BuiltinFunctionType) -> str | None:
    """A profiler is not shown a native call's arguments, so only one without any is a query."""
    module, name = str(function.__module__), function.__name__
    found = getattr(sys.modules.get(module), name, None)
    if found is not function or not _may_ask(module, name, function):
        return None
    operation, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    is_call = dis.opname[operation] in ("CALL", "CALL_FUNCTION", "CALL_METHOD")
    return f"{module}:{name}:()" if is_call and count == 0 else None


def asking(query: str) -> Callable[[], Any]:
    """Returns a function that asks again. A stored name can call nothing but a known query."""
    module, name, written = query.split(":", 2)
    arguments = ast.literal_eval(written)
    if module == "logging":
        return functools.partial(_log_level, logging.getLogger(*arguments))
    if module.partition(".")[0] not in _TORCH and module not in INSTALLATION:
        raise LookupError(query)
    function: Any = getattr(importlib.import_module(module), name)
    if not _may_ask(module, name, function):
        raise LookupError(query)
    return functools.partial(function, *arguments)


def forget_answers() -> None:
    """A memoized function that has its answer runs no Python, so its arguments would go unseen."""
    for module in filter(None, map(sys.modules.get, INSTALLATION)):
        for function in list(vars(module).values()):
            if is_memoized_query(function):
                function.cache_clear()


def is_memoized_query(function: Any) -> bool:
    return type(function) is native_types.MEMOIZED and function.__module__ in INSTALLATION


def _may_ask(module: str, name: str, function: object) -> bool:
    if module.partition(".")[0] in _TORCH:
        return function is not None and calls.asks_torch_for_state(name)
    return is_memoized_query(function)


def _log_level(logger: logging.Logger) -> tuple[int, int, bool]:
    return logger.getEffectiveLevel(), logger.manager.disable, logger.disabled
