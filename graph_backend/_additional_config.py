"""Our keys in an engine's `additional_config`, in every spelling that users have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from graph_backend import _parsing as parse
from graph_backend._errors import SettingError
from graph_backend._log import warn_once
from graph_backend.config import COMPILERS

GROUP = "torchair_graph_config"
_Parser = Callable[[str, Any], Any]


def _sizes_or_none(name: str, value: Any) -> tuple[int, ...] | None:
    # vllm-ascend's default is an empty list, and scripts spell it out.
    return None if value in ([], (), "", "[]") else parse.batch_sizes(name, value)


_FIELDS: dict[str, tuple[_Parser, tuple[str, ...]]] = {
    "enabled": (parse.switch, ("enable_graph_mode", f"{GROUP}.enabled")),
    "use_cache": (parse.switch, ("use_cached_npu_graph", f"{GROUP}.use_cached_graph")),
    "reuse_kv_size": (parse.switch, (f"{GROUP}.use_cached_kv_cache_bytes",)),
    "batch_sizes": (
        _sizes_or_none,
        ("graph_batch_sizes", "torchair_graph_batch_sizes", f"{GROUP}.graph_batch_sizes"),
    ),
    "double_batch_sizes": (
        parse.switch,
        ("torchair_graph_batch_sizes_init", f"{GROUP}.graph_batch_sizes_init"),
    ),
    "cache_dir": (lambda name, value: value, ("graph_cache_dir",)),
    "compiler": (lambda name, value: parse.choice(name, value, COMPILERS), ("graph_compiler",)),
    "no_compile": (parse.switch, ("graph_no_compile",)),
}
_COMPILER_OPTIONS: dict[str, _Parser] = {
    f"{GROUP}.mode": lambda name, value: (
        parse.choice(name, value, ("max-autotune", "reduce-overhead")) if value else None
    ),
    f"{GROUP}.enable_view_optimize": parse.switch,
    f"{GROUP}.enable_frozen_parameter": parse.switch,
}
_WITHOUT_EFFECT = tuple(
    f"{GROUP}.enable_{name}"
    for name in ("multistream_mla", "multistream_moe", "kv_nz", "super_kernel")
)
_NAMES = (
    *(name for _, names in _FIELDS.values() for name in names),
    *_COMPILER_OPTIONS,
    *_WITHOUT_EFFECT,
    GROUP,
)


@dataclass(frozen=True)
class GraphSettings:
    """None leaves the choice to an option, a variable or the default."""

    enabled: bool | None = None
    use_cache: bool = True
    reuse_kv_size: bool = True
    batch_sizes: tuple[int, ...] | None = None
    double_batch_sizes: bool = False
    cache_dir: Any = None
    compiler: str | None = None
    no_compile: bool | None = None
    compiler_options: Mapping[str, Any] = field(default_factory=dict)

    def buckets(self, max_num_seqs: int, world_size: int = 1) -> tuple[int, ...]:
        if self.batch_sizes:
            return (*(size for size in self.batch_sizes if size < max_num_seqs), max_num_seqs)
        first = max(4, world_size) if self.double_batch_sizes else 1
        doubled = (first << power for power in range(max_num_seqs.bit_length()))
        return (*(size for size in doubled if size < max_num_seqs), max_num_seqs)

    def refuse_eager(self, enforce_eager: bool) -> None:
        if self.enabled and enforce_eager:
            raise SettingError("enable_graph_mode and enforce_eager are both on; turn one off")


def split(additional_config: object) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our keys, and everyone else's."""
    ours: dict[str, Any] = {}
    others: dict[str, Any] = {}
    given = {} if additional_config is None else additional_config
    for key, value in parse.mapping("additional_config", given).items():
        name = key.strip().lower().replace("-", "_")
        if name in _NAMES:
            ours[name] = value
            continue
        others[key] = value
        # Only a warning: it may be another plugin's key after all.
        if near := parse.nearest(name, _NAMES, cutoff=0.85):
            warn_once(f"additional_config has the unknown key {key!r}; did you mean {near!r}?")
    return ours, others


def read(ours: Mapping[str, Any]) -> GraphSettings:
    given = dict(ours)
    group = parse.mapping(GROUP, given.pop(GROUP, None) or {})
    given |= {f"{GROUP}.{key.strip().lower()}": value for key, value in group.items()}
    given = {name: value for name, value in given.items() if value is not None}
    parse.refuse_unknown("setting", given, _NAMES)
    for name in _WITHOUT_EFFECT:
        if parse.switch(name, given.get(name, False)):
            warn_once(f"{name} has no effect here: it belonged to vllm-ascend's own model copies")
    fields = {}
    for attribute, (parser, names) in _FIELDS.items():
        values = {name: parser(name, given[name]) for name in names if name in given}
        if (value := agreed(values)) is not None:
            fields[attribute] = value
    if fields.get("batch_sizes") and fields.get("double_batch_sizes"):
        raise SettingError("graph_batch_sizes and graph_batch_sizes_init are both set; keep one")
    options = {
        name.removeprefix(f"{GROUP}."): value
        for name, parser in _COMPILER_OPTIONS.items()
        if name in given and (value := parser(name, given[name])) is not None
    }
    return GraphSettings(**fields, compiler_options=options)


def agreed(spellings: Mapping[str, Any]) -> Any:
    """The one value that several spellings of a setting have, or None."""
    given = {name: value for name, value in spellings.items() if value is not None}
    first = next(iter(given.values()), None)
    if any(value != first for value in given.values()):
        listed = " but ".join(f"{name} is {value}" for name, value in given.items())
        raise SettingError(f"{listed}; they are one setting, so keep one")
    return first
