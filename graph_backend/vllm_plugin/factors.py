"""vLLM's own list of what shapes a graph, less what differs from pod to pod."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from graph_backend.cache.key import digest
from graph_backend.settings.schema import ProcessSettings

# Where a pod, its peers and its files are. A data-parallel rank has folders of its own.
_PLACE_VARIABLE = re.compile(
    r".*_(HOST|HOSTNAME|PORT|IP|IPS|DIR|SO_PATH|INCLUDE_PATH)|VLLM_DP_RANK(_LOCAL)?"
)
_PLACE_KEYS = ("ascend_log_path", "runtime_config_path", "refresh")
# vllm-ascend reads these and all that start with VLLM_ASCEND_, and tells vLLM of none.
_ASCEND_VARIABLES = ("COMPILE_CUSTOM_KERNELS", "VLLM_VERSION", "TRITON_ALL_BLOCKS_PARALLEL")
_MODEL = "<the model's location>"
_SHOWN_LENGTH = 24  # a longer text may be a secret


def of_environment() -> dict[str, Any]:
    from vllm import envs

    ours = {source.variable for source in ProcessSettings.sources().values()}
    of_ascend = {
        name: value
        for name, value in os.environ.items()
        if name in _ASCEND_VARIABLES or (name.startswith("VLLM_ASCEND_") and name not in ours)
    }
    found = envs.compile_factors() | of_ascend
    return {name: value for name, value in found.items() if not _PLACE_VARIABLE.fullmatch(name)}


def of_config(vllm_config: Any) -> dict[str, Any]:
    found = dict(vllm_config.compile_factors())
    if isinstance(vllm_config.additional_config, dict):
        found["additional"] = additional(vllm_config)
    speculative = vllm_config.speculative_config
    models = [vllm_config.model_config, speculative and speculative.draft_model_config]
    locations = {str(place) for m in models if m for place in (m.model, m.model_weights) if place}
    return _anywhere(found, locations)  # type: ignore[no-any-return]


def additional(vllm_config: Any) -> dict[str, Any]:
    given = vllm_config.additional_config
    return {key: value for key, value in given.items() if key not in _PLACE_KEYS}


def named(prefix: str, factors: Mapping[str, Any]) -> dict[str, str]:
    """As ingredients of a key, so that `explain` can name the one that has changed."""
    return {name: _shown(name, value) for name, value in _leaves(prefix, factors)}


def _anywhere(value: Any, locations: set[str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _anywhere(each, locations) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_anywhere(each, locations) for each in value]
    if isinstance(value, str) and value.startswith('{\n  "'):  # a transformers config, as JSON
        return _anywhere(json.loads(value), locations)
    return _MODEL if isinstance(value, str) and value in locations else value


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, each in value.items():
            yield from _leaves(f"{name}.{key}", each)
    elif value is not None:
        yield name, value


def _shown(name: str, value: Any) -> str:
    text = json.dumps(value, sort_keys=True, default=repr)
    is_secret = isinstance(value, str) and re.search("KEY|TOKEN|SECRET|PASS", name.upper())
    return digest(text) if is_secret or len(text) > _SHOWN_LENGTH else text
