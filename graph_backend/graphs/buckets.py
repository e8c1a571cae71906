"""Padding a batch to a bucket, which is a batch size that has a graph, and slicing it back."""

from collections.abc import Sequence
from typing import Any

import torch

Axes = Sequence[Sequence[int]]  # the batch dimensions of each tensor


def padding_rows(rows: int, bucket: int, device: torch.device) -> torch.Tensor:
    """Padding repeats the last row: its indices are valid, and it writes what that row does."""
    return torch.arange(bucket, device=device).clamp_(max=rows - 1)


def pad(tensor: torch.Tensor, axes: Sequence[int], rows: torch.Tensor) -> torch.Tensor:
    for axis in axes:
        tensor = tensor.index_select(axis, rows.to(tensor.device))
    return tensor


def first_rows(value: Any, axes: Sequence[int], rows: int) -> Any:
    for axis in axes:
        value = value.narrow(axis, 0, rows)
    return value
