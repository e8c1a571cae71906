"""The other processes of this machine, as far as /proc shows them."""

import contextlib
import os


def ids() -> set[str]:
    with contextlib.suppress(OSError):
        return set(filter(str.isdigit, os.listdir("/proc")))
    return set()


def read(process: str | int, name: str) -> bytes:
    """Returns one of a process's files, or nothing if it has ended or is another user's."""
    with contextlib.suppress(OSError), open(f"/proc/{process}/{name}", "rb", buffering=0) as file:
        return file.readall()
    return b""


def environment(process: str) -> dict[str, str]:
    """Returns the variables that a process was started with."""
    pairs = (each.partition("=") for each in os.fsdecode(read(process, "environ")).split("\0"))
    return {name: value for name, is_pair, value in pairs if is_pair}


def any_names(path: object) -> bool:
    """Whether any process was started with this path in a variable."""
    wanted = os.fsencode(str(path))
    return any(wanted in read(process, "environ") for process in ids())
