"""Runs a vLLM model outside a step, to trace it and to check its graphs.

Attention and collectives are outside the graphs, so local functions take their place here. A rank
then needs no request and no KV cache, and never waits for another rank, which may have hit.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention

from graph_backend.vllm_plugin import compat


@contextlib.contextmanager
def alone(vllm_config: Any) -> Iterator[None]:
    """Lets this rank run its model with no KV cache and no other rank."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(set_current_vllm_config(vllm_config))
        stack.enter_context(compat.local_collectives(get_tp_group()))
        # Some of vLLM's helpers are under torch.compile, which would start Dynamo.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for layer in vllm_config.compilation_config.static_forward_context.values():
            if isinstance(layer, Attention):
                stack.enter_context(patch.object(layer.impl, "forward", _attention))
        yield


def step(vllm_config: Any, tokens: int) -> Any:
    """Sets the forward context with no attention metadata, as vLLM's own profiling run does."""
    return set_forward_context(None, vllm_config, num_tokens=tokens)


def _attention(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, output: Tensor, **more: Any
) -> Tensor:
    """Returns about each token's own value. Queries and keys move it, so a check sees them too."""
    group = query.shape[1] // key.shape[1]
    values, keys = (rows.repeat_interleave(group, 1) for rows in (value, key))
    wobble = (query.tanh() + keys.tanh()).mean(-1, keepdim=True) + query[..., :1].tanh() / 8
    return output.copy_(values * (1 + wobble))
