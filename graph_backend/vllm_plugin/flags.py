"""The flags that an engine was started with. They say what an entry is for, and why one misses."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from graph_backend._errors import summary
from graph_backend._log import logger
from graph_backend.cache import harmless
from graph_backend.vllm_plugin import factors

# The key has these under other names.
_RENAMED = {"kv_cache_dtype", "enable_lora", "method", "graph_batch_sizes"}


def given(engine_args: Any) -> dict[str, str]:
    """Returns the arguments that are not at their defaults, named as ingredients are."""
    try:
        changed = _changed(engine_args, type(engine_args)(model=engine_args.model))
        found = harmless.values(factors.named("vllm", changed))
    except (TypeError, ValueError) as error:  # a program may pass any object
        logger.info("graph mode: entries will not list this start's flags: %s", summary(error))
        return {}
    # Further down, only these two have keys that are settings, and not a user's own text.
    groups = "vllm.additional_config.", "vllm.compilation_config."
    return {n: value for n, value in found.items() if n.count(".") <= 2 or n.startswith(groups)}


def in_key(
    flags: Mapping[str, str], ingredients: Mapping[str, str], vllm_config: Any
) -> dict[str, str]:
    """Returns those that reach the key, as `vllm serve` spells them. The dtype is always there."""
    names = {name.rpartition(".")[2] for name in ingredients} - {"model"} | _RENAMED
    found = {name: value for name, value in flags.items() if name.rpartition(".")[2] in names}
    model = vllm_config.model_config
    found["vllm.dtype"] = str(model.dtype).removeprefix("torch.")
    if model.quantization:
        found["vllm.quantization"] = harmless.value(model.quantization, "vllm.quantization")
    return {_spelled(name): value for name, value in sorted(found.items())}


def _changed(arguments: Any, defaults: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in dataclasses.fields(arguments):
        value, default = (getattr(each, field.name, None) for each in (arguments, defaults))
        if dataclasses.is_dataclass(value) and type(default) is type(value):
            found |= {field.name: inner} if (inner := _changed(value, default)) else {}
        elif dataclasses.is_dataclass(value):
            found[field.name] = vars(value)
        elif value != default:
            found[field.name] = value
    return found


def _spelled(name: str) -> str:
    flag, dot, key = name.removeprefix("vllm.").partition(".")
    return f"--{flag.replace('_', '-')}{dot}{key}"
