"""From a piece to the graph that a vendor's compiler takes: fused, on the vendor's operators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend import kernels
from graph_backend.compilers.ascend import layouts
from graph_backend.compilers.ascend.passes import simplify
from graph_backend.compilers.ascend.passes.fusion import fuse, unfused_routers
from graph_backend.compilers.ascend.passes.matching import Rewriter
from graph_backend.compilers.ascend.splicing import splice
from graph_backend.compilers.base import Piece
from graph_backend.compilers.sizes import Symbols
from graph_backend.devices.npu_strides import with_device_strides
from graph_backend.kernels.library import KERNELS, Case
from graph_backend.settings import from_variable

Fault = Callable[[Case], str | None]
_WITH_LENGTHS = {kernels.paged_attention: 4, kernels.latent_attention: 5}  # the place of seq_lens


@dataclass(frozen=True)
class Expanded:
    """After the piece's tensors come numbers: its sizes, or the values of its `length_inputs`."""

    module: fx.GraphModule
    inputs: list[Any]
    fixed_inputs: list[int]
    length_inputs: list[int]
    layouts: dict[str, Any]
    notes: list[str]
    symbols: Symbols


def expand(
    piece: Piece,
    fault: Fault,
    *,
    versions: Mapping[Any, Callable[..., Any]] | None = None,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
) -> Expanded:
    """With `decompositions` the result is pure, for GE. `versions` override our NPU kernels."""
    in_ge = decompositions is not None
    graph = piece.copy_of_graph()
    fuse(graph)
    Rewriter(graph).apply(simplify.moved_at_the_edge)
    edges = layouts.make_contiguous(graph)
    specs = [node.meta["spec"] for node in graph.find_nodes(op="placeholder")]
    module = piece.module(graph)
    inputs = graph.find_nodes(op="placeholder")
    lengths = {n.args[_WITH_LENGTHS[n.target]] for n in graph.nodes if n.target in _WITH_LENGTHS}
    length_inputs = [index for index, node in enumerate(inputs) if not in_ge and node in lengths]
    expander = _Expander(module, versions or {}, fault, in_ge)

    def run(*given: Any) -> Any:
        numbers = iter(given[len(inputs) :])
        for index in length_inputs:
            expander.lengths[id(given[index])] = [next(numbers) for _ in range(len(given[index]))]
        return expander.run(*given[: len(inputs)])

    def record_pure(function: Callable[..., Any], given: Sequence[Any]) -> fx.GraphModule:
        return tracer.record(torch.func.functionalize(function), given, decompositions)

    tracer = private.FakeTracer()
    tracer.correct_results(with_device_strides)
    with tracer.active():
        symbols = Symbols(tracer, piece.sizes)
        fakes: list[Any] = [
            *(each.empty(symbols.values) for each in specs),
            *symbols.values.values(),
        ]
        rows = sum(len(fakes[index]) for index in length_inputs)
        fakes += [tracer.symbol(2, f"length_{row}") for row in range(rows)]
        if decompositions is None:
            traced = tracer.record(run, fakes)
        elif piece.sizes:
            traced = record_pure(run, fakes)
        else:
            spliced = splice(module.graph, fakes, expander.call_function, record_pure)
            traced = spliced or record_pure(run, fakes)
    if not piece.sizes:
        if in_ge:
            simplify.for_ge(traced.graph)
        simplify.share_equal_calls(traced.graph, simplify.traced_storages)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    fixed = sorted(piece.fixed_inputs.difference(edges["copied"]))
    notes = list(dict.fromkeys(expander.notes))
    if from_variable("use_vendor_kernels"):
        notes += unfused_routers(graph)
    return Expanded(traced, fakes, fixed, length_inputs, edges, notes, symbols)


class _Expander(fx.Interpreter):
    def __init__(
        self, module: fx.GraphModule, versions: Mapping[Any, Any], fault: Fault, in_ge: bool
    ) -> None:
        super().__init__(module)
        self.notes: list[str] = []
        self.lengths: dict[int, list[torch.SymInt]] = {}
        self._versions, self._fault, self._in_ge = versions, fault, in_ge

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if (kernel := KERNELS.get(target)) is None:
            return super().call_function(target, args, kwargs)
        if not (npu := kernel.for_npu(args, self.notes.append, self._fault, in_ge=self._in_ge)):
            return kernel.static_reference(*args, **kwargs)
        if target in _WITH_LENGTHS and not self._in_ge:
            seq_lens = args[_WITH_LENGTHS[target]]
            if id(seq_lens) not in self.lengths:
                self.notes.append(
                    f"using the slower reference kernel for {kernel.name}: in an ACL graph, "
                    "seq_lens must be an argument of the model"
                )
                return kernel.static_reference(*args, **kwargs)
            kwargs = {**kwargs, "lengths": self.lengths[id(seq_lens)]}
        return self._versions.get(target, npu.run)(*args, **kwargs)
