"""The vLLM plugin. Its two entry points run in every vLLM process, so they import little."""

from importlib import metadata
from pathlib import Path

NAME = "ascend_graph"  # of both entry points, so that VLLM_PLUGINS admits both or neither


def register() -> None:
    """The entry point of the general plugin, which adds graph mode to any platform."""
    from graph_backend.vllm_plugin import hooks

    hooks.install()


def host_platform() -> str | None:
    """The entry point of the CPU platform, which offers itself only where vLLM has no other."""
    import vllm

    from graph_backend.vllm_plugin import compat

    if compat.why_no_own_capture():
        return None
    # A build for a device may run where it sees none, as a cluster's driver does.
    if any(Path(vllm.__file__).parent.glob("_C*.so")):
        return None
    from vllm.platforms import builtin_platform_plugins

    for detect in builtin_platform_plugins.values():
        try:
            if detect():
                return None
        except Exception:
            continue  # as in vLLM: that hardware is absent
    for other in metadata.entry_points(group="vllm.platform_plugins"):
        try:
            if other.name != NAME and other.load()():
                return None
        except Exception:
            return None  # a broken device plugin must not turn into a quiet start on the CPU
    return "graph_backend.vllm_plugin.cpu_platform.platform.CpuPlatform"
