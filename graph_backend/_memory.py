"""How much memory the KV cache may take."""

import contextlib
from pathlib import Path

import psutil

_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
    ),
)


def host_budget(utilization: float, cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """A share of the memory that is free now, within the container's limit."""
    free = psutil.virtual_memory().available
    for limit, used, details, reclaimable in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):  # no such limit
            counters = dict(line.split() for line in (cgroup / details).read_text().splitlines())
            taken = int((cgroup / used).read_text()) - int(counters[reclaimable])
            free = min(free, int((cgroup / limit).read_text()) - taken)
    return int(max(free, 0) * utilization)
