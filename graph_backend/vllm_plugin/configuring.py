"""Takes our keys out of vLLM's configuration before its platform sees them, and acts on them."""

import functools
from typing import Any

from graph_backend import _versions
from graph_backend._errors import SettingError
from graph_backend._log import warn_once
from graph_backend.settings import (
    Settings,
    additional_config,
    load,
)

# Our keys travel to the workers in a dict that nothing reads while vLLM's own compiler is off.
CARRIED = "ascend_graph"
WORKERS = "graph_backend.vllm_plugin.workers."


def carried(vllm_config: Any) -> dict[str, Any]:
    """The user's `keys`, the `metrics` file, and from `warm`, `look_only` and `kv_budget`."""
    found: dict[str, Any] = vllm_config.compilation_config.inductor_compile_config.get(CARRIED, {})
    return found


def settings_of(vllm_config: Any, device: str) -> Settings:
    """Our keys, and those of vLLM's own settings that we have too."""
    ours = carried(vllm_config)
    settings = load(
        {
            "additional_config": ours["keys"],
            "model": str(vllm_config.model_config.model),
            "enforce_eager": bool(vllm_config.model_config.enforce_eager),
            "max_num_seqs": vllm_config.scheduler_config.max_num_seqs,
            "kv_cache_memory_bytes": vllm_config.cache_config.kv_cache_memory_bytes or None,
            "kv_budget": ours.get("kv_budget"),
            "must_store": ours.get("look_only") is False,
            "captured_by_engine": device == "npu",
        }
    )
    if device != "npu":
        return settings
    if settings.compiler == "torchair":
        raise SettingError(
            "in vLLM, graphs run inside vllm-ascend's ACL graphs, which a GE graph cannot; "
            "set graph_compiler to 'npugraph_ex' or 'fx'"
        )
    if settings.compiler == "auto":
        return settings.model_copy(update={"compiler": "npugraph_ex"})
    return settings


def batch_sizes(vllm_config: Any) -> tuple[int, ...]:
    return settings_of(vllm_config, "cpu").buckets(vllm_config.parallel_config.tensor_parallel_size)


def wrap_platform() -> None:
    from vllm.platforms import current_platform

    platform = type(current_platform)
    if vars(platform).get("_ascend_graph_wrapped"):
        return
    platform._ascend_graph_wrapped = True

    def wrap(hook: str, after: Any = lambda vllm_config: None) -> None:
        original = getattr(platform, hook)

        @functools.wraps(original)
        def wrapped(cls: type, vllm_config: Any) -> None:
            is_on = _take_keys(vllm_config)
            if is_on:
                _replace_compilation(vllm_config, platform.device_type)
            original(vllm_config)
            if is_on:
                after(vllm_config)

        setattr(platform, hook, classmethod(wrapped))

    # vLLM calls the first before it fills in its own defaults, and the second afterwards.
    if hasattr(platform, "apply_config_platform_defaults"):
        wrap("apply_config_platform_defaults")
    wrap("check_and_update_config", _select_worker)


def _take_keys(vllm_config: Any) -> bool:
    """Whether graph mode is on. vLLM may ask again, of a copy whose keys have gone already."""
    if isinstance(vllm_config.additional_config, dict):
        ours, others = additional_config.split(vllm_config.additional_config)
        if ours:
            vllm_config.additional_config = others
        if additional_config.values(ours).get("enable_graph_mode"):
            compilation = vllm_config.compilation_config
            compilation.inductor_compile_config = {
                **compilation.inductor_compile_config,
                CARRIED: carried(vllm_config) | {"keys": ours},
            }
    return "keys" in carried(vllm_config) and vllm_config.model_config is not None


def _replace_compilation(vllm_config: Any, device: str) -> None:
    import vllm
    from vllm.config import CompilationMode, CUDAGraphMode

    _versions.warn_if_untested("vllm", vllm.__version__)
    settings_of(vllm_config, device)  # so that a bad value fails here, and not in a worker
    _refuse_unsupported(vllm_config, device)
    compilation = vllm_config.compilation_config
    compilation.mode = CompilationMode.NONE
    if device == "npu":
        # The platform pads each decode step to one of these sizes, and captures it whole.
        sizes = list(batch_sizes(vllm_config))
        if sorted(compilation.cudagraph_capture_sizes or sizes) != sizes:
            warn_once(f"graph mode captures its own batch sizes, {sizes}; set graph_batch_sizes")
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
        compilation.cudagraph_capture_sizes, compilation.max_cudagraph_capture_size = (
            sizes,
            sizes[-1],
        )


def _refuse_unsupported(vllm_config: Any, device: str) -> None:
    parallel, model = vllm_config.parallel_config, vllm_config.model_config
    features = {
        f"the device {device!r}": device not in ("cpu", "npu"),
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "expert parallelism": parallel.enable_expert_parallel,
        "speculative decoding": vllm_config.speculative_config,
        "LoRA": vllm_config.lora_config,
        "multimodal or embedded inputs": model.supports_multimodal_inputs
        or model.enable_prompt_embeds,
        "models that do not generate text": model.runner_type != "generate",
        "encoder-decoder or hybrid models": model.is_encoder_decoder or model.is_hybrid,
    }
    for feature, is_used in features.items():
        if is_used:
            raise SettingError(f"graph mode does not support {feature}; turn one of them off")


def _select_worker(vllm_config: Any) -> None:
    from graph_backend.vllm_plugin import metrics

    parallel, ours = vllm_config.parallel_config, carried(vllm_config)
    if not parallel.worker_cls.startswith(WORKERS):
        parallel.worker_cls = WORKERS + parallel.worker_cls.replace(".", ":")
    if "metrics" not in ours:
        ours["metrics"] = metrics.publish(batch_sizes(vllm_config), parallel.world_size)
