"""Running pieces on tensors without data, to write down their native calls."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from graph_backend import _torch_private as private
from graph_backend.compilers.base import Files, Function
from graph_backend.compilers.cpu import pieces, tape
from graph_backend.compilers.sizes import Symbols, resolved
from graph_backend.kernels.cpu import native

_ALLOCATIONS = (
    torch.ops.aten.new_empty.default,
    torch.ops.aten.empty_strided.default,
    torch.ops.aten.as_strided.default,
    torch.ops.prim.device.default,  # how a fake tensor tells its device
)


class NotNativeError(Exception):
    """A piece does work that no tape can hold."""


class NativeCall(NamedTuple):
    function: tuple[bytes, str, type[Exception]]
    words: Sequence[Any]


class _OnlyAllocations(private.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _ALLOCATIONS:
            raise NotNativeError
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Recording:
    """The `calls` that made `results` from `inputs`, which share no memory with each other."""

    inputs: Sequence[Any]
    calls: Sequence[NativeCall]
    results: Any
    symbols: Symbols | None

    def size(self, size: Any) -> tape.Size:
        """Returns a size as a number, or as Python that computes it from the graph's symbols."""
        if self.symbols and isinstance(size, torch.SymInt):
            size = size.node.expr.xreplace(self.symbols.by_traced)
        try:
            return private.size_source(size) if getattr(size, "free_symbols", ()) else int(size)
        except NotImplementedError:
            raise NotNativeError from None


class Recorder:
    """Records pieces' native calls. In a dynamic graph, shapes and words hold symbols."""

    def __init__(self, sizes: Mapping[Any, int]) -> None:
        self._calls: list[NativeCall] = []
        self._sizes = sizes

    def load(self, files: Files) -> Function:
        names: dict[str, Any] = {"empty_strided_cpu": _empty}
        if self._sizes:  # torch's own take only numbers
            names |= {"reinterpret_tensor": _reinterpret, "assert_size_stride": _require_layout}
            names["assert_size_stride_grouped"] = _require_layouts
        return pieces.load_piece(files, self._bind, **names)

    def record(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Recording:
        """Calls `function`, with a tensor without data for each node among the `arguments`."""
        self._calls, symbols = [], None
        with contextlib.ExitStack() as stack:
            if self._sizes:
                stack.enter_context((tracer := private.FakeTracer()).active())
                symbols = Symbols(tracer, self._sizes)
            values = symbols.values if symbols else {}
            inputs = fx.map_arg(
                resolved(arguments, values),
                lambda node: node.meta["spec"]._replace(device="meta").empty(values),
            )
            with _OnlyAllocations():
                results = function(*inputs)
        seen = private.pytree.tree_leaves([results, [call.words for call in self._calls]])
        if any(isinstance(each, Tensor) and not each.is_meta for each in seen):
            raise NotNativeError  # a piece's own constant
        if any(isinstance(each, torch.SymFloat | torch.SymBool) for each in seen):
            raise NotNativeError
        return Recording(inputs, self._calls, results, symbols)

    def _bind(self, library: bytes, symbol: str, error: type[Exception]) -> native.Native:
        return lambda *words: self._calls.append(NativeCall((library, symbol, error), words))


def _empty(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _reinterpret(
    tensor: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int = 0
) -> Tensor:
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)


def _require_layout(tensor: Tensor, shape: Sequence[Any], strides: Sequence[Any], *_: str) -> None:
    """What is compared here becomes a condition of the tape."""
    pairs = zip(tensor.shape, tensor.stride(), shape, strides, strict=True)
    for size, stride, wanted_size, wanted_stride in pairs:
        if size != wanted_size or (stride != wanted_stride and size != 1):
            raise NotNativeError


def _require_layouts(
    tensors: Sequence[Tensor], shapes: Sequence[Any], strides: Sequence[Any], *_: str
) -> None:
    for layout in zip(tensors, shapes, strides, strict=True):
        _require_layout(*layout)
