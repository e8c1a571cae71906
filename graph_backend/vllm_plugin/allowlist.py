"""VLLM_PLUGINS is one allowlist for every kind of plugin, and drops the others without a word."""

import os
from importlib import metadata

from graph_backend.vllm_plugin import NAME


def problem() -> tuple[str, str] | None:
    """Returns the cause and the fix, if the list leaves out our plugin or one of vllm-ascend."""
    if "VLLM_PLUGINS" not in os.environ:
        return None
    # As vLLM reads it: an empty value allows nothing, and spaces are part of a name.
    allowed = os.environ["VLLM_PLUGINS"].split(",")
    needed = [NAME] + [
        entry.name
        for group in ("vllm.platform_plugins", "vllm.general_plugins")
        for entry in metadata.entry_points(group=group)
        if entry.module.partition(".")[0] == "vllm_ascend"
    ]
    if not (missing := [name for name in needed if name not in allowed]):
        return None
    corrected = ",".join(dict.fromkeys(filter(None, map(str.strip, [*allowed, *missing]))))
    return (
        f"VLLM_PLUGINS leaves out {', '.join(missing)}",
        f"unset it, or set VLLM_PLUGINS={corrected}",
    )
