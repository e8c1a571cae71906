"""Takes our keys out of vLLM's configuration before its platform sees them, and acts on them."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import psutil

from graph_backend._errors import SettingError
from graph_backend._log import logger, warn_once
from graph_backend.compilers import registry
from graph_backend.settings import Settings, additional_config, load
from graph_backend.vllm_plugin import NAME, compat

WORKERS = "graph_backend.vllm_plugin.workers."
KERNEL_WORKERS = "graph_backend.vllm_plugin.kernel_workers."
# The flags of the arguments from which a configuration is being made.
_flags = contextvars.ContextVar[dict[str, str] | None]("flags", default=None)
_THE_DEFAULT = "leave out graph_compiler: the default, auto, caches vllm-ascend's own graphs"


@dataclass(frozen=True)
class WarmOptions:
    """What `warm` and `explain` ask of a start. The defaults are those of any other start."""

    check_only: bool = False
    must_store: bool = False
    kv_budget: int | None = None


@dataclass
class GraphModeConfig:
    """The user's keys, and what was decided from them.

    It travels to the workers on `observability_config`, which vLLM neither hashes nor copies.
    """

    keys: dict[str, Any]
    vllm_sizes: list[int]  # the capture sizes that the user gave to vLLM itself
    flags: dict[str, str] = field(default_factory=dict)  # those that are not at their default
    warm: WarmOptions = WarmOptions()
    caches_graphs: bool = True  # otherwise only kernels, since this vLLM is untested
    own_capture: bool = False  # whether the graphs are ours, and not vllm-ascend's
    batch_sizes: tuple[int, ...] = ()
    metrics_folder: str = ""
    start_time: float = 0.0  # of the process that made the configuration; set last


def config_of(vllm_config: Any) -> GraphModeConfig:
    config: GraphModeConfig | None = getattr(vllm_config.observability_config, NAME, None)
    if config is None:
        raise SettingError("the graph worker needs enable_graph_mode; unset worker_cls")
    return config


def settings_of(vllm_config: Any, device: str) -> Settings:
    """Returns the settings that our keys give, with those that vLLM has under its own names."""
    config = config_of(vllm_config)
    if not config.caches_graphs:
        return load({"additional_config": config.keys})
    return load(
        {
            "additional_config": config.keys,
            "model": _label(vllm_config.model_config.model),
            "enforce_eager": device != "npu" and bool(vllm_config.model_config.enforce_eager),
            "max_num_seqs": vllm_config.scheduler_config.max_num_seqs,
            "kv_cache_memory_bytes": vllm_config.cache_config.kv_cache_memory_bytes or None,
            "kv_budget": config.warm.kv_budget,
            "must_store": config.warm.must_store,
            "captured_by_engine": device == "npu",
        }
    )


def log_as_vllm_does() -> None:
    from vllm.logger import init_logger

    if not logger.handlers:
        logger.parent = init_logger("vllm.ascend_graph")


@contextlib.contextmanager
def around_arguments(engine_args: Any, device: str) -> Iterator[None]:
    """Surrounds the making of a configuration from arguments whose switch is on."""
    from graph_backend.vllm_plugin import flags

    token = _flags.set(flags.given(engine_args))
    try:
        with _caching_model_inspection(engine_args, device):
            yield
    finally:
        _flags.reset(token)


def _caching_model_inspection(
    engine_args: Any, device: str
) -> contextlib.AbstractContextManager[None]:
    """vLLM inspects the model's class while it makes its configuration, before any worker."""
    if device != "npu" or not isinstance(engine_args.additional_config, dict):
        return contextlib.nullcontext()
    from graph_backend.cache.layered import Cache
    from graph_backend.folders.restoring import Folders
    from graph_backend.vllm_plugin.engine_cache import inspection

    log_as_vllm_does()
    ours, _ = additional_config.split(engine_args.additional_config)
    warm = getattr(engine_args, NAME, WarmOptions())
    settings = load({"additional_config": ours, "must_store": warm.must_store})
    if not settings.use_cache:
        return contextlib.nullcontext()
    cache = Cache.of(settings, writable=not warm.check_only)
    return inspection.cached(Folders(cache), _label(engine_args.model))


@contextlib.contextmanager
def around_platform(vllm_config: Any, device: str, *, is_last: bool) -> Iterator[None]:
    """Surrounds each of the platform's changes to a configuration whose switch is on."""
    _take_keys(vllm_config)
    config = getattr(vllm_config.observability_config, NAME, None)
    # vLLM asks again of copies, such as a draft model's, for which all is decided.
    is_new = config and not config.start_time and vllm_config.model_config is not None
    if not is_new:
        yield
    elif not config_of(vllm_config).caches_graphs:
        yield
        if is_last:
            _keep_to_kernels(vllm_config, device)
    else:
        _before_platform(vllm_config, device)
        with _choosing_sizes(vllm_config, device) if is_last else contextlib.nullcontext():
            yield
        if is_last:
            _after_platform(vllm_config, device)


def _label(model: object) -> str:
    return os.path.abspath(str(model)) if os.path.isdir(str(model)) else str(model)


def _take_keys(vllm_config: Any) -> None:
    if not isinstance(vllm_config.additional_config, dict):
        return
    ours, others = additional_config.split(vllm_config.additional_config)
    if ours:
        vllm_config.additional_config = others
    if additional_config.values(ours).get("enable_graph_mode"):
        config = GraphModeConfig(
            ours, [], _flags.get() or {}, caches_graphs=not compat.why_untested()
        )
        if config.caches_graphs:
            all_sizes = vllm_config.compilation_config.cudagraph_capture_sizes or ()
            config.vllm_sizes = sorted(set(compat.decode_sizes(vllm_config) or all_sizes))
        setattr(vllm_config.observability_config, NAME, config)


def _keep_to_kernels(vllm_config: Any, device: str) -> None:
    """Kernels have the toolchain's key, which needs no knowledge of this vLLM."""
    reason = compat.why_untested()
    if settings_of(vllm_config, device).no_compile:
        raise SettingError(f"graph_no_compile cannot be kept to: {reason}")
    log_as_vllm_does()
    warn_once(
        "ascend-graph caches this engine's kernels, and leaves its graphs, batch sizes and "
        f"KV-cache size alone: {reason}"
    )
    _extend_worker(vllm_config, KERNEL_WORKERS)


def _extend_worker(vllm_config: Any, module: str) -> None:
    parallel = vllm_config.parallel_config
    if not parallel.worker_cls.startswith(module):
        parallel.worker_cls = module + parallel.worker_cls.replace(".", ":")
    config_of(vllm_config).start_time = psutil.Process().create_time()


def _uses_own_capture(vllm_config: Any, device: str) -> bool:
    is_chosen = (compiler := settings_of(vllm_config, device).compiler) != "auto"
    if is_chosen and (reason := compat.why_no_own_capture()):
        warn_once(f"caching vllm-ascend's graphs, and building none with {compiler!r}: {reason}")
        return False
    return device != "npu" or (is_chosen and not vllm_config.model_config.enforce_eager)


def _before_platform(vllm_config: Any, device: str) -> None:
    from vllm.config import CompilationMode, CUDAGraphMode

    log_as_vllm_does()
    settings = settings_of(vllm_config, device)  # a bad value fails here, and not in a worker
    if not _uses_own_capture(vllm_config, device):
        return
    _refuse_unsupported(vllm_config, settings, device)
    vllm_config.compilation_config.mode = CompilationMode.NONE
    if device == "npu":  # the platform pads each decode step to a size, and captures it whole
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY


def _refuse_unsupported(vllm_config: Any, settings: Settings, device: str) -> None:
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    on_npu = device == "npu"
    builds_ge = on_npu and registry.COMPILERS[settings.compiler].npu_graph == "GE"
    features = {
        f"the device {device!r}": device not in ("cpu", "npu"),
        "GE graphs, which cannot run inside ACL graphs": builds_ge,
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
        "speculative decoding": vllm_config.speculative_config,
        "LoRA": vllm_config.lora_config,
        "multimodal or embedded inputs": model.supports_multimodal_inputs
        or model.enable_prompt_embeds,
        "models that do not generate text": model.runner_type != "generate",
        "encoder-decoder or hybrid models": model.is_encoder_decoder or model.is_hybrid,
        # vllm-ascend's experts call collectives themselves, for which a rank that hits never comes.
        "experts on several ranks": on_npu and model.is_moe and parallel.world_size > 1,
        # With no request its output is zeros, so a graph could not be checked.
        "MLA": on_npu and model.use_mla,
    }
    for feature, is_used in features.items():
        if is_used and on_npu:
            cause = f"graph_compiler {settings.compiler!r} does not support {feature}"
            raise SettingError(f"{cause}; {_THE_DEFAULT}")
        if is_used:
            raise SettingError(f"graph mode does not support {feature}; turn one of them off")


def _after_platform(vllm_config: Any, device: str) -> None:
    from graph_backend.vllm_plugin import metrics  # `warm` imports us where vLLM may be absent

    config = config_of(vllm_config)
    config.own_capture = _uses_own_capture(vllm_config, device)
    config.metrics_folder = metrics.serve()
    _extend_worker(vllm_config, WORKERS)


@contextlib.contextmanager
def _choosing_sizes(vllm_config: Any, device: str) -> Iterator[None]:
    """Our keys win over vLLM's capture sizes. On an NPU, the default is the engine's choice."""
    from vllm.config import CUDAGraphMode

    config, settings = config_of(vllm_config), settings_of(vllm_config, device)
    ours = settings.buckets(vllm_config.parallel_config.tensor_parallel_size)
    is_given, users = settings.batch_sizes or settings.double_batch_sizes, config.vllm_sizes
    if is_given and users and users != list(ours):
        warn_once(f"graph_batch_sizes gives the decode sizes {list(ours)}, in place of {users}")
    if device != "npu":
        yield
        fitting = tuple(size for size in users if size <= ours[-1])
        config.batch_sizes = ours if is_given else fitting or ours
        return
    with compat.with_decode_sizes(vllm_config, ours) if is_given else contextlib.nullcontext():
        yield
    is_eager = vllm_config.model_config.enforce_eager
    if is_eager or vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE:
        cause = "enforce_eager" if is_eager else "cudagraph_mode NONE"
        logger.info(f"graph mode: with {cause} there are no graphs; kernels are still cached")
    else:
        config.batch_sizes = compat.decode_sizes(vllm_config)
