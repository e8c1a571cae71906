"""Graph settings. The only module that reads our environment variables, and it reads at use."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from graph_backend import _parsing as parse
from graph_backend._errors import SettingError

COMPILERS = ("auto", "inductor", "fx", "torchair", "npugraph_ex")
TOLERANCE_VARIABLE = "VLLM_ASCEND_KV_CACHE_MEGABYTES_FLOATING_TOLERANCE"


def variable(name: str) -> str | None:
    """A variable that is set but empty counts as unset."""
    return os.environ.get(name, "").strip() or None


def _switch(name: str, default: bool = False) -> bool:
    return parse.switch(name, variable(name) or default)


def cache_root(explicit: object = None) -> Path:
    if (chosen := variable("GRAPH_CACHE_DIR") if explicit is None else explicit) is not None:
        root = parse.path("the cache folder", chosen)
    elif torchair_home := variable("TORCHAIR_CACHE_HOME"):
        root = parse.path("TORCHAIR_CACHE_HOME", torchair_home) / "ascend_graph"
    else:
        root = platformdirs.user_cache_path("ascend-graph")
    root = root.absolute()
    if os.path.exists(root) and not os.path.isdir(root):
        raise SettingError(f"the cache folder {root} is a file; choose a folder")
    return root


def readonly_roots() -> list[Path]:
    listed = (variable("GRAPH_CACHE_READONLY_DIRS") or "").replace(",", os.pathsep)
    names = filter(None, map(str.strip, listed.split(os.pathsep)))
    return [parse.path("a read-only cache", name).absolute() for name in names]


def remote_url() -> str | None:
    return variable("GRAPH_CACHE_REMOTE")


def remote_timeout(*, patient: bool = False) -> float:
    name = "GRAPH_CACHE_REMOTE_TIMEOUT"
    return parse.number(name, variable(name) or (300 if patient else 10))


def signing_key() -> bytes | None:
    key = variable("GRAPH_CACHE_SIGNING_KEY")
    return os.fsencode(key) if key else None


def max_cache_size() -> int | None:
    limit = variable("GRAPH_CACHE_MAX_SIZE")
    return parse.size("GRAPH_CACHE_MAX_SIZE", limit) if limit else None


def kv_tolerance_bytes() -> int:
    return int(parse.number(TOLERANCE_VARIABLE, variable(TOLERANCE_VARIABLE) or 64) * 2**20)


def max_jobs() -> int:
    if jobs := variable("MAX_JOBS"):
        return parse.integer("MAX_JOBS", jobs)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 16)  # a C++ job takes up to 1 GB


def cxx_candidates() -> tuple[str, ...]:
    chosen = variable("CXX_COMPILER") or variable("CXX")
    return (chosen,) if chosen else ("g++", "c++", "clang++")


def verbose_compiler() -> bool:
    # Other programs share this name and give it levels, so anything but "off" counts.
    return (variable("VERBOSE") or "0").lower() not in ("0", "false", "no", "off")


def use_vendor_kernels() -> bool:
    return _switch("COMPILE_CUSTOM_KERNELS", default=True)


def engine_variables() -> dict[str, str]:
    """Those of vllm-ascend's that change its graph, wherever it reads them."""
    names = (
        *("USE_OPTIMIZED_MODEL", "VLLM_VERSION", "VLLM_ASCEND_ENABLE_DBO", "MOE_ALL2ALL_BUFFER"),
        *("VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE", "VLLM_ENABLE_FUSED_EXPERTS_ALLGATHER_EP"),
    )
    return {name: value for name in names if (value := variable(name))}


def vllm_plugins() -> list[str] | None:
    """As vLLM reads it: an empty value allows nothing, and spaces are part of a name."""
    allowed = os.environ.get("VLLM_PLUGINS")
    return None if allowed is None else allowed.split(",")


def chip() -> str | None:
    return variable("SOC_VERSION")


def trace_recompiles() -> bool:
    return _switch("VLLM_ASCEND_TRACE_RECOMPILES")


def observe_steps() -> bool:
    return _switch("VLLM_ASCEND_MODEL_EXECUTE_TIME_OBSERVE")


@dataclass(frozen=True)
class GraphConfig:
    """How graphs are built and where they are kept."""

    cache_dir: Path
    compiler: str = "auto"
    use_cache: bool = True
    no_compile: bool = False
    compiler_options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def create(
        cls,
        cache_dir: object = None,
        compiler: object = None,
        *,
        use_cache: bool = True,
        no_compile: object = None,
        compiler_options: Mapping[str, Any] | None = None,
    ) -> "GraphConfig":
        """From what a user gave; None takes the variable or the default."""
        return cls(
            cache_dir=cache_root(cache_dir),
            compiler=parse.choice("compiler", "auto" if compiler is None else compiler, COMPILERS),
            use_cache=use_cache,
            no_compile=(
                _switch("GRAPH_CACHE_NO_COMPILE")
                if no_compile is None
                else parse.switch("no_compile", no_compile)
            ),
            compiler_options=compiler_options or {},
        )
