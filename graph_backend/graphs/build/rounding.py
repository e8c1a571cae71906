"""Telling rounding from a wrong result. It differs with the order of sums, and with fusion."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from graph_backend._torch_private import TorchDispatchMode, pytree

# Each is relative to a tensor's largest value.
TOLERANCES = {"bfloat16": 8e-2, "float16": 2e-2, "float32": 1e-3, "float64": 1e-6}
_HALVES = (torch.bfloat16, torch.float16)
_TRIALS = 24  # at most; among a prefill's many tokens, some router is close to a tie
_MARGIN = 2


def is_half(precision: str) -> bool:
    return getattr(torch, precision) in _HALVES


def first_mismatch(
    values: Sequence[Any],
    references: Sequence[Any],
    precision: str,
    recompute: Callable[[], Sequence[Any]],
) -> tuple[int, str] | None:
    """Returns the first value that is off by more than rounding explains, and how it is off.

    Deep models and routers amplify half-precision rounding without a general bound. So before a
    value is called wrong, the references are recomputed with other roundings, to see how they move.
    """
    noise = [0.0] * len(references)
    for trial in range(_TRIALS + 1):
        pairs = enumerate(zip(values, references, noise, strict=True))
        found = (
            (at, mismatch(value, reference, precision, moved))
            for at, (value, reference, moved) in pairs
        )
        worst = next(((at, how) for at, how in found if how), None)
        if worst is None or trial == _TRIALS or not is_half(precision):
            break
        with _Dithered(trial):
            again = recompute()
        noise = list(map(max, noise, map(_distance, again, references)))
    return worst


class _Dithered(TorchDispatchMode):
    """Moves each new half-precision value by up to one unit in its last place."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        computes = torch.Tag.pointwise in func.tags or func.name().endswith(("mm", "linear"))
        if computes and not func.name().endswith(("_", "clone")) and "_." not in func.name():
            pytree.tree_map_only(torch.Tensor, self._dither, result)
        return result

    def _dither(self, tensor: torch.Tensor) -> None:
        if tensor.dtype in _HALVES:
            shift = torch.rand(tensor.shape, generator=self._generator, device="cpu") * 2 - 1
            tensor.copy_(tensor * (1 + shift.to(tensor.device) * torch.finfo(tensor.dtype).eps))


def _distance(value: Any, reference: Any) -> float:
    if not (torch.is_tensor(reference) and reference.is_floating_point() and reference.numel()):
        return 0.0
    return float((value.float() - reference.float()).abs().nan_to_num(0, 0, 0).max())


def mismatch(value: Any, reference: Any, precision: str, noise: float = 0) -> str | None:
    """Says how a value is off, or returns None if it is within the tolerance or the noise."""
    if isinstance(value, float) and isinstance(reference, float):
        value, reference = torch.tensor(value), torch.tensor(reference)
    if not (isinstance(value, torch.Tensor) and isinstance(reference, torch.Tensor)):
        same = type(value) is type(reference) and value == reference
        return None if same else f"is {value!r:.40} in place of {reference!r:.40}"
    if (value.shape, value.dtype) != (reference.shape, reference.dtype):
        return f"is {value.dtype}{[*value.shape]}, not {reference.dtype}{[*reference.shape]}"
    if torch.equal(value, reference):
        return None
    if not (reference.is_floating_point() or reference.is_complex()):
        return f"differs in {int((value != reference).sum())} of {value.numel()} places"
    if reference.element_size() < 4:
        value, reference = value.float(), reference.float()
    largest = float(reference.abs().nan_to_num(0, 0, 0).max())
    allowed = max(TOLERANCES[precision] * max(largest, 1e-3), _MARGIN * noise)
    # The first test is several times quicker, and fails only for large errors, infinity or NaN.
    if (error := float((value - reference).abs().max())) <= allowed or torch.allclose(
        value, reference, rtol=0, atol=allowed, equal_nan=True
    ):
        return None
    return f"is off by {error:.3g}, over {allowed:.3g}"


def mismatch_with(value: torch.Tensor, compute: Callable[[], torch.Tensor]) -> str | None:
    precision = str(value.dtype).removeprefix("torch.")
    found = first_mismatch([value], [compute()], precision, lambda: [compute()])
    return found and found[1]
