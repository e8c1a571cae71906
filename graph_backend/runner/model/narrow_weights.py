"""Keeping a float32 model's matrices in the checkpoint's bfloat16 or float16.

A step then reads half the bytes. Widening is exact, so the results stay those of float32.
"""

from typing import Any

import torch
from torch import Tensor, nn

from graph_backend import kernels
from graph_backend.runner.model import experts

_EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")


class _Narrow(nn.Module):
    """To the model's own code, which often casts to its weights' dtype, they are still float32."""

    narrow_weight: nn.Parameter

    @property
    def weight(self) -> Tensor:
        return self.narrow_weight.float()


class NarrowLinear(_Narrow, nn.Linear):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = kernels.linear(input.contiguous(), [self.narrow_weight], [self.bias])[0]
        return output


class NarrowEmbedding(_Narrow, nn.Embedding):  # type: ignore[override]
    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.embedding(input, self.narrow_weight).float()


_CLASSES: dict[type, type[_Narrow]] = {nn.Linear: NarrowLinear, nn.Embedding: NarrowEmbedding}


def keep(model: nn.Module, dtype: Any) -> None:
    """Narrows each matrix that loses nothing by it. A subclass may use its weight in any way."""
    copies: dict[int, nn.Parameter | None] = {}  # by id, so that tied weights stay tied

    def narrowed(weight: Tensor) -> nn.Parameter | None:
        if id(weight) not in copies:
            copies[id(weight)] = _exact_copy(weight, dtype)
        return copies[id(weight)]

    empty = nn.Parameter(torch.empty(0), requires_grad=False)
    for module in model.modules():
        if experts.are_ours(module) and not module.is_transposed:
            for name in (name for name in _EXPERT_MATRICES if hasattr(module, name)):
                if (copy := narrowed(getattr(module, name))) is not None:
                    setattr(module, name, copy)
        elif type(module) in _CLASSES and not getattr(module, "max_norm", None):
            weight: Any = module.weight
            if isinstance(weight, nn.Parameter) and (copy := narrowed(weight)) is not None:
                # transformers takes a model's dtype from its first parameter.
                module.weight, module.narrow_weight = empty, copy
                module.__class__ = _CLASSES[type(module)]


def _exact_copy(weight: Tensor, dtype: torch.dtype) -> nn.Parameter | None:
    if weight.dtype != torch.float32 or not (weight.is_contiguous() and weight.numel()):
        return None
    copy = weight.to(dtype)
    blocks = (each.flatten().split(2**18) for each in (copy, weight))  # to need no third copy
    is_exact = all(torch.equal(a.float(), b) for a, b in zip(*blocks, strict=True))
    return nn.Parameter(copy, requires_grad=False) if is_exact else None
