"""The host's processor, as Linux describes it. It imports no torch."""

import contextlib
import re

# Only features that a compiler uses unasked: flags for errata and power vary within a fleet.
_FEATURE = re.compile(
    "sse|ssse|avx|amx|fma|f16c|bmi|abm|popcnt|movbe|gfni|"
    "asimd|fphp|sve|sme(?!p)|bf16|i8mm|atomics|lrcpc|ilrcpc|fcma|frint|sha3"
)


def features() -> list[str]:
    return sorted(filter(_FEATURE.match, cpuinfo("flags", "Features").split()))


def cpuinfo(*names: str) -> str:
    """Returns the first line of /proc/cpuinfo that starts with one of these names."""
    with contextlib.suppress(FileNotFoundError), open("/proc/cpuinfo") as lines:
        return next((line for line in lines if line.startswith(names)), "")
    return ""
