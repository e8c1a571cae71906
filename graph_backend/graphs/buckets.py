"""Batch sizes: which ones get a graph, and how rows are fitted to one."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend.graphs.spec import Call

Axes = Sequence[Sequence[int]]
Signature = tuple[Any, ...]


def smallest_bucket(rows: int, padded_sizes: Mapping[int, Collection[int]]) -> int | None:
    """`padded_sizes` gives, for each bucket, the smaller sizes that it is right for."""
    fitting = (size for size, smaller in padded_sizes.items() if rows == size or rows in smaller)
    return min(fitting, default=None)


def signature(call: Call) -> Signature:
    """All of a call that a graph is fixed to, apart from strides."""
    leaves = [
        (leaf.shape, leaf.dtype, leaf.device, leaf.layout, type(leaf))
        if isinstance(leaf, torch.Tensor)
        else repr(leaf)  # tells 1 from 1.0 and True, and 0.0 from -0.0
        for leaf in call.leaves
    ]
    return (call.tree and repr(call.tree), *leaves)


def describe_call(call: Call, axes: Axes | None = None) -> list[str]:
    """A call for people and for keys, with `batch` in place of the batch dimensions."""
    dimensions = iter(axes or [()] * len(call.tensors))

    def spell(leaf: object) -> str:
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf)
        batch = next(dimensions, ())
        shape = ", ".join("batch" if d in batch else str(n) for d, n in enumerate(leaf.shape))
        place = leaf.device.type + devices.format_note(leaf)
        return f"{str(leaf.dtype).removeprefix('torch.')}[{shape}] on {place}"

    return [*map(spell, call.leaves), *([] if call.tree is None else [repr(call.tree)])]


def data_shapes(call: Call) -> str:
    """For listings. Dynamo passes a model's weights and buffers as arguments too."""
    data = [tensor for tensor in call.tensors if not private.has_fixed_address(tensor)]
    return " ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in data)


def batch_axes(examples: Mapping[int, Call]) -> Axes | None:
    """The dimensions that equal the batch size. None if anything else changes with it."""
    calls = list(examples.values())
    if len({tuple(tensor.ndim for tensor in call.tensors) for call in calls}) > 1:
        return None
    axes = [
        [
            dimension
            for dimension in range(tensor.ndim)
            if all(call.tensors[index].shape[dimension] == n for n, call in examples.items())
        ]
        for index, tensor in enumerate(calls[0].tensors)
    ]
    is_regular = len({tuple(describe_call(call, axes)) for call in calls}) == 1
    return axes if is_regular and any(axes) else None


def pad(tensor: torch.Tensor, axes: Sequence[int], rows: torch.Tensor) -> torch.Tensor:
    for axis in axes:
        tensor = tensor.index_select(axis, rows.to(tensor.device))
    return tensor


def padding_rows(rows: int, bucket: int, device: torch.device) -> torch.Tensor:
    """Padding repeats the last row: its indices are valid, and it writes what that row does."""
    return torch.arange(bucket, device=device).clamp_(max=rows - 1)


def first_rows(value: Any, axes: Sequence[int], rows: int) -> Any:
    for axis in axes:
        value = value.narrow(axis, 0, rows)
    return value
