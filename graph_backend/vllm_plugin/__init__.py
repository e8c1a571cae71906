"""Translation to and from vLLM. These entry points run in every vLLM process: keep them light."""

from importlib import metadata
from pathlib import Path

NAME = "ascend_graph"  # of both entry points, so that VLLM_PLUGINS admits both or neither


def register() -> None:
    """The general plugin."""
    from graph_backend.vllm_plugin import hooks

    hooks.install()


def host_platform() -> str | None:
    """The platform plugin, which steps in only where vLLM has no other."""
    import vllm

    from graph_backend.vllm_plugin import switch

    if switch.why_not_served(getattr(vllm, "__version__", "")):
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
