"""Declares the settings: each one's type, default, parser, and the ways in which users give it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from graph_backend._versions import CANN_HOME
from graph_backend.compilers.registry import COMPILER_NAMES
from graph_backend.settings import parsing as parse

GROUP = "torchair_graph_config"
TOLERANCE_VARIABLE = "VLLM_ASCEND_KV_CACHE_MEGABYTES_FLOATING_TOLERANCE"
_DEFAULT_MAX_NUM_SEQS = 8


@dataclass(frozen=True)
class Source:
    """How users give one setting. An option overrides a key, and a key overrides a variable."""

    parser: Callable[[str, Any], Any]  # from the name as the user spelled it, and the value
    option: bool = False  # whether its own name is a keyword, a flag and a line of a config file
    keys: tuple[str, ...] = ()  # in additional_config; a dot leads into a nested dict
    variable: str | None = None
    flag: tuple[str, str] | None = None  # placeholder and help, for the commands that load a model


def _option(parser: Callable[[str, Any], Any], placeholder: str, help: str, *keys: str) -> Source:
    return Source(parser, option=True, keys=keys, flag=(placeholder, help))


def _compiler(name: str, value: object) -> str:
    return parse.choice(name, value, COMPILER_NAMES)


def _torchair_mode(name: str, value: object) -> str | None:
    return parse.choice(name, value, ("max-autotune", "reduce-overhead")) if value else None


class Schema(BaseModel):
    """Holds values that are already parsed: `sources.py` runs each field's parser."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def sources(cls) -> dict[str, Source]:
        return {
            name: source
            for name, field in cls.model_fields.items()
            for source in field.metadata
            if isinstance(source, Source)
        }


class Settings(Schema):
    """The settings of one deployment. Where one is None, the model and the device decide."""

    # The model and its KV cache.
    model: Annotated[
        str, _option(parse.model, "NAME", "A name on the Hugging Face hub, or a folder.")
    ] = ""
    revision: Annotated[
        str | None, _option(parse.text, "NAME", "A branch, tag or commit on the hub.")
    ] = None
    max_num_batched_tokens: Annotated[
        int | None,
        _option(
            parse.token_count,
            "N",
            "Tokens in one prefill pass. Default: 512 on a CPU, 2048 on an NPU.",
        ),
    ] = None
    max_num_seqs: Annotated[
        int | None,
        _option(
            parse.integer, "N", "Sequences in one step. Default: the largest batch size, or 8."
        ),
    ] = None
    max_model_len: Annotated[
        int | None,
        _option(parse.length, "N", "Tokens in a prompt and its reply. Default: the model's limit."),
    ] = None
    dtype: Annotated[str, _option(parse.dtype, "DTYPE", "auto, float32, bfloat16 or float16.")] = (
        "auto"
    )
    block_size: Annotated[
        int | None,
        _option(parse.integer, "N", "Tokens in a KV block. Default: 16 on a CPU, 128 on an NPU."),
    ] = None
    device: Annotated[str, _option(parse.device, "DEVICE", "auto, cpu, npu or npu:<index>.")] = (
        "auto"
    )
    gpu_memory_utilization: Annotated[
        float, _option(parse.fraction, "SHARE", "The share of memory to use. Default: 0.9.")
    ] = 0.9
    kv_cache_memory_bytes: Annotated[
        int | None, _option(parse.size, "SIZE", "The exact size of the KV cache.")
    ] = None
    kv_budget: Annotated[
        int | None,
        _option(
            parse.size,
            "SIZE",
            "Stands in for the measured free memory, to warm for another device.",
        ),
    ] = None
    reuse_kv_size: Annotated[
        bool, Source(parse.switch, keys=(f"{GROUP}.use_cached_kv_cache_bytes",))
    ] = True

    # Which graphs are built, and how.
    enable_graph_mode: Annotated[
        bool | None, Source(parse.switch, keys=("enable_graph_mode", f"{GROUP}.enabled"))
    ] = None
    enforce_eager: Annotated[bool, Source(parse.switch, option=True)] = False
    graph_mode_by_default: bool = True  # set by the entry point: ModelRunner is eager unless asked
    batch_sizes: Annotated[
        tuple[int, ...] | None,
        _option(
            parse.batch_sizes,
            "1,2,4",
            "The sizes that get a graph. Default: powers of two.",
            *("graph_batch_sizes", "torchair_graph_batch_sizes", f"{GROUP}.graph_batch_sizes"),
        ),
    ] = None
    double_batch_sizes: Annotated[
        bool,
        Source(
            parse.switch,
            keys=("torchair_graph_batch_sizes_init", f"{GROUP}.graph_batch_sizes_init"),
        ),
    ] = False
    max_graphs: Annotated[int, Source(parse.integer)] = 16  # an option of torch.compile alone
    compiler: Annotated[
        str, _option(_compiler, "NAME", f"One of {', '.join(COMPILER_NAMES)}.", "graph_compiler")
    ] = "auto"
    mode: Annotated[str | None, Source(_torchair_mode, keys=(f"{GROUP}.mode",))] = None
    enable_view_optimize: Annotated[
        bool | None, Source(parse.switch, keys=(f"{GROUP}.enable_view_optimize",))
    ] = None
    enable_frozen_parameter: Annotated[
        bool | None, Source(parse.switch, keys=(f"{GROUP}.enable_frozen_parameter",))
    ] = None
    captured_by_engine: bool = False  # set for vllm-ascend, whose ACL graphs ours run inside

    # The cache.
    cache_dir: Annotated[
        Path, Source(parse.path, option=True, keys=("graph_cache_dir",), variable="GRAPH_CACHE_DIR")
    ]
    use_cache: Annotated[
        bool, Source(parse.switch, keys=("use_cached_npu_graph", f"{GROUP}.use_cached_graph"))
    ] = True
    must_store: bool = False  # set by `warm`, whose only result is what it stores
    no_compile: Annotated[
        bool,
        Source(
            parse.switch, option=True, keys=("graph_no_compile",), variable="GRAPH_CACHE_NO_COMPILE"
        ),
    ] = False

    @property
    def graph_mode(self) -> bool:
        if self.enable_graph_mode is None:
            return self.graph_mode_by_default and not self.enforce_eager
        return self.enable_graph_mode

    @property
    def compiler_options(self) -> dict[str, Any]:
        if self.captured_by_engine:
            return {"captured_by_engine": True}
        names = {"mode", "enable_view_optimize", "enable_frozen_parameter"}
        return self.model_dump(include=names, exclude_none=True)

    def buckets(self, world_size: int = 1) -> tuple[int, ...]:
        """Returns the batch sizes that get a graph. The last is the most sequences in one step."""
        sizes = self.batch_sizes
        largest = self.max_num_seqs or (sizes[-1] if sizes else _DEFAULT_MAX_NUM_SEQS)
        if not sizes:
            first = max(4, world_size) if self.double_batch_sizes else 1
            sizes = tuple(first << power for power in range(largest.bit_length()))
        return (*(size for size in sizes if size < largest), largest)


def _variable(parser: Callable[[str, Any], Any], name: str) -> Source:
    return Source(parser, variable=name)


def _not_off(name: str, value: str) -> bool:
    return value.lower() not in ("0", "false", "no", "off")


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 16)  # a C++ job takes up to 1 GB


class ProcessSettings(Schema):
    """The settings that only a variable gives.

    Each is read where it is used, so that a bad one stops nothing else.
    """

    kv_tolerance_mib: Annotated[float, _variable(parse.number, TOLERANCE_VARIABLE)] = 64
    readonly_dirs: Annotated[
        tuple[Path, ...], _variable(parse.paths, "GRAPH_CACHE_READONLY_DIRS")
    ] = ()
    remote: Annotated[str | None, _variable(parse.text, "GRAPH_CACHE_REMOTE")] = None
    push: Annotated[bool, _variable(parse.switch, "GRAPH_CACHE_PUSH")] = False
    remote_timeout: Annotated[
        float | None, _variable(parse.number, "GRAPH_CACHE_REMOTE_TIMEOUT")
    ] = None
    signing_key: Annotated[
        bytes | None, _variable(lambda _, key: os.fsencode(key), "GRAPH_CACHE_SIGNING_KEY")
    ] = None
    max_cache_size: Annotated[int | None, _variable(parse.size, "GRAPH_CACHE_MAX_SIZE")] = None
    torchair_cache_home: Annotated[Path | None, _variable(parse.path, "TORCHAIR_CACHE_HOME")] = None
    use_modelscope: Annotated[bool, _variable(parse.switch, "VLLM_USE_MODELSCOPE")] = False

    max_jobs: Annotated[int, _variable(parse.integer, "MAX_JOBS")] = Field(default_factory=_cores)
    cxx_compiler: Annotated[str | None, _variable(parse.text, "CXX_COMPILER")] = None
    cxx: Annotated[str | None, _variable(parse.text, "CXX")] = None
    # Other programs share this name and give it levels.
    verbose: Annotated[bool, _variable(_not_off, "VERBOSE")] = False

    use_vendor_kernels: Annotated[bool, _variable(parse.switch, "COMPILE_CUSTOM_KERNELS")] = True
    # As in vllm-ascend, where 1 is for quantised weights only.
    nz_level: Annotated[
        int, _variable(lambda name, n: parse.integer(name, n, minimum=0), "VLLM_ASCEND_ENABLE_NZ")
    ] = 2
    chip: Annotated[str | None, _variable(parse.text, "SOC_VERSION")] = None
    cann_home: Annotated[Path, _variable(parse.path, "ASCEND_HOME_PATH")] = CANN_HOME
    log_misses: Annotated[bool, _variable(parse.switch, "VLLM_ASCEND_TRACE_RECOMPILES")] = False
    log_step_times: Annotated[
        bool, _variable(parse.switch, "VLLM_ASCEND_MODEL_EXECUTE_TIME_OBSERVE")
    ] = False
