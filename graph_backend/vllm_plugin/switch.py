"""Finds the switch, `enable_graph_mode`, without the settings' schema: every vLLM start does so."""

import contextlib
import difflib
from collections.abc import Mapping
from typing import Any

from graph_backend._errors import SettingError
from graph_backend._log import warn_once

_SWITCH, _GROUP = "enable_graph_mode", "torchair_graph_config"
# The schema has these too, but importing it takes pydantic.
KEYS = (
    *(_SWITCH, _GROUP, "graph_batch_sizes", "graph_compiler", "graph_cache_dir"),
    *("torchair_graph_batch_sizes", "torchair_graph_batch_sizes_init"),
    *("use_cached_npu_graph", "graph_no_compile"),
)
_OFF = ("none", "0", "false", "no", "off")


def is_on(additional_config: object) -> bool:
    """A value that is neither on nor off counts as on, so that parsing it names the mistake."""
    given = _by_our_spelling(additional_config)
    group = given.get(_GROUP)
    if isinstance(group, str):
        from graph_backend.settings import parsing

        with contextlib.suppress(SettingError):
            group = parsing.mapping(_GROUP, group)
    values = (
        given.get(_SWITCH),
        given.get(f"{_GROUP}.enabled"),
        _by_our_spelling(group).get("enabled"),
    )
    return any(str(value).strip().lower() not in _OFF for value in values)


def warn_if_misspelled(additional_config: object) -> None:
    for key in _by_our_spelling(additional_config):
        if key != _SWITCH and difflib.get_close_matches(key, [_SWITCH], cutoff=0.85):
            warn_once(f"additional_config has the unknown key {key!r}; did you mean {_SWITCH!r}?")


def without_our_keys(additional_config: Mapping[Any, Any]) -> dict[Any, Any]:
    return {
        key: value
        for key, value in additional_config.items()
        if _our_spelling(key).partition(".")[0] not in KEYS
    }


def forbids_compiling(additional_config: object) -> bool:
    from graph_backend.settings import load

    given = _by_our_spelling(additional_config).get("graph_no_compile")
    return load({"additional_config": {"graph_no_compile": given}}).no_compile


def _by_our_spelling(given: object) -> dict[str, Any]:
    items = given.items() if isinstance(given, Mapping) else ()
    return {_our_spelling(key): value for key, value in items}


def _our_spelling(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")
