"""Room on Python's own stack for work that makes many deep calls."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
_SLOTS = 2**17


def with_large_stack(function: Callable[P, R]) -> Callable[P, R]:
    """From 3.11 on, Python keeps frames in chunks of 16 KiB, and maps and unmaps one at each call
    that crosses a chunk's end. That takes a third of a trace. A huge frame gets a chunk of twice
    its size, and the calls below it share the rest."""

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=_SLOTS)
    return functools.wraps(function)(call)
