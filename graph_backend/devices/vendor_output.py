"""Keeping the vendor's compilers out of stdout and the working folder, which are the user's."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Iterator

from graph_backend._workspace import Workspace

_WORK_PATH = "ASCEND_WORK_PATH"
_lock = threading.RLock()


@contextlib.contextmanager
def diverted() -> Iterator[None]:
    """GE prints from C, so the file descriptor itself is pointed at stderr for a while."""
    with _lock, contextlib.ExitStack() as undo:
        if _WORK_PATH not in os.environ:
            os.environ[_WORK_PATH] = str(workspace().path)
            undo.callback(os.environ.pop, _WORK_PATH)
        _flush()
        stdout = os.dup(1)
        undo.callback(os.close, stdout)
        undo.callback(os.dup2, stdout, 1)
        undo.callback(_flush)
        os.dup2(2, 1)
        yield


@functools.cache
def workspace() -> Workspace:
    """Returns a folder that lasts as long as the process, since GE keeps to the first it sees."""
    return Workspace()


def _flush() -> None:
    for stream in filter(None, (sys.stdout, sys.__stdout__)):
        stream.flush()
    ctypes.CDLL(None).fflush(None)
