"""What a graph of a vLLM model depends on, and what in such a model it does not."""

import dataclasses
import json
import os
from typing import Any

import torch.distributed
import vllm
from vllm.distributed import GroupCoordinator
from vllm.utils import torch_utils

from graph_backend import _versions
from graph_backend.compilers import source

# Attention lies outside the graphs, with its cache; and `forward` is where they are put.
_OUTSIDE = frozenset({"impl", "kv_cache", "forward", "weight_loader", "_weight_loader"})
# Those of vllm-ascend's variables that change its graph, wherever it reads them.
_VARIABLES = (
    *("USE_OPTIMIZED_MODEL", "VLLM_VERSION", "VLLM_ASCEND_ENABLE_DBO", "MOE_ALL2ALL_BUFFER"),
    *("VLLM_ASCEND_ENABLE_TOPK_OPTIMIZE", "VLLM_ENABLE_FUSED_EXPERTS_ALLGATHER_EP"),
)
_OWN_TO_A_POD = ("ascend_log_path", "refresh")

if hasattr(torch_utils, "LayerName"):
    source.CONSTANT_WRITERS[torch_utils.LayerName] = lambda name: (
        f"__import__({torch_utils.__name__!r}, fromlist=['_']).LayerName({name.value!r})"
    )


def is_ignored(name: str, value: object) -> bool:
    """vLLM's configuration holds paths and ports. `ingredients` names the parts that count."""
    is_config = dataclasses.is_dataclass(value) and type(value).__module__.startswith("vllm.config")
    is_group = isinstance(value, GroupCoordinator | torch.distributed.ProcessGroup)
    return name in _OUTSIDE or is_config or is_group


def ingredients(vllm_config: Any, rank: int) -> dict[str, str]:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    compilation = vllm_config.compilation_config
    others = {k: v for k, v in vllm_config.additional_config.items() if k not in _OWN_TO_A_POD}
    return {
        "vllm": vllm.__version__,
        "vllm_ascend": _versions.installed("vllm-ascend") or "absent",
        "rank": f"{rank} of {parallel.world_size}",
        "vllm.dtype": str(model.dtype),
        "vllm.quantization": str(model.quantization),
        "vllm.kv_cache_dtype": str(vllm_config.cache_config.cache_dtype),
        "vllm.custom_ops": " ".join(sorted(set(compilation.custom_ops))),
        "vllm.ir_ops": str(vllm_config.kernel_config.ir_op_priority),
        "vllm.ir_torch_wrap": str(compilation.ir_enable_torch_wrap),
        "vllm.additional_config": json.dumps(
            others, sort_keys=True, default=lambda v: type(v).__name__
        ),
        **{f"env.{name}": os.environ[name] for name in _VARIABLES if os.environ.get(name)},
    }
