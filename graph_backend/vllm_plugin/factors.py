"""vLLM's compile factors as ingredients of our keys, without what differs from pod to pod."""

import dataclasses
import enum
import functools
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from graph_backend.cache import harmless
from graph_backend.folders.toolchain import SERVICE_VARIABLES, TRITON_VARIABLES
from graph_backend.settings.schema import TOLERANCE_VARIABLE
from graph_backend.vllm_plugin import compat

# vLLM hashes these variables, or their names look like vllm-ascend's. None can reach a graph.
_LEFT_OUT_VARIABLES = {
    "Kubernetes makes them for each Service": SERVICE_VARIABLES,
    "They say where a pod, its peers and its files are": (
        r".*_(HOST|HOSTNAME|PORT|IP|IPS|DIR|SO_PATH|INCLUDE_PATH|CACHE_PATH|CONFIG_ROOT)"
    ),
    "The key has the rank and the device, wherever Ray has placed them": (
        r"VLLM_DP_RANK(_LOCAL)?|VLLM_RAY_\w+|RAY_EXPERIMENTAL_NOSET_\w+"
    ),
    "They choose what is logged and reported": (
        r"VLLM_(LOG_\w+|DISABLE_LOG_LOGO|CONFIGURE_LOGGING|USAGE_SOURCE|PROCESS_NAME_PREFIX)"
        r"|VLLM_ASCEND_(TRACE_RECOMPILES|MODEL_EXECUTE_TIME_OBSERVE)"
    ),
    "It only sizes the KV cache": TOLERANCE_VARIABLE,
    "They say how long to wait": r"VLLM_\w+_TIMEOUT(_S|_SECONDS)?",
    "Only the API server reads them": (
        r"VLLM_(API_KEY|MAX_N_SEQUENCES|ALLOW_RUNTIME_LORA_UPDATING|LORA_RESOLVER_\w+"
        r"|ENABLE_RESPONSES_API_STORE|SYSTEM_START_DATE)"
    ),
    "They concern messages between processes": r"VLLM_(ALLOW_INSECURE_SERIALIZATION|MOONCAKE_\w+)",
    "They label an image, whose code the key has": r"VLLM_(BUILD_\w+|IMAGE_TAG)",
}
_LEFT_OUT_VARIABLE = re.compile("|".join(_LEFT_OUT_VARIABLES.values()))
# Some releases of vLLM hash these settings. None can reach a graph either.
_LEFT_OUT_SETTINGS = {
    "The key has the checkpoint's config and code": "model.revision model.code_revision",
    "Sampling follows the graph": ("model.generation_config model.override_generation_config"),
    "Graphs find the KV cache by a layer's name": "cache.kv_cache_memory_bytes",
    "They concern the meeting of the ranks": (
        "parallel._coord_store_port parallel.distributed_timeout_seconds "
        "parallel.cpu_distributed_timeout_seconds"
    ),
    "They say where a pod's files are": (
        "additional.ascend_log_path additional.runtime_config_path additional.refresh"
    ),
}
_LEFT_OUT_SETTING = {tuple(n.split(".")) for s in _LEFT_OUT_SETTINGS.values() for n in s.split()}
# Fine-tuning changes these in config.json. They count only for a model whose code names them.
SELDOM_READ = ("use_cache", "pad_token_id", "bos_token_id", "eos_token_id")
# vllm-ascend reads these and all that start with VLLM_ASCEND_, and tells vLLM of none.
_ASCEND_VARIABLES = (
    *("COMPILE_CUSTOM_KERNELS", "VLLM_VERSION", "DYNAMIC_EPLB", "EXPERT_MAP_RECORD"),
    *("FLA_USE_FAST_OPS", "VLLM_MINIMAX_M3_DECODE_INDEX_SCORE_KQ"),
)
_MODEL = "<the model's location>"
# Groups of settings, whose keys are the settings' names. Any other dict is a user's own.
_GROUP = re.compile(
    r"env|vllm(\.(?!additional|hf_)\w+)*(\.hf_\w*config(\.(text|vision)_config)?)?"
    r"|vllm\.additional(_config)?(\.(ascend_\w+|eplb|rejection_sampler|rl|quantized_all_reduce"
    r"|xlite_graph|finegrained_tp|scheduler|sparse_kv_offload|kvpp|expert_offload)_config)?"
)


def of_environment() -> dict[str, Any]:
    """Returns the variables that may shape a graph or a kernel."""
    of_ascend = {
        name: value
        for name, value in os.environ.items()
        if name in (*_ASCEND_VARIABLES, *TRITON_VARIABLES) or name.startswith("VLLM_ASCEND_")
    }
    found = compat.environment_factors() | of_ascend
    return {n: value for n, value in found.items() if not _LEFT_OUT_VARIABLE.fullmatch(n)}


def of_config(vllm_config: Any) -> dict[str, Any]:
    """Returns the settings that may shape a graph or a kernel."""
    found = compat.config_factors(vllm_config)
    if not vllm_config.parallel_config.enable_eplb:
        # Nothing reads it then, and its default depends on whether vllm-ascend has patched it yet.
        found["parallel"].pop("eplb_config", None)
    if isinstance(vllm_config.additional_config, dict):
        found["additional"] = vllm_config.additional_config
    models = model_configs(vllm_config)
    locations = {str(place) for m in models for place in (m.model, m.model_weights) if place}
    return _kept(found, "", locations)  # type: ignore[no-any-return]


def additional(vllm_config: Any) -> dict[str, Any]:
    return _kept(vllm_config.additional_config, "additional", set())  # type: ignore[no-any-return]


def model_configs(vllm_config: Any) -> list[Any]:
    """Returns the model's configuration, and the draft model's if there is one."""
    speculative = vllm_config.speculative_config
    draft = speculative and speculative.draft_model_config
    return [vllm_config.model_config, *([draft] if draft else [])]


def named(prefix: str, factors: Mapping[str, Any]) -> dict[str, str]:
    """Flattens factors into ingredients, so that `explain` can name the one that has changed."""
    return {name: _text(value) for name, value in _leaves(prefix, factors)}


def _kept(value: Any, group: str, locations: set[str]) -> Any:
    """Leaves out the settings that cannot reach a graph, and where the model is."""
    if isinstance(value, Mapping):
        kept = (key for key in value if (group, key) not in _LEFT_OUT_SETTING)
        return {key: _kept(value[key], str(key), locations) for key in kept}
    if isinstance(value, list | tuple):
        return [_kept(each, "", locations) for each in value]
    if isinstance(value, str) and value.startswith('{\n  "'):  # a transformers config, as JSON
        config = json.loads(value)
        for part, name in itertools.product((config, config.get("text_config") or {}), SELDOM_READ):
            part.pop(name, None)
        return _kept(config, "", locations)
    return _MODEL if isinstance(value, str) and value in locations else value


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    # Where a user gives the keys, one that is None or empty does not mean what its absence does.
    is_given = name.startswith("vllm.additional") or ".hf_" in name
    if isinstance(value, Mapping) and (value or name.count(".") < 2 or not is_given):
        for key, each in value.items():
            is_name = _GROUP.fullmatch(name) and isinstance(key, str) and key.isidentifier()
            part = key if is_name else harmless.key(key if isinstance(key, str) else f"({key!r})")
            yield from _leaves(f"{name}.{part}", each)
    elif value is not None or is_given:
        yield name, value


def _text(value: Any) -> str:
    if isinstance(value, enum.Enum):
        return f"choice {value.name}"
    text = json.dumps(value, sort_keys=True, default=repr)
    return f"choice {_choices()[text]}" if text in _choices() else text


@functools.cache
def _choices() -> dict[str, str]:
    """Returns the names of the values of vLLM's enumerated settings, by their JSON."""
    from vllm import config
    from vllm.config.utils import normalize_value

    def of(annotation: Any) -> Iterator[tuple[Any, str]]:
        if isinstance(annotation, enum.EnumMeta):
            members: Mapping[str, Any] = annotation.__members__
            named = ((normalize_value(member), name) for name, member in members.items())
            # A member that is a number would lend its name to every setting of that value.
            yield from (each for each in named if isinstance(each[0], tuple))
        for part in get_args(annotation):
            if get_origin(annotation) is not Literal:
                yield from of(part)
            elif isinstance(part, str) and not harmless.is_choice(part):
                yield part, part

    classes = filter(dataclasses.is_dataclass, vars(config).values())
    fields = (field for kind in classes for field in dataclasses.fields(kind))
    return {json.dumps(value): name for field in fields for value, name in of(field.type)}
