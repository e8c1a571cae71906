"""Translation to and from vLLM. These entry points run in every vLLM process: keep them light."""

from importlib import metadata

NAME = "ascend_graph"  # of both entry points, so that VLLM_PLUGINS admits both or neither


def register() -> None:
    """The general plugin."""
    from graph_backend.vllm_plugin import configuring

    configuring.install()


def host_platform() -> str | None:
    """The platform plugin, which steps in only where vLLM has no other."""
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
