"""Reads our keys from an engine's `additional_config`, in every spelling that users have."""

from collections.abc import Mapping
from typing import Any

from graph_backend._errors import SettingError
from graph_backend._log import warn_once
from graph_backend.settings import parsing as parse
from graph_backend.settings.schema import GROUP, Settings

_WITHOUT_EFFECT = tuple(
    f"{GROUP}.enable_{name}"
    for name in ("multistream_mla", "multistream_moe", "kv_nz", "super_kernel")
)
KEYS = (
    *(key for source in Settings.sources().values() for key in source.keys),
    *_WITHOUT_EFFECT,
    GROUP,
)


def our_key(key: str) -> str | None:
    """Returns our spelling of a key, or None if it is someone else's."""
    name = key.strip().lower().replace("-", "_")
    return name if name in KEYS else None


def split(additional_config: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns our keys, and everyone else's."""
    ours: dict[str, Any] = {}
    others: dict[str, Any] = {}
    given = {} if additional_config is None else additional_config
    for key, value in parse.mapping("additional_config", given).items():
        if name := our_key(key):
            ours[name] = value
            continue
        others[key] = value
        # Only a warning: it may be another plugin's key after all.
        if near := parse.nearest(key.strip().replace("-", "_"), KEYS, cutoff=0.85):
            warn_once(f"additional_config has the unknown key {key!r}; did you mean {near!r}?")
    return ours, others


def values(ours: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that our keys give, by their names in the schema."""
    given = _flattened(ours)
    parse.refuse_unknown("setting", given, KEYS)
    for key in _WITHOUT_EFFECT:
        if parse.switch(key, given.get(key, False)):
            warn_once(f"{key} has no effect here: it belonged to vllm-ascend's own model copies")
    found = {}
    for name, source in Settings.sources().items():
        spellings = {key: source.parser(key, given[key]) for key in source.keys if key in given}
        if spellings:
            found[name] = _agreed(spellings)
    if found.get("batch_sizes") and found.get("double_batch_sizes"):
        raise SettingError("graph_batch_sizes and graph_batch_sizes_init are both set; keep one")
    return found


def _flattened(ours: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(ours)
    group = parse.mapping(GROUP, given.pop(GROUP, None) or {})
    given |= {f"{GROUP}.{key.strip().lower()}": value for key, value in group.items()}
    return {key: value for key, value in given.items() if not _is_unset(key, value)}


def _is_unset(key: str, value: object) -> bool:
    # vllm-ascend's default for the batch sizes is an empty list, and scripts spell it out.
    return value is None or (key.endswith("batch_sizes") and value in ([], (), "", "[]"))


def _agreed(spellings: Mapping[str, Any]) -> Any:
    """Returns the value of a setting whose spellings agree, and raises if they do not."""
    first = next(iter(spellings.values()))
    if any(value != first for value in spellings.values()):
        listed = " but ".join(f"{key} is {value}" for key, value in spellings.items())
        raise SettingError(f"{listed}; they are one setting, so keep one")
    return first
