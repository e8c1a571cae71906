"""Batch sizes: which ones get a graph, and how rows are fitted to one."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend.cache import harmless
from graph_backend.graphs.shapes import Shapes, TensorShape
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
    return (call.names or (call.tree and repr(call.tree)), *leaves)


def describe_call(call: Call, axes: Axes | None = None) -> list[str]:
    """A call for people and for keys, with `batch` in place of the batch dimensions."""
    dimensions = iter(axes or [()] * len(call.tensors))

    def spell(leaf: object) -> str:
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf)
        batch = next(dimensions, ())
        return _spelled(leaf, ["batch" if d in batch else n for d, n in enumerate(leaf.shape)])

    return [*map(spell, call.leaves), *_structure(call)]


def describe_dynamic(call: Call, shapes: Shapes) -> list[str]:
    """With the symbols in place of their values. A leaf that does not fit is given as it is."""

    def spell(leaf: Any, shape: TensorShape | str | None) -> str:
        if isinstance(shape, str):
            return shape if type(leaf) is int else repr(leaf)
        if shape is None or getattr(leaf, "ndim", None) != len(shape.sizes):
            return _spelled(leaf, getattr(leaf, "shape", ()))
        pairs = zip(shape.sizes, leaf.shape, strict=True)
        text = _spelled(leaf, [size if isinstance(size, str) else given for size, given in pairs])
        return text if shape.strides is None else f"{text} strides {list(shape.strides)}"

    if len(call.leaves) != len(shapes.leaves):
        return describe_call(call)
    return [*map(spell, call.leaves, shapes.leaves), *_structure(call)]


def data_shapes(call: Call, shapes: Shapes | None) -> str:
    """For listings. Dynamo passes a model's weights and buffers as arguments too."""
    listed = []
    for index, leaf in enumerate(call.leaves):
        if isinstance(leaf, torch.Tensor) and not private.has_fixed_address(leaf):
            shape = shapes and shapes.leaves[index]
            sizes = shape.sizes if isinstance(shape, TensorShape) else leaf.shape
            listed.append(_spelled(leaf, sizes).partition(" on ")[0])
    return " ".join(listed)


def _spelled(leaf: object, sizes: Sequence[object]) -> str:
    if not isinstance(leaf, torch.Tensor):
        return repr(leaf)
    place = leaf.device.type + devices.format_note(leaf)
    return f"{str(leaf.dtype).removeprefix('torch.')}[{', '.join(map(str, sizes))}] on {place}"


def signature_text(call: Call, leaves: Sequence[str]) -> str:
    """For messages: a description's leaves, each where the call has it."""

    class Text(str):
        __repr__ = str.__str__

    args, kwargs = Call([*map(Text, leaves[: len(call.leaves)])], call.tree).arguments()
    given = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
    return harmless.message(", ".join(given))


def _structure(call: Call) -> list[str]:
    return [] if call.tree is None else [repr(call.tree)]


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
