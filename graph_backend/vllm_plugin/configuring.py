"""Takes our keys out of vLLM's configuration before its platform sees them, and acts on them."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import psutil

from graph_backend._errors import SettingError
from graph_backend._log import logger, warn_once
from graph_backend.settings import Settings, additional_config, load

WORKERS = "graph_backend.vllm_plugin.workers."
_CARRIED = "ascend_graph"
_THE_DEFAULT = "leave out graph_compiler: the default, auto, caches vllm-ascend's own graphs"


def carried(holder: Any) -> dict[str, Any]:
    """The user's `keys`, what was decided from them, and from `warm`, `look_only` and `kv_budget`.

    They travel to the workers on a part of the configuration that vLLM neither hashes nor copies.
    """
    found: dict[str, Any] = vars(getattr(holder, "observability_config", holder)).get(_CARRIED, {})
    return found


def carry(holder: Any, **values: Any) -> None:
    """On vLLM's configuration, or on the arguments that it will be made from."""
    target = getattr(holder, "observability_config", holder)
    setattr(target, _CARRIED, carried(holder) | values)


def settings_of(vllm_config: Any, device: str) -> Settings:
    """Our keys, and those of vLLM's own settings that we have too."""
    ours = carried(vllm_config)
    return load(
        {
            "additional_config": ours["keys"],
            "model": label(vllm_config.model_config.model),
            "enforce_eager": device != "npu" and bool(vllm_config.model_config.enforce_eager),
            "max_num_seqs": vllm_config.scheduler_config.max_num_seqs,
            "kv_cache_memory_bytes": vllm_config.cache_config.kv_cache_memory_bytes or None,
            "kv_budget": ours.get("kv_budget"),
            "must_store": ours.get("look_only") is False,
            "captured_by_engine": device == "npu",
        }
    )


def label(model: object) -> str:
    return os.path.abspath(str(model)) if os.path.isdir(str(model)) else str(model)


def captures(vllm_config: Any, device: str) -> bool:
    """Whether the graphs are ours, and not the engine's own."""
    if device != "npu":
        return True
    is_chosen = settings_of(vllm_config, device).compiler != "auto"
    return is_chosen and not vllm_config.model_config.enforce_eager


def batch_sizes(vllm_config: Any) -> tuple[int, ...]:
    """Those whose decode steps get a graph."""
    return tuple(carried(vllm_config)["sizes"])


def has_taken_keys(vllm_config: Any) -> bool:
    return "keys" in carried(vllm_config)


@contextlib.contextmanager
def around_platform(vllm_config: Any, device: str, *, is_last: bool) -> Iterator[None]:
    """Around each of the platform's changes to the configuration."""
    # vLLM asks again of copies, such as a draft model's, for which all is decided.
    is_new = _take_keys(vllm_config) and "sizes" not in carried(vllm_config)
    if is_new:
        _before_platform(vllm_config, device)
    yield
    if is_new and is_last:
        _after_platform(vllm_config, device)


def log_as_vllm_does() -> None:
    from vllm.logger import init_logger

    if not logger.handlers:
        logger.parent = init_logger("vllm.ascend_graph")


def inspecting(engine_args: Any, device: str) -> contextlib.AbstractContextManager[None]:
    given = engine_args.additional_config
    if device != "npu" or not isinstance(given, dict):
        return contextlib.nullcontext()
    ours, _ = additional_config.split(given)
    if not additional_config.values(ours).get("enable_graph_mode"):
        return contextlib.nullcontext()
    from graph_backend.cache.folder_store import FolderStore
    from graph_backend.vllm_plugin.engine_cache import inspection

    log_as_vllm_does()
    look_only = carried(engine_args).get("look_only")
    settings = load({"additional_config": ours, "must_store": look_only is False})
    if not settings.use_cache:
        return contextlib.nullcontext()
    store = FolderStore.of(settings, writable=not look_only)
    return inspection.cached(store, label(engine_args.model))


def _take_keys(vllm_config: Any) -> bool:
    """Whether graph mode is on."""
    if isinstance(vllm_config.additional_config, dict):
        ours, others = additional_config.split(vllm_config.additional_config)
        if ours:
            vllm_config.additional_config = others
        if additional_config.values(ours).get("enable_graph_mode"):
            carry(vllm_config, keys=ours, user_sizes=_users_sizes(vllm_config))
    return has_taken_keys(vllm_config) and vllm_config.model_config is not None


def _users_sizes(vllm_config: Any) -> list[int]:
    compilation = vllm_config.compilation_config
    given = compilation.decode_cudagraph_capture_request_sizes
    return sorted(set(given or compilation.cudagraph_capture_sizes or ()))


def _before_platform(vllm_config: Any, device: str) -> None:
    from vllm.config import CompilationMode, CUDAGraphMode

    settings = settings_of(vllm_config, device)  # a bad value fails here, and not in a worker
    if not captures(vllm_config, device):
        return
    _refuse_unsupported(vllm_config, settings, device)
    vllm_config.compilation_config.mode = CompilationMode.NONE
    if device == "npu":  # the platform pads each decode step to a size, and captures it whole
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY


def _refuse_unsupported(vllm_config: Any, settings: Settings, device: str) -> None:
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    on_npu = device == "npu"
    features = {
        f"the device {device!r}": device not in ("cpu", "npu"),
        "GE graphs, which cannot run inside ACL graphs": on_npu and settings.compiler == "torchair",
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
    from graph_backend.vllm_plugin import metrics

    log_as_vllm_does()
    parallel = vllm_config.parallel_config
    if not parallel.worker_cls.startswith(WORKERS):
        parallel.worker_cls = WORKERS + parallel.worker_cls.replace(".", ":")
    sizes = _choose_sizes(vllm_config, device)
    carry(
        vllm_config,
        sizes=sizes,
        metrics=metrics.publish(sizes, parallel.world_size * parallel.data_parallel_size),
        started=psutil.Process().create_time(),
    )


def _choose_sizes(vllm_config: Any, device: str) -> tuple[int, ...]:
    """Those of our keys, or else the user's, or else the default: on an NPU, the engine's."""
    from vllm.config import CUDAGraphMode

    from graph_backend.vllm_plugin import compat

    compilation, settings = vllm_config.compilation_config, settings_of(vllm_config, device)
    ours = settings.buckets(vllm_config.parallel_config.tensor_parallel_size)
    is_given = settings.batch_sizes or settings.double_batch_sizes
    users = carried(vllm_config)["user_sizes"]
    if is_given and users and users != list(ours):
        warn_once(f"graph_batch_sizes gives the decode sizes {list(ours)}, in place of {users}")
    if device != "npu":
        return ours if is_given else tuple(size for size in users if size <= ours[-1]) or ours
    if vllm_config.model_config.enforce_eager or compilation.cudagraph_mode == CUDAGraphMode.NONE:
        cause = "enforce_eager" if vllm_config.model_config.enforce_eager else "cudagraph_mode NONE"
        logger.info(f"graph mode: with {cause} there are no graphs; kernels are still cached")
        return ()
    if is_given:
        compat.set_decode_sizes(vllm_config, list(ours))
    return tuple(compilation.decode_cudagraph_capture_request_sizes or ())
