"""A YAML file of options."""

from typing import Any

import yaml

from graph_backend._errors import SettingError
from graph_backend.settings import parsing as parse

MAX_CONFIG_BYTES = 2**20


def read(path: object) -> dict[str, Any]:
    """Options from YAML or JSON, named as flags or as keywords."""
    text = parse.text_file("the config file", path, MAX_CONFIG_BYTES)
    try:
        # Every value stays text: YAML 1.1 would read 010 as 8 and a model named `no` as false.
        content = yaml.load(text.replace("\t", "  "), yaml.BaseLoader) or {}
    except (yaml.YAMLError, RecursionError) as error:
        where = getattr(error, "problem_mark", None)
        line = f" at line {where.line + 1}" if where else ""
        raise SettingError(f"the config file {path} is not valid YAML{line}; fix it") from error
    if not isinstance(content, dict):
        raise SettingError(f"the config file {path} must hold lines such as `max-num-seqs: 8`")
    return {
        name.strip("- ").lower().replace("-", "_"): _without_nulls(value)
        for name, value in content.items()
        if value not in _NULLS
    }


_NULLS = ("", "~", "null", "Null", "NULL", "None")


def _without_nulls(value: Any, depth: int = 2) -> Any:
    if not isinstance(value, dict) or not depth:
        return value
    return {k: _without_nulls(v, depth - 1) for k, v in value.items() if v not in _NULLS}
