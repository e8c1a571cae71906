"""The key of a graph that we capture from a vLLM model: what it adds, and what it leaves out."""

from typing import Any

import vllm
from vllm.utils import torch_utils

from graph_backend import _versions
from graph_backend.compilers import source
from graph_backend.graphs.key.exemptions import ALL, Exemption
from graph_backend.vllm_plugin import factors

_ATTENTION = "vllm.model_executor.layers.attention_layer_base.AttentionLayerBase"
EXEMPTIONS = (
    Exemption("vllm.config.*", ALL, "Holds paths and ports; `ingredients` names what else counts"),
    Exemption("vllm.config.model.ModelConfig", "model", "Its location", even_if_named=True),
    Exemption(_ATTENTION, "impl kv_cache", "Attention lies outside the graphs", even_if_named=True),
    Exemption("torch.Tensor", "weight_loader _weight_loader", "Used only to load the weights"),
    Exemption("vllm.ir.op.IrOp*", "_registration_stack", "A traceback, kept for debugging"),
    Exemption("vllm.*.WeightsMapper", ALL, "Used only to load the weights"),
    Exemption("vllm.distributed.parallel_state.GroupCoordinator", ALL, "Holds sockets"),
)

if hasattr(torch_utils, "LayerName"):
    source.CONSTANT_WRITERS[torch_utils.LayerName] = lambda name: (
        f"__import__({torch_utils.__name__!r}, fromlist=['_']).LayerName({name.value!r})"
    )


def ingredients(vllm_config: Any, rank: int) -> dict[str, str]:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    compilation = vllm_config.compilation_config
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
        **factors.named("vllm.additional_config", factors.additional(vllm_config)),
        **factors.named("env", factors.of_environment()),
    }
