"""vLLM's compile factors as ingredients of our keys, without what differs from pod to pod."""

import dataclasses
import enum
import functools
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_args, get_origin

from graph_backend.cache import harmless
from graph_backend.folders.toolchain import TRITON_VARIABLES
from graph_backend.settings.schema import ProcessSettings
from graph_backend.vllm_plugin import compat

# Where a pod, its peers and its files are. A data-parallel rank has folders of its own.
_PLACE_VARIABLE = re.compile(
    r".*_(HOST|HOSTNAME|PORT|IP|IPS|DIR|SO_PATH|INCLUDE_PATH)|VLLM_DP_RANK(_LOCAL)?"
)
_PLACE_KEYS = ("ascend_log_path", "runtime_config_path", "refresh")
# vllm-ascend reads these and all that start with VLLM_ASCEND_, and tells vLLM of none.
_ASCEND_VARIABLES = ("COMPILE_CUSTOM_KERNELS", "VLLM_VERSION")
_MODEL = "<the model's location>"
# Groups of settings, whose keys are the settings' names. Any other dict is a user's own.
_GROUP = re.compile(
    r"env|vllm(\.(?!additional|hf_)\w+)*(\.hf_\w*config(\.(text|vision)_config)?)?"
    r"|vllm\.additional(_config)?(\.(ascend_\w+|eplb|rejection_sampler|rl|quantized_all_reduce"
    r"|xlite_graph|finegrained_tp|scheduler|sparse_kv_offload|kvpp|expert_offload)_config)?"
)


def of_environment() -> dict[str, Any]:
    """Returns the variables that may shape a graph or a kernel."""
    ours = {source.variable for source in ProcessSettings.sources().values()}
    of_ascend = {
        name: value
        for name, value in os.environ.items()
        if name in (*_ASCEND_VARIABLES, *TRITON_VARIABLES)
        or (name.startswith("VLLM_ASCEND_") and name not in ours)
    }
    found = compat.environment_factors() | of_ascend
    return {name: value for name, value in found.items() if not _PLACE_VARIABLE.fullmatch(name)}


def of_config(vllm_config: Any) -> dict[str, Any]:
    """Returns the settings that may shape a graph or a kernel."""
    found = compat.config_factors(vllm_config)
    if isinstance(vllm_config.additional_config, dict):
        found["additional"] = additional(vllm_config)
    speculative = vllm_config.speculative_config
    models = [vllm_config.model_config, speculative and speculative.draft_model_config]
    locations = {str(place) for m in models if m for place in (m.model, m.model_weights) if place}
    return _without_locations(found, locations)  # type: ignore[no-any-return]


def additional(vllm_config: Any) -> dict[str, Any]:
    given = vllm_config.additional_config
    return {key: value for key, value in given.items() if key not in _PLACE_KEYS}


def named(prefix: str, factors: Mapping[str, Any]) -> dict[str, str]:
    """Flattens factors into ingredients, so that `explain` can name the one that has changed."""
    return {name: _text(value) for name, value in _leaves(prefix, factors)}


def _without_locations(value: Any, locations: set[str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_locations(each, locations) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_locations(each, locations) for each in value]
    if isinstance(value, str) and value.startswith('{\n  "'):  # a transformers config, as JSON
        return _without_locations(json.loads(value), locations)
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
