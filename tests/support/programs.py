"""A user's program in another process, which a test runs a few lines at a time, and can fork.

The process imports only what it is told to, so it can be one that has never seen transformers.
"""

import atexit
import contextlib
import logging.handlers
import multiprocessing
import os
import subprocess
import sys
import textwrap
import traceback
import weakref
from multiprocessing import reduction
from multiprocessing.connection import Connection

PATIENCE = 600
_logger = logging.getLogger("graph_backend")
_connections = weakref.WeakSet()


class Program:
    """It ends when it is dropped. Its errors are raised here, and its messages logged here."""

    def __init__(self, connection):
        self._connection = connection
        _connections.add(connection)

    @classmethod
    def new(cls):
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        atexit.register(_end, process)
        return cls(ours)

    def fork(self):
        """The copy has the test's variables as they are now."""
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            self._connection.send(("fork", None, dict(os.environ)))
            reduction.send_handle(self._connection, theirs.fileno(), None)
        return Program(ours)

    def run(self, source, **names):
        self._ask("exec", textwrap.dedent(source), names)
        return self

    def value(self, expression, **names):
        return self._ask("eval", expression, names)

    def _ask(self, *request):
        self._connection.send(request)
        assert self._connection.poll(PATIENCE)
        value, where, messages = self._connection.recv()
        for level, message in messages:
            _logger.log(level, "%s", message)
        if where:
            raise value from RuntimeError(where)
        return value


def _end(process):
    for connection in _connections:
        connection.close()
    process.wait(PATIENCE)


def _serve(connection):
    names, log = {"__name__": "program"}, logging.handlers.BufferingHandler(sys.maxsize)
    _logger.addHandler(log)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            kind, source, given = connection.recv()
            if kind == "fork":
                theirs = Connection(reduction.recv_handle(connection))
                if not os.fork():
                    connection, theirs = theirs, connection
                    os.environ.clear()
                    os.environ.update(given)
                theirs.close()
                continue
            names.update(given)
            try:
                result = eval(compile(source, "<program>", kind), names), None
            except Exception as error:
                result = error, traceback.format_exc()
            connection.send((*result, [(each.levelno, each.getMessage()) for each in log.buffer]))
            log.flush()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
