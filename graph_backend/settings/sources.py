"""Gathering settings from where users give them. The one reader of our variables."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs

from graph_backend._errors import SettingError
from graph_backend._log import warn_once
from graph_backend.settings import additional_config, config_file
from graph_backend.settings import parsing as parse
from graph_backend.settings.schema import ProcessSettings, Settings

OPTIONS = (
    *(name for name, source in Settings.sources().items() if source.option),
    "additional_config",
)


def load(given: Mapping[str, Any]) -> Settings:
    """`given` holds settings by name, and perhaps `additional_config`. A None is not given."""
    options = {name: value for name, value in given.items() if value is not None}
    ours, _ = additional_config.split(options.pop("additional_config", None))
    values = additional_config.values(ours) | options
    values["cache_dir"] = cache_root(values.get("cache_dir"))
    spellings = {}
    for name, source in Settings.sources().items():
        if name not in values and source.variable and (text := _variable(source.variable)):
            values[name], spellings[name] = text, source.variable
    settings = Settings.create(values, spellings)
    largest = settings.buckets()[-1]
    if dropped := [size for size in settings.batch_sizes or () if size > largest]:
        warn_once(
            f"the batch sizes {dropped} get no graph, since max_num_seqs is {largest}; "
            "raise it, or leave them out"
        )
    return settings


def parse_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that describe a deployment, over those of the file that `config` names."""
    options = {name: value for name, value in given.items() if value is not None}
    if "config" in options:
        options = config_file.read(options.pop("config")) | options
    parse.refuse_unknown("option", options, OPTIONS)
    parsers = {name: source.parser for name, source in Settings.sources().items()}
    parsers["additional_config"] = parse.mapping
    options = {name: parsers[name](name, value) for name, value in options.items()}
    if "model" not in options:
        raise SettingError("no model was given; pass --model, or put `model` in --config")
    return options


def from_variable(name: str) -> Any:
    """The present value of one field of `ProcessSettings`."""
    variable = str(ProcessSettings.sources()[name].variable)
    values = {name: text} if (text := _variable(variable)) else {}
    return getattr(ProcessSettings.create(values, {name: variable}), name)


def cache_root(given: object = None) -> Path:
    if given is None:
        given = _variable(str(Settings.sources()["cache_dir"].variable))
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
    """One that is set but empty counts as unset."""
    return os.environ.get(name, "").strip() or None
