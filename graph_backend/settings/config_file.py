"""Reads the YAML file of options that `--config` names."""

from typing import Any

import yaml

from graph_backend._errors import SettingError
from graph_backend.settings import additional_config, text_file

MAX_CONFIG_BYTES = 2**20


def read(path: object) -> dict[str, Any]:
    """Returns the options in a YAML or JSON file, which may name them as flags or as keywords."""
    text = text_file.read("the config file", path, MAX_CONFIG_BYTES)
    text = text.replace("\t", "  ")
    try:
        # Our values stay text: YAML 1.1 would read 010 as 8 and a model named `no` as false.
        content = yaml.load(text, yaml.BaseLoader) or {}
        others = _others_keys(text) if isinstance(content, dict) else {}
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        where = getattr(error, "problem_mark", None)
        line = f" at line {where.line + 1}" if where else ""
        raise SettingError(f"the config file {path} is not valid YAML{line}; fix it") from error
    if not isinstance(content, dict):
        raise SettingError(f"the config file {path} must hold lines such as `max-num-seqs: 8`")
    options = {_option(name): value for name, value in _without_nulls(content).items()}
    if isinstance(options.get("additional_config"), dict):
        options["additional_config"] |= others
    return options


def _others_keys(text: str) -> dict[str, Any]:
    """Returns other plugins' keys in `additional_config`, with the types that vLLM would read."""
    loader, others = yaml.SafeLoader(text), {}
    root = loader.get_single_node()
    for name, node in root.value if root else ():
        if _option(name.value) == "additional_config" and isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                if not additional_config.our_key(key.value):
                    others[key.value] = loader.construct_object(value, deep=True)
    return others


def _option(name: str) -> str:
    return name.strip("- ").lower().replace("-", "_")


_NULLS = ("", "~", "null", "Null", "NULL", "None")


def _without_nulls(value: Any, depth: int = 3) -> Any:
    if not isinstance(value, dict) or not depth:
        return value
    return {k: _without_nulls(v, depth - 1) for k, v in value.items() if v not in _NULLS}
