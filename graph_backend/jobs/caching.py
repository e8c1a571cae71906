"""The process beside the job: it restores kernels, and publishes new ones until the job ends."""

import contextlib
import ctypes
import json
import os
import select
import socket
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from graph_backend._errors import CacheError
from graph_backend._gc import without_garbage_collection
from graph_backend.folders.toolchain import Toolchain, pythons_of

_PUBLISHES_EVERY_SECONDS = 10
_RETRIES_REMOTE_AFTER_SECONDS = 300
_M_MMAP_THRESHOLD, _M_ARENA_MAX = -3, -8
_CHANGE_THE_USER = ("gosu", "su", "su-exec", "sudo", "runuser", "setpriv")


def serve(
    channel: socket.socket,
    command: Sequence[str],
    environment: Mapping[str, str],
    cache_dir: str | None,
) -> None:
    """Sends the job's variables over `channel`, and gets its exit code back."""
    started = time.perf_counter()
    _return_freed_memory()
    if os.path.basename(command[0]) in _CHANGE_THE_USER:
        raise CacheError(
            f"another user cannot use our folders; put {command[0]} before graph-cache"
        )
    toolchain = Toolchain(environment, pythons_of(command, environment))
    asking = threading.Thread(target=toolchain.prepare)
    asking.start()  # the programs answer while the cache is being imported
    with without_garbage_collection():
        from graph_backend.folders.kernels import MANAGED, KernelFolders, kept_by_run, sets
        from graph_backend.jobs import choosing
        from graph_backend.jobs.report import Report
        from graph_backend.jobs.watching import Watch

    cache = choosing.cache(cache_dir)
    specs, left_alone = choosing.folders(environment)
    # The remote's client is imported before the wait for the programs.
    if not (any(cache.remote()) or cache.local):
        specs = []  # the job's own folders then serve it better
    asking.join()
    with contextlib.closing(KernelFolders(cache, toolchain)) as folders:

        def send_variables(end: bytes = b"") -> None:
            kinds = ",".join([*kept_by_run(environment), *folders.folders])
            line = json.dumps(folders.variables | {MANAGED: kinds}).encode()
            channel.sendall(line + b"\n" + end, socket.MSG_NOSIGNAL)

        folders.open(sets(cache, toolchain, specs), Path.cwd())
        report, watch = Report(folders), Watch(folders, toolchain)
        try:
            send_variables()
            folders.restore()
            report.start(time.perf_counter() - started, left_alone)
            send_variables(end=b"\n")
        except ConnectionError:  # the job has been cancelled, or has ended before the restore did
            return
        with watch:
            retried = time.monotonic()
            while not select.select([channel], [], [], _PUBLISHES_EVERY_SECONDS)[0]:
                if time.monotonic() - retried > _RETRIES_REMOTE_AFTER_SECONDS:
                    retried = time.monotonic()
                    cache.retry_remote()
                watch.look()
                report.published(folders.publish())
        report.published(folders.publish(has_ended=_exit_code(channel) == 0))


def _return_freed_memory() -> None:
    """glibc would keep each thread's buffers from a restore for as long as the job runs."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**19)
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def _exit_code(channel: socket.socket) -> int | None:
    """Returns None if the job's parent was killed."""
    with contextlib.suppress(OSError, ValueError):
        return int(channel.recv(16))
    return None
