"""Mixtures of experts inside transformers' models, through their experts interface.

Of transformers' own versions, one loops over the router's choices in Python, which cannot be
traced, and the other copies an expert's weights for each token.
"""

from typing import Any

from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from graph_backend.kernels import expert_linear

IMPLEMENTATION = "ascend_graph_experts"


def are_ours(module: Any) -> bool:
    """Tells whether the module holds a layer's experts, and runs them through this interface."""
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    return hasattr(module, "is_transposed") and implementation == IMPLEMENTATION


def _experts(
    module: Any,
    hidden_states: Tensor,  # [tokens, hidden]
    top_k_index: Tensor,  # [tokens, k]
    top_k_weights: Tensor,  # [tokens, k]
) -> Tensor:
    (tokens, k), chosen = top_k_index.shape, top_k_index.flatten()

    def through(layer: str, rows: Tensor) -> Tensor:
        weights = getattr(module, layer)
        output: Tensor = expert_linear(
            rows, weights.mT if module.is_transposed else weights, chosen
        )
        return output + getattr(module, f"{layer}_bias")[chosen] if module.has_bias else output

    rows = hidden_states[:, None].expand(-1, k, -1).flatten(0, 1)
    if module.has_gate:
        rows = module._apply_gate(through("gate_up_proj", rows))
    else:
        rows = module.act_fn(through("up_proj", rows))
    weighted = through("down_proj", rows).view(tokens, k, -1) * top_k_weights[:, :, None]
    return weighted.sum(1).to(hidden_states.dtype)


ExpertsInterface.register(IMPLEMENTATION, _experts)
