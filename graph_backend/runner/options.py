"""The runner's options, checked before anything is loaded. Imports no torch."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from graph_backend import _additional_config
from graph_backend import _parsing as parse
from graph_backend._errors import SettingError
from graph_backend.config import COMPILERS, GraphConfig, kv_tolerance_bytes

MAX_CONFIG_BYTES = 2**20
_DTYPES = {
    "auto": "auto",
    **dict.fromkeys(("float32", "float", "fp32"), "float32"),
    **dict.fromkeys(("bfloat16", "bf16"), "bfloat16"),
    **dict.fromkeys(("float16", "half", "fp16"), "float16"),
}


def _dtype(name: str, value: object) -> str:
    return _DTYPES[parse.choice(name, str(value).removeprefix("torch."), _DTYPES)]


def _device(name: str, value: object) -> str:
    text = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu|npu(:[0-9]{1,3})?", text):
        raise SettingError(f"{name} is {value!r}; it must be auto, cpu, npu or npu:<index>")
    return text


def _length(name: str, value: object) -> int:
    """vLLM's spelling: 8k is 8000 and 8K is 8192."""
    is_short = isinstance(value, str) and re.fullmatch(r"[0-9.]+[kKmM]", value.strip())
    return parse.integer(name, parse.size(name, value) if is_short else value, minimum=2)


def _model(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise SettingError(f"{name} is {value!r}; it must be a hub name or a folder")
    return str(value)


PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "model": _model,
    "additional_config": parse.mapping,
    "batch_sizes": parse.batch_sizes,
    "max_num_seqs": parse.integer,
    "max_model_len": _length,
    "dtype": _dtype,
    "block_size": parse.integer,
    "device": _device,
    "compiler": lambda name, value: parse.choice(name, value, COMPILERS),
    "gpu_memory_utilization": parse.fraction,
    "kv_cache_memory_bytes": parse.size,
    "kv_budget": parse.size,
    "cache_dir": lambda name, value: value,
    "enforce_eager": parse.switch,
    "no_compile": parse.switch,
}


@dataclass(frozen=True)
class RunnerOptions:
    """`graphs` is None in eager mode. Other Nones are decided by the model and the device."""

    model: str
    graphs: GraphConfig | None
    batch_sizes: tuple[int, ...]
    reuse_kv_size: bool
    kv_tolerance: int
    max_model_len: int | None = None
    dtype: str = "auto"
    block_size: int | None = None
    device: str = "auto"
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    kv_budget: int | None = None

    @property
    def max_num_seqs(self) -> int:
        return self.batch_sizes[-1]

    @classmethod
    def create(cls, given: Mapping[str, Any], *, graphs_by_default: bool) -> "RunnerOptions":
        values = parsed(given)
        ours, _ = _additional_config.split(values.pop("additional_config", None))
        settings = _additional_config.read(ours)
        sizes = values.pop("batch_sizes", None)
        max_num_seqs = values.pop("max_num_seqs", sizes[-1] if sizes else 8)
        settings = dataclasses.replace(settings, batch_sizes=sizes or settings.batch_sizes)
        settings.refuse_eager(is_eager := values.pop("enforce_eager", False))
        graphs = GraphConfig.create(
            values.pop("cache_dir", settings.cache_dir),
            values.pop("compiler", settings.compiler),
            use_cache=settings.use_cache,
            no_compile=values.pop("no_compile", settings.no_compile),
            compiler_options=settings.compiler_options,
        )
        is_on = graphs_by_default if settings.enabled is None else settings.enabled
        return cls(
            graphs=graphs if is_on and not is_eager else None,
            batch_sizes=settings.buckets(max_num_seqs),
            reuse_kv_size=settings.reuse_kv_size,
            kv_tolerance=kv_tolerance_bytes(),
            **values,
        )


def parsed(given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a user gave, over those of the file that `config` names."""
    values = {name: value for name, value in given.items() if value is not None}
    if "config" in values:
        values = read_config(values.pop("config")) | values
    parse.refuse_unknown("option", values, PARSERS)
    values = {name: PARSERS[name](name, value) for name, value in values.items()}
    if "model" not in values:
        raise SettingError("no model was given; pass --model, or put `model` in --config")
    if "kv_budget" in values and "kv_cache_memory_bytes" in values:
        raise SettingError("kv_budget and kv_cache_memory_bytes are both set; keep one")
    return values


def read_config(path: object) -> dict[str, Any]:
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
