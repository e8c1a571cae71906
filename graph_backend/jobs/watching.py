"""Looks out for a process of the job that has another toolchain than the one in our keys.

A launch script may source another CANN, activate another Python or export a compiler's variable.
It is seen well before it has imported torch, and so before it uses or builds any kernel.
"""

import os
import shutil
import threading
import time
from collections.abc import Mapping

from graph_backend import _processes
from graph_backend.folders.kernels import KernelFolders
from graph_backend.folders.toolchain import SEARCH_VARIABLES, TRITON_VARIABLES, Toolchain, is_python

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_SHARE_OF_A_CORE = 0.002
_NEW_FOR_SECONDS = 5


class Watch:
    def __init__(self, folders: KernelFolders, toolchain: Toolchain) -> None:
        self._folders, self._toolchain = folders, toolchain
        self._ours = [os.fsencode(path) for path in folders.variables.values() if path[:1] == "/"]
        self._settled = _processes.ids()  # which are not the job's, or have been looked at
        self._seen: dict[str, tuple[float, bytes]] = {}  # since when, and as what
        self._compared: set[tuple[str | None, ...]] = set()
        self._lock, self._stopped = threading.Lock(), threading.Event()

    def __enter__(self) -> "Watch":
        threading.Thread(target=self._keep_looking, daemon=True).start()
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._stopped.set()

    def look(self) -> None:
        with self._lock:
            alive, now = _processes.ids(), time.monotonic()
            self._settled &= alive
            self._seen = {one: self._seen.get(one, (now, b"")) for one in alive - self._settled}
            for process, (since, before) in self._seen.items():
                given = _processes.read(process, "environ")
                is_ours = any(path in given for path in self._ours)
                name = os.fsdecode(_processes.read(process, "cmdline").partition(b"\0")[0])
                if is_ours and given + os.fsencode(name) != before and not self._stopped.is_set():
                    self._seen[process] = since, given + os.fsencode(name)
                    self._look_at(process, name)
                # A new process may yet become another program, and a shell may at any time.
                if now - since > _NEW_FOR_SECONDS and not (is_ours and name.endswith("sh")):
                    self._settled.add(process)

    def _keep_looking(self) -> None:
        pause = _SHORTEST_PAUSE
        while not self._stopped.wait(pause):
            started = time.thread_time()
            self.look()
            pause = (time.thread_time() - started) / _SHARE_OF_A_CORE
            pause = min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)

    def _look_at(self, process: str, name: str) -> None:
        if not (environment := _processes.environment(process)):
            return
        if is_python(name):
            self._compare(environment, _interpreter(process, name, environment))
        else:  # such as a compiler, which shows a variable that its Python has set for itself
            own = self._toolchain.environment
            kept = {name: value for name, value in own.items() if name not in TRITON_VARIABLES}
            self._compare(kept | _among(environment, *TRITON_VARIABLES), None)

    def _compare(self, environment: Mapping[str, str], python: str | None) -> None:
        inputs = (python, *map(environment.get, (*SEARCH_VARIABLES, *TRITON_VARIABLES)))
        if inputs not in self._compared:
            self._compared.add(inputs)
            # Without our folders, or the programs that are asked would count as the job's.
            others = {n: v for n, v in environment.items() if os.fsencode(v) not in self._ours}
            other = self._toolchain.elsewhere(others, python)
            if other.can_compile:
                self._folders.leave_if_changed(other, is_starting=python is not None)


def _interpreter(process: str, name: str, environment: Mapping[str, str]) -> str:
    """It goes by the name, since a virtual environment's Python is only a link to another."""
    if "/" not in name:
        return shutil.which(name, path=environment.get("PATH")) or name
    return os.path.join(os.path.realpath(f"/proc/{process}/cwd"), name)


def _among(environment: Mapping[str, str], *names: str) -> dict[str, str]:
    return {name: environment[name] for name in names if name in environment}
