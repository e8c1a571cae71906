"""The strides that an NPU gives, for traces. Fake tensors get a CPU's, which follow the inputs'."""

from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend._torch_private import pytree

# torch-npu does these itself, as torch does. CANN's kernels, which do the rest, write plain rows.
_KEEP_THEIR_LAYOUT = frozenset(
    "clone _to_copy lift_fresh_copy empty empty_like empty_strided new_empty_strided".split()
)


def with_device_strides(operator: Any, arguments: Any, result: Any) -> Any:
    if getattr(operator, "namespace", None) not in ("aten", "npu") or operator.is_view:
        return result
    if operator.overloadpacket.__name__ in _KEEP_THEIR_LAYOUT or private.is_mutable(operator):
        return result

    def corrected(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.ndim < 2 or tensor.device.type != "npu" or tensor.layout != torch.strided:
            return tensor
        if private.is_surely_contiguous(tensor):
            return tensor
        given = (each for each in pytree.tree_leaves(arguments) if isinstance(each, torch.Tensor))
        if private.storage_id(tensor) in map(private.storage_id, given):
            return tensor  # a view that its schema does not declare
        return tensor.new_empty(tensor.shape)

    return pytree.tree_map_only(torch.Tensor, corrected, result)
