"""Keeping threads apart while a graph is loaded or built.

A trace patches torch for the whole process. It also writes to the model and undoes that, as each
comparison with eager does. Graphs that only read their weights need no lock.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator

_loading = threading.RLock()
_changing = threading.RLock()
_users: set[int] = set()  # the threads that are inside `using_models`


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Lets one thread at a time load or build."""
    # A model that runs eagerly may call a compiled one, which waits here for another thread.
    was_using = threading.get_ident() in _users
    try:
        _users.discard(threading.get_ident())
        with _loading:
            yield
    finally:
        if was_using:
            _enter()


@contextlib.contextmanager
def changing_models() -> Iterator[None]:
    """Waits until no other thread uses a model, and keeps them all out."""
    with loading(), _changing:
        while _users - {threading.get_ident()}:
            time.sleep(0.001)
        yield


@contextlib.contextmanager
def using_models() -> Iterator[None]:
    """Lets any number of threads run models or look at them, while none changes one."""
    if threading.get_ident() in _users:
        yield
        return
    try:
        _enter()
        yield
    finally:
        _users.discard(threading.get_ident())


def _enter() -> None:
    with _changing:
        _users.add(threading.get_ident())


def _forget_other_threads() -> None:
    global _loading, _changing
    _loading, _changing = threading.RLock(), threading.RLock()
    _users.intersection_update({threading.get_ident()})


os.register_at_fork(after_in_child=_forget_other_threads)
