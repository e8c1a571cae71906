"""Gathers settings from where users give them. No other module reads our variables."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs

from graph_backend._errors import SettingError
from graph_backend._log import warn_once
from graph_backend.settings import additional_config
from graph_backend.settings import parsing as parse
from graph_backend.settings.schema import ProcessSettings, Settings

_SOURCES, _PROCESS_SOURCES = Settings.sources(), ProcessSettings.sources()
OPTIONS = (*(name for name, source in _SOURCES.items() if source.option), "additional_config")


def load(given: Mapping[str, Any]) -> Settings:
    """Returns the settings from `given`, then its `additional_config`, then our variables.

    `given` holds settings by name. One that is None counts as not given.
    """
    options = {name: value for name, value in given.items() if value is not None}
    ours, _ = additional_config.split(options.pop("additional_config", None))
    values = additional_config.values(ours) | options
    values["cache_dir"] = cache_root(values.get("cache_dir"))
    for name, source in _SOURCES.items():
        if name in values:
            values[name] = source.parser(name, values[name])
        elif source.variable and (text := _variable(source.variable)):
            values[name] = source.parser(source.variable, text)
    settings = Settings(**values)
    if settings.enable_graph_mode and settings.enforce_eager:
        raise SettingError("enable_graph_mode and enforce_eager are both on; turn one off")
    if settings.kv_budget is not None and settings.kv_cache_memory_bytes is not None:
        raise SettingError("kv_budget and kv_cache_memory_bytes are both set; keep one")
    largest = settings.buckets()[-1]
    if dropped := [size for size in settings.batch_sizes or () if size > largest]:
        warn_once(
            f"the batch sizes {dropped} get no graph, since max_num_seqs is {largest}; "
            "raise it, or leave them out"
        )
    return settings


def parse_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Parses a deployment's options. They override those of the file that `config` names."""
    options = {name: value for name, value in given.items() if value is not None}
    if "config" in options:
        from graph_backend.settings import config_file  # a start without one does not import yaml

        options = config_file.read(options.pop("config")) | options
    parse.refuse_unknown("option", options, OPTIONS)
    parsers = {name: source.parser for name, source in _SOURCES.items()}
    parsers["additional_config"] = parse.mapping
    options = {name: parsers[name](name, value) for name, value in options.items()}
    if "model" not in options:
        raise SettingError("no model was given; pass --model, or put `model` in --config")
    return options


def from_variable(name: str) -> Any:
    """Returns the present value of one field of `ProcessSettings`."""
    source = _PROCESS_SOURCES[name]
    if source.variable and (text := _variable(source.variable)):
        return source.parser(source.variable, text)
    return ProcessSettings.model_fields[name].get_default(call_default_factory=True)


def cache_root(given: object = None) -> Path:
    """Returns the cache's folder as an absolute path. It need not exist."""
    if given is None:
        given = _variable(str(_SOURCES["cache_dir"].variable))
    if given is not None:
        root = parse.path("the cache folder", given)
    elif torchair_home := from_variable("torchair_cache_home"):
        root = torchair_home / "ascend_graph"
    else:
        root = platformdirs.user_cache_path("ascend-graph")
    root = root.absolute()
    # Another user's file, as in /tmp, must not stop a start: the store warns of it.
    is_file = os.path.exists(root) and not os.path.isdir(root)
    if is_file and root.lstat().st_uid in (os.geteuid(), 0):
        raise SettingError(f"the cache folder {root} is a file; choose a folder")
    return root


def _variable(name: str) -> str | None:
    """A variable that is set but empty counts as unset."""
    return os.environ.get(name, "").strip() or None
