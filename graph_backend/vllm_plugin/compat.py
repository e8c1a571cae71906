"""Every private name of vLLM's that we use, so that a vLLM upgrade has one file to check.

Each patch raises if its target is gone.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch


def local_collectives(group: Any) -> AbstractContextManager[Any]:
    """The group's collectives give results of the right shape, and wait for no other rank."""
    ranks = group.world_size
    return patch.multiple(
        group,
        _all_reduce_out_place=torch.clone,
        _all_gather_out_place=lambda x, dim: torch.cat([x] * ranks, dim),
        _reduce_scatter_out_place=lambda x, dim: x.chunk(ranks, dim)[0].clone(),
    )


def kv_cache_allocator(allocate: Callable[..., torch.Tensor]) -> AbstractContextManager[Any]:
    from vllm.v1.worker import utils

    return patch.object(utils, "_allocate_kv_cache_buffer", allocate)


def set_cpu_op(name: str, function: Callable[..., Any]) -> None:
    from vllm import _cpu_ops

    getattr(_cpu_ops, name)
    setattr(_cpu_ops, name, function)
