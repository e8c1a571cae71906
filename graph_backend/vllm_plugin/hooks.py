"""Where the plugin steps into vLLM's making of its configuration, on any release of vLLM.

The rest of the plugin is imported only once the switch is on and the release is one that it serves.
"""

import functools
import inspect
import sys
from typing import Any

from graph_backend import _versions
from graph_backend._errors import SettingError
from graph_backend._log import warn_once
from graph_backend.vllm_plugin import switch

# vllm-ascend, which has its vLLM's number, read some of our keys itself before the first of these.
# From the second, it refuses the keys that it does not know.
_VENDOR_DROPPED_KEYS, _VENDOR_REFUSES_KEYS = (0, 13), (0, 27)
_CONFIGURING = f"{__package__}.configuring"


def install() -> None:
    from vllm.platforms import current_platform

    platform = type(current_platform)
    if vars(platform).get("_ascend_graph_wrapped"):
        return
    platform._ascend_graph_wrapped = True
    # vLLM calls the first before it fills in its own defaults, and the second afterwards.
    _wrap_platform(platform, "apply_config_platform_defaults", is_last=False)
    _wrap_platform(platform, "check_and_update_config", is_last=True)
    # A process that has not imported it, such as a worker, makes no configuration from arguments.
    engine_args = getattr(sys.modules.get("vllm.engine.arg_utils"), "EngineArgs", None)
    if engine_args and not switch.why_not_served(_vllm_version()):
        _wrap_arguments(engine_args, platform)


def _wrap_platform(platform: Any, hook: str, *, is_last: bool) -> None:
    original = getattr(platform, hook, None)
    if original is None or inspect.isfunction(inspect.getattr_static(platform, hook)):
        return  # this release lacks it, or calls it on an instance

    @functools.wraps(original)
    def wrapped(cls: type, vllm_config: Any, *given: Any, **more: Any) -> Any:
        if not _is_served(vllm_config, platform.device_type):
            return original(vllm_config, *given, **more)
        from graph_backend.vllm_plugin import configuring

        with configuring.around_platform(vllm_config, platform.device_type, is_last=is_last):
            return original(vllm_config, *given, **more)

    setattr(platform, hook, classmethod(wrapped))


def _wrap_arguments(arguments_class: Any, platform: Any) -> None:
    create = arguments_class.create_engine_config

    @functools.wraps(create)
    def create_engine_config(engine_args: Any, *given: Any, **more: Any) -> Any:
        if not switch.is_on(engine_args.additional_config):
            return create(engine_args, *given, **more)
        from graph_backend.vllm_plugin import configuring

        with configuring.inspecting(engine_args, platform.device_type):
            vllm_config = create(engine_args, *given, **more)
        if configuring.carried(vllm_config):
            configuring.carry(vllm_config, **configuring.carried(engine_args))
        return vllm_config

    arguments_class.create_engine_config = create_engine_config


def _is_served(vllm_config: Any, device: str) -> bool:
    """Where not, this leaves the configuration so that the engine starts as it would without us."""
    given, version = getattr(vllm_config, "additional_config", None), _vllm_version()
    release = _versions.release(version)
    if not switch.is_on(given):
        if _CONFIGURING in sys.modules and sys.modules[_CONFIGURING].has_taken_keys(vllm_config):
            return True
        switch.warn_if_misspelled(given)
        hides_keys = device == "npu" and release >= _VENDOR_REFUSES_KEYS
    elif reason := switch.why_not_served(version):
        if switch.forbids_compiling(given):
            raise SettingError(f"graph_no_compile cannot be kept to: {reason}")
        warn_once(f"ascend-graph leaves this engine as it is, and caches nothing: {reason}")
        hides_keys = device != "npu" or release >= _VENDOR_DROPPED_KEYS
    else:
        return True
    if (
        hides_keys
        and isinstance(given, dict)
        and (others := switch.without_our_keys(given)) != given
    ):
        vllm_config.additional_config = others
    return False


def _vllm_version() -> str:
    return str(getattr(sys.modules["vllm"], "__version__", "an unknown release"))
