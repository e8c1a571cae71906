"""Hooks into vLLM's making of its configuration. They are installed on any release of vLLM.

The rest of the plugin is imported only once the switch is on and there is something to cache.
"""

import functools
import inspect
import sys
from typing import Any

from graph_backend._errors import SettingError
from graph_backend._log import warn_once
from graph_backend.vllm_plugin import NAME, compat, switch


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
    if engine_args and not (compat.why_untested() or _why_idle(platform.device_type)):
        _wrap_arguments(engine_args, platform)


def _wrap_platform(platform: Any, hook: str, *, is_last: bool) -> None:
    original = getattr(platform, hook, None)
    if original is None or inspect.isfunction(inspect.getattr_static(platform, hook)):
        return  # this release lacks it, or calls it on an instance

    @functools.wraps(original)
    def wrapped(cls: type, vllm_config: Any, *given: Any, **more: Any) -> Any:
        if not _is_served(vllm_config, platform.device_type):
            _step_aside(vllm_config, platform.device_type)
            return original(vllm_config, *given, **more)
        from graph_backend.vllm_plugin import configuring

        with configuring.around_platform(vllm_config, platform.device_type, is_last=is_last):
            return original(vllm_config, *given, **more)

    setattr(platform, hook, classmethod(wrapped))


def _wrap_arguments(arguments_class: Any, platform: Any) -> None:
    original = arguments_class.create_engine_config

    @functools.wraps(original)
    def create_engine_config(engine_args: Any, *given: Any, **more: Any) -> Any:
        if not switch.is_on(engine_args.additional_config):
            return original(engine_args, *given, **more)
        from graph_backend.vllm_plugin import configuring

        with configuring.around_arguments(engine_args, platform.device_type):
            return original(engine_args, *given, **more)

    arguments_class.create_engine_config = create_engine_config


def _why_idle(device: str) -> str | None:
    """Says why the switch can do nothing for this engine."""
    if device != "npu":  # only our own graphs could be cached
        return compat.why_no_own_capture()
    return compat.why_untested() if compat.has_own_graph_mode() else None


def _is_served(vllm_config: Any, device: str) -> bool:
    if switch.is_on(getattr(vllm_config, "additional_config", None)):
        return not _why_idle(device)
    # An earlier hook may have taken the switch out.
    return hasattr(getattr(vllm_config, "observability_config", None), NAME)


def _step_aside(vllm_config: Any, device: str) -> None:
    """Leaves the configuration so that the engine starts as it would without us."""
    given = getattr(vllm_config, "additional_config", None)
    if is_on := switch.is_on(given):
        reason = _why_idle(device)
        if switch.forbids_compiling(given):
            raise SettingError(f"graph_no_compile cannot be kept to: {reason}")
        warn_once(f"ascend-graph leaves this engine as it is, and caches nothing: {reason}")
    else:
        switch.warn_if_misspelled(given)
    must_hide = compat.refuses_unknown_keys() if device == "npu" else is_on
    if (
        must_hide
        and isinstance(given, dict)
        and (others := switch.without_our_keys(given)) != given
    ):
        vllm_config.additional_config = others
