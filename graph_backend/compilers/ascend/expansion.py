"""From a piece to the graph that a vendor's compiler takes: fused, on the vendor's operators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend import kernels
from graph_backend.compilers.ascend.fusion import fuse
from graph_backend.compilers.ascend.splicing import splice
from graph_backend.compilers.base import Piece
from graph_backend.kernels.library import KERNELS


@dataclass(frozen=True)
class Expanded:
    """After the piece's inputs come the values of its inputs `length_inputs`, as numbers."""

    module: fx.GraphModule
    inputs: list[Any]
    length_inputs: list[int]
    notes: list[str]


def expand(
    piece: Piece,
    versions: Mapping[Any, Callable[..., Any]],
    *,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    lengths_as_numbers: bool = False,
) -> Expanded:
    """`versions` override our operators' NPU kernels. With `decompositions`, the result is pure."""
    module = piece.module()
    fuse(module.graph)
    inputs = module.graph.find_nodes(op="placeholder")
    calls = module.graph.find_nodes(op="call_function", target=kernels.paged_attention)
    length_inputs = [
        index
        for index, node in enumerate(inputs)
        if lengths_as_numbers and any(call.args[4] is node for call in calls)
    ]
    expander = _Expander(module, versions, lengths_as_numbers)

    def run(*given: Any) -> Any:
        numbers = iter(given[len(inputs) :])
        for index in length_inputs:
            expander.lengths[id(given[index])] = [next(numbers) for _ in range(len(given[index]))]
        return expander.run(*given[: len(inputs)])

    def record_pure(function: Callable[..., Any], given: Sequence[Any]) -> fx.GraphModule:
        return tracer.record(torch.func.functionalize(function), given, decompositions)

    tracer = private.FakeTracer()
    with tracer.active():
        fakes: list[Any] = [spec.empty() for spec in piece.inputs]
        rows = sum(len(fakes[index]) for index in length_inputs)
        fakes += [tracer.symbol(2, f"length_{row}") for row in range(rows)]
        if decompositions is None:
            traced = tracer.record(run, fakes)
        else:
            spliced = splice(module.graph, fakes, expander.call_function, record_pure)
            traced = spliced or record_pure(run, fakes)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    return Expanded(traced, fakes, length_inputs, list(dict.fromkeys(expander.notes)))


class _Expander(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, versions: Mapping[Any, Any], lengths_as_numbers: bool
    ) -> None:
        super().__init__(module)
        self.notes: list[str] = []
        self.lengths: dict[int, list[torch.SymInt]] = {}
        self._versions, self._lengths_as_numbers = versions, lengths_as_numbers

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if (kernel := KERNELS.get(target)) is None:
            return super().call_function(target, args, kwargs)
        if not (npu := kernel.for_npu(args, self.notes.append)):
            return kernel.static_reference(*args, **kwargs)
        if target is kernels.paged_attention and self._lengths_as_numbers:
            if id(args[4]) not in self.lengths:
                self.notes.append(
                    "using the slower reference kernel for paged_attention: in an ACL graph, "
                    "seq_lens must be an argument of the model"
                )
                return kernel.static_reference(*args, **kwargs)
            kwargs = {**kwargs, "lengths": self.lengths[id(args[4])]}
        return self._versions.get(target, npu.run)(*args, **kwargs)
