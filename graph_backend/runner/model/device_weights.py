"""Weights as an NPU wants them: layers that share an input merged, and matrices in NZ format.

Each takes the place of the loaded one, so none is held twice. No user can reach the runner's model.
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graph_backend._errors import is_out_of_resources, summary
from graph_backend._log import warn_once
from graph_backend.devices import npu
from graph_backend.graphs.build import rounding
from graph_backend.kernels import grouped_matmul
from graph_backend.kernels.grouped_matmul import limits as grouped_limits
from graph_backend.kernels.library import HALVES, KERNELS, absence
from graph_backend.runner.model import experts
from graph_backend.settings import from_variable

Inputs = dict[nn.Linear, list[Tensor]]  # of each layer's calls, in the order of their first
_NZ_TILE = 16  # other sizes would be padded


class MergedPart(nn.Module):
    """Stands for one of several merged layers. In a graph, their equal matmuls become one."""

    def __init__(self, merged: nn.Linear, sizes: Sequence[int], index: int) -> None:
        super().__init__()
        self.merged, self.sizes, self.index = merged, list(sizes), index
        self.in_features, self.out_features = merged.in_features, sizes[index]

    @property
    def weight(self) -> Tensor:
        """Some models ask for its dtype or its device."""
        return self.merged.weight.narrow(0, sum(self.sizes[: self.index]), self.out_features)

    def forward(self, x: Tensor) -> Tensor:
        own: Tensor = self.merged(x).split(self.sizes, -1)[self.index]
        return own.clone(memory_format=torch.contiguous_format)  # the model may write to it


@contextlib.contextmanager
def watching(model: nn.Module) -> Iterator[Inputs]:
    inputs: Inputs = defaultdict(list)
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if type(module) is nn.Linear:
                hook = module.register_forward_pre_hook(lambda m, given: inputs[m].extend(given))
                stack.enter_context(hook)
        yield inputs


def arrange(model: nn.Module, inputs: Inputs) -> None:
    """Merges and tiles the weights. It empties `inputs`, which would keep the old ones alive."""
    uses = Counter(id(each) for _, each in model.named_parameters(remove_duplicate=False))
    # A tied weight stays as it is: an embedding needs plain rows.
    calls = {
        id(each): tuple(map(id, inputs[each])) for each in inputs if uses[id(each.weight)] == 1
    }
    inputs.clear()
    for module in [each for each in model.modules() if type(each) is not nn.Linear]:
        for names in _sharing_an_input(module, calls):
            layer = _merge(module, names) if names[1:] else getattr(module, names[0])
            layer.weight = _tiled(layer.weight)
        if experts.are_ours(module):
            _arrange_experts(module)


def _sharing_an_input(parent: nn.Module, calls: dict[int, Any]) -> list[list[str]]:
    """Groups layers in the order of their calls, which puts the gate first as SwiGLU wants."""
    names = {id(child): name for name, child in parent.named_children() if type(child) is nn.Linear}
    groups = defaultdict(list)
    for name, called in ((names[key], called) for key, called in calls.items() if key in names):
        layer = getattr(parent, name)
        groups[called, layer.weight.dtype, layer.bias is None].append(name)
    return list(groups.values())


def _merge(parent: nn.Module, names: Sequence[str]) -> nn.Linear:
    parts = [getattr(parent, name) for name in names]
    sizes, has_bias = [part.out_features for part in parts], parts[0].bias is not None
    merged = nn.Linear(parts[0].in_features, sum(sizes), has_bias, device="meta")
    merged.weight = nn.Parameter(torch.cat([part.weight for part in parts]), False)
    if has_bias:
        merged.bias = nn.Parameter(torch.cat([part.bias for part in parts]), False)
    for index, name in enumerate(names):
        setattr(parent, name, MergedPart(merged, sizes, index).eval())
    return merged


def _arrange_experts(module: Any) -> None:
    """Stores each stack of weights as [experts, depth, columns]."""
    names = ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    for name in names:
        stack = getattr(module, name)
        stack = nn.Parameter(stack if module.is_transposed else stack.mT.contiguous(), False)
        # The reference kernel takes single experts out of a stack, which needs plain rows.
        is_fused = not (absence(KERNELS[grouped_matmul]) or grouped_limits(stack, stack))
        setattr(module, name, _tiled(stack) if is_fused else stack)
    module.is_transposed = True


def _tiled(weight: Any) -> Any:
    is_wanted = from_variable("use_vendor_kernels") and from_variable("nz_level") >= 2
    fits = weight.dtype in HALVES and not any(size % _NZ_TILE for size in weight.shape[-2:])
    if not (is_wanted and fits and npu.has_bfloat16()):
        return weight
    if fault := nz_fault(weight.dtype, weight.ndim):
        warn_once(f"keeping weights in the slower ND format, since a matmul fails in NZ ({fault})")
        return weight
    return nn.Parameter(npu.as_nz(weight.detach()), False)


@functools.cache
def nz_fault(dtype: torch.dtype, dimensions: int) -> str | None:
    """Tries a matmul in NZ format, since CANN has other kernels for that and may lack them."""
    generator = torch.Generator().manual_seed(0)
    x, stack = (
        torch.randn(shape, generator=generator, device="cpu").to("npu", dtype)
        for shape in ((4, 64), (2, 64, 64))
    )
    weight = stack if dimensions == 3 else stack[0].clone()

    def product(matrix: Tensor) -> Any:
        if dimensions == 3:
            return grouped_matmul(x, matrix, torch.tensor([1, 3], device="npu")).cpu()
        return nn.functional.linear(x, matrix).cpu()

    try:
        how = rounding.mismatch(product(npu.as_nz(weight)), product(weight), "float16")
    except Exception as error:
        if is_out_of_resources(error):
            raise
        return summary(error)
    return how and f"its result {how}"
