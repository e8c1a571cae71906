"""Runs the job so that its caller and its terminal see no difference.

The cache is used only by a second child, so that nothing which goes wrong there can reach the job.
This process imports little, and has one thread.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import shutil
import signal
import socket
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

from graph_backend import _log, _processes
from graph_backend._log import logger

_ALL = signal.valid_signals()
_ENDING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_RESTORE_SECONDS, _LAST_PUBLICATION_SECONDS = 60, 120
_PR_SET_PDEATHSIG = 1


def run(command: Sequence[str], cache_dir: str | None = None) -> NoReturn:
    """Ends this process as the job ends."""
    _log.to_stderr("graph-cache: ")
    if "/" not in command[0] and not shutil.which(command[0]):
        logger.error("%s: command not found", command[0])
        os._exit(127)
    while (nothing := os.open(os.devnull, os.O_RDWR)) <= 2:  # a closed stream's number stays taken
        pass
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Signals wait until they are asked for. PID 1 would otherwise lose those without a handler.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ALL)
    environment = _environment()
    channel, its_end = socket.socketpair()
    if os.fork() == 0:
        channel.close()
        _keep_kernels(its_end, command, environment, cache_dir, nothing)
    its_end.close()
    variables = _variables_from(channel)
    group = _GroupWitness(nothing)
    job = _start(command, environment | variables, mask)
    _let_go_of_streams(nothing)
    code = _wait(job, group)
    group.close()
    with contextlib.suppress(OSError):
        channel.send(b"%d\n" % code, socket.MSG_NOSIGNAL)
        deadline = time.monotonic() + _LAST_PUBLICATION_SECONDS
        while _receive(channel, deadline):
            pass
    _end(code)


def _environment() -> dict[str, str]:
    """Python adds LC_CTYPE where the locale is C."""
    environment, given = dict(os.environ), _processes.environment("self")
    if given and "LC_CTYPE" not in given:
        environment.pop("LC_CTYPE", None)
    return environment


def _keep_kernels(
    channel: socket.socket,
    command: Sequence[str],
    environment: Mapping[str, str],
    cache_dir: str | None,
    nothing: int,
) -> NoReturn:
    """It has a session of its own, so that it can still publish after a signal to the group."""
    try:
        os.setsid()
        _let_go_of_streams(nothing)
        signal.pthread_sigmask(signal.SIG_SETMASK, _ENDING)  # it ends when the channel closes
        from graph_backend.jobs import caching

        caching.serve(channel, command, environment, cache_dir)
    except Exception as error:
        logger.warning("going on without the cache: %s", error)
        channel.send(b"{}\n\n", socket.MSG_NOSIGNAL)
    finally:
        channel.close()  # now, since freeing this process's memory takes a while
        os._exit(0)


def _variables_from(channel: socket.socket) -> dict[str, str]:
    """Each line has the variables so far. An empty one says that the kernels are restored."""
    received, deadline = b"", time.monotonic() + _RESTORE_SECONDS
    while not received.endswith(b"\n\n"):
        if more := _receive(channel, deadline):
            received += more
        elif ending := _ending_signals():
            _end(-min(ending))
        elif more is None:
            logger.warning("the cache has taken %d s, so the job starts now", _RESTORE_SECONDS)
            break
        else:
            logger.warning("going on without the cache: its process has died")
            return {}
    lines = received.rpartition(b"\n")[0].split(b"\n")
    return dict(json.loads([b"{}", *filter(None, lines)][-1]))


def _receive(channel: socket.socket, deadline: float) -> bytes | None:
    """Returns None at the deadline, or once this process is asked to end."""
    while time.monotonic() < deadline and not _ending_signals():
        if select.select([channel], [], [], 0.05)[0]:
            with contextlib.suppress(OSError):
                return channel.recv(2**16)
            return b""
    return None


def _ending_signals() -> set[signal.Signals]:
    pending = _ENDING & signal.sigpending()
    return {each for each in pending if signal.getsignal(each) != signal.SIG_IGN}


def _start(command: Sequence[str], environment: Mapping[str, str], mask: set[int]) -> int:
    """The job stays in this process's group, so it keeps the terminal, also in a pipeline."""
    parent, libc = os.getpid(), ctypes.CDLL(None)
    if job := os.fork():
        return job
    code = 126
    try:
        libc.prctl(
            _PR_SET_PDEATHSIG, int(signal.SIGKILL)
        )  # which is the one that we cannot pass on
        if os.getppid() == parent:
            for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
                signal.signal(ignored_by_python, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.execvpe(command[0], list(command), environment)
    except OSError as error:
        logger.error("%s: %s", command[0], error.strerror)
        code += isinstance(error, FileNotFoundError)
    finally:
        os._exit(code)


def _wait(job: int, group: "_GroupWitness") -> int:
    """Passes signals on until the job ends. It reaps every child, as PID 1 must."""
    was_told_to_stop = is_stopped = False
    while True:
        number = signal.sigwait(_ALL)
        if number != signal.SIGCHLD:
            was_told_to_stop = number in _STOPPING or (
                was_told_to_stop and number != signal.SIGCONT
            )
            with contextlib.suppress(OSError):
                if not (group.also_got(number) and os.getpgid(job) == os.getpgrp()):
                    os.kill(job, number)
        while (changed := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
            if changed[0] != job:
                continue
            if os.WIFEXITED(changed[1]) or os.WIFSIGNALED(changed[1]):
                return os.waitstatus_to_exitcode(changed[1])
            is_stopped = os.WIFSTOPPED(changed[1])
        if was_told_to_stop and is_stopped:  # a shell knows of Ctrl-Z only when its own child stops
            was_told_to_stop = False
            os.kill(os.getpid(), signal.SIGSTOP)


class _GroupWitness:
    """An idle process that tells a signal to the whole group from one to this process alone.

    The job has had the former already, as from Ctrl-C or torchrun, and takes a second for an order
    to skip its clean-up.
    """

    def __init__(self, nothing: int) -> None:
        reading, self._writing = os.pipe()  # it reads this, and so ends when we do
        self._streams = reading, nothing, nothing
        self._process = self._spawn()

    def also_got(self, number: int) -> bool:
        time.sleep(0.01)  # for a sender that goes through the processes one by one
        _, _, rest = _processes.read(self._process, "status").partition(b"ShdPnd:")
        if not (rest and int(rest.split()[0], 16) >> (number - 1) & 1):
            return False
        witness, self._process = self._process, self._spawn()  # the signal stays pending in it
        os.kill(witness, signal.SIGKILL)
        return True

    def close(self) -> None:
        os.close(self._writing)

    def _spawn(self) -> int:
        streams = [(os.POSIX_SPAWN_DUP2, each, at) for at, each in enumerate(self._streams)]
        others = [(os.POSIX_SPAWN_CLOSE, each) for each in _inherited()]
        with contextlib.suppress(OSError):  # not a fork, which `pkill graph-cache` would reach too
            return os.posix_spawnp("cat", ["cat"], {}, file_actions=[*streams, *others])
        return 0


def _inherited() -> list[int]:
    found = []
    with contextlib.suppress(OSError):
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):
                found += [descriptor] * (descriptor > 2 and os.get_inheritable(descriptor))
    return found


def _let_go_of_streams(nothing: int) -> None:
    """Whoever is at the other end of a pipe then sees the job close it."""
    for descriptor in (0, 1):
        os.dup2(nothing, descriptor)
    for descriptor in _inherited():
        os.close(descriptor)


def _end(code: int) -> NoReturn:
    """A negative code is a signal. PID 1 cannot die of one, and exits as a shell would."""
    if code < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # it would replace the job's core
        with contextlib.suppress(OSError, ValueError):
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-code])
    os._exit(128 - code if code < 0 else code)
