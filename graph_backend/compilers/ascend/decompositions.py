"""Operators that have no GE converter, written with ones that do."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from graph_backend import _torch_private as private

aten = torch.ops.aten
Dimensions = Sequence[int] | None


def _amax(x: Tensor, dim: Dimensions = None, keepdim: bool = False) -> Tensor:
    for each in sorted((d % x.ndim for d in dim or range(x.ndim)), reverse=True):
        x = x.max(each, keepdim)[0]
    return x


def _amin(x: Tensor, dim: Dimensions = None, keepdim: bool = False) -> Any:
    return -_amax(-x, dim, keepdim) if x.is_floating_point() else NotImplemented


def _all(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return (x == 0).int().sum(dim, keepdim) == 0


def _variance(
    x: Tensor, dim: Dimensions = None, *, correction: float | None = None, keepdim: bool = False
) -> Tensor:
    dimensions = list(dim or range(x.ndim))
    wide = x if x.dtype == torch.float64 else x.float()
    squares = (wide - wide.mean(dimensions, keepdim=True)).pow(2).sum(dimensions, keepdim)
    count = math.prod(x.shape[each] for each in dimensions)
    return (squares / max(count - (1 if correction is None else correction), 0)).to(x.dtype)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    if not dims:
        return _roll(x.flatten(), shifts, [0]).view(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if moved := shift % x.shape[dim]:
            kept = x.shape[dim] - moved
            x = torch.cat([x.narrow(dim, kept, moved), x.narrow(dim, 0, kept)], dim)
    return x.clone()


def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    shape = [-1 if each == dim % x.ndim else 1 for each in range(x.ndim)]
    return x.scatter(dim, index.view(shape).expand_as(source), source)


def _index_put(
    x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Any:
    given = [index for index in indices if index is not None]
    first = next(at for at, index in enumerate(indices) if index is not None)
    if accumulate or any(index is None for index in indices[first : first + len(given)]):
        return NotImplemented
    if any(index.dtype in (torch.bool, torch.uint8) for index in given):
        if len(indices) > 1 or values.ndim:
            return NotImplemented
        mask = given[0].bool().view(*given[0].shape, *[1] * (x.ndim - given[0].ndim))
        return torch.where(mask, values.to(x.device, x.dtype), x)
    before, after = x.shape[:first], x.shape[first + len(given) :]
    flat: Any = 0
    for index, size in zip(given, x.shape[first:], strict=False):
        flat = flat * size + torch.where(index < 0, index + size, index).long()
    rows = values.to(x.device).expand(*before, *flat.shape, *after).reshape(*before, -1, *after)
    return _index_copy(x.reshape(*before, -1, *after), first, flat.flatten(), rows).view(x.shape)


def first_fusion_attention(*arguments: Any, **keywords: Any) -> Any:
    """Calls the operator's first version in place of the third, which attention is traced to.

    They differ only in dropout and packed batches.
    """
    given = private.by_name(torch.ops.npu.npu_fusion_attention_v3.default, arguments, keywords)
    first = torch.ops.npu.npu_fusion_attention.default
    unusual = ("pse", "sink", "actual_seq_qlen", "actual_seq_kvlen")
    if given["keep_prob"] != 1 or any(given.get(name) is not None for name in unusual):
        return NotImplemented
    shared = {name: given[name] for name in private.by_name(first, (), {}) if name in given}
    no_dropout = torch.zeros(1, dtype=torch.long, device=given["query"].device)
    return *first(**shared)[:4], no_dropout, no_dropout.clone()


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.amax.default: _amax,
    aten.amin.default: _amin,
    aten.all.dim: _all,
    aten.var.correction: _variance,
    aten.roll.default: _roll,
    aten.index_copy.default: _index_copy,
    aten.index_put.default: _index_put,
}
