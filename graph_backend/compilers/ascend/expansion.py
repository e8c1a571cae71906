"""From a piece to the graph that a vendor's compiler takes: fused, on the vendor's operators."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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

Fault = Callable[[Case], str | None]  # says why a vendor's operator fails in this case
_WITH_LENGTHS = {kernels.paged_attention: 4, kernels.latent_attention: 5}  # the place of seq_lens


@dataclass(frozen=True)
class Expanded:
    """A graph for the vendor. It takes the piece's tensors and then numbers: a dynamic piece's
    sizes, or the values of the tensors at `length_inputs`.
    """

    module: fx.GraphModule
    inputs: list[Any]
    fixed_inputs: list[int]
    length_inputs: list[int]
    layouts: layouts.Layouts
    notes: list[str]
    symbols: Symbols


class ForGe(NamedTuple):
    """GE takes a graph without writes, and only the operators that it has converters for."""

    keywords: Mapping[Any, Mapping[str, Any]]  # by our operator, for its NPU version
    decompositions: Mapping[Any, Callable[..., Any]]


def expand(piece: Piece, fault: Fault, ge: ForGe | None = None) -> Expanded:
    """Fuses a piece, and traces it again with the vendor's operators in place of ours."""
    graph = piece.copy_of_graph()
    fuse(graph)
    Rewriter(graph).apply(simplify.moved_at_the_edge)
    edges = layouts.make_contiguous(graph)
    specs = [node.meta["spec"] for node in graph.find_nodes(op="placeholder")]
    module = piece.module(graph)
    inputs = graph.find_nodes(op="placeholder")
    lengths = {n.args[_WITH_LENGTHS[n.target]] for n in graph.nodes if n.target in _WITH_LENGTHS}
    length_inputs = [index for index, node in enumerate(inputs) if not ge and node in lengths]
    expander = _Expander(module, fault, ge)

    def run(*given: Any) -> Any:
        numbers = iter(given[len(inputs) :])
        for index in length_inputs:
            expander.lengths[id(given[index])] = [next(numbers) for _ in range(len(given[index]))]
        return expander.run(*given[: len(inputs)])

    def record_pure(function: Callable[..., Any], given: Sequence[Any]) -> fx.GraphModule:
        return tracer.record(torch.func.functionalize(function), given, ge and ge.decompositions)

    tracer = private.FakeTracer()
    tracer.correct_results(with_device_strides)
    with tracer.active():
        symbols = Symbols(tracer, piece.sizes)
        fakes = symbols.fake_inputs(specs)
        rows = sum(len(fakes[index]) for index in length_inputs)
        fakes += [tracer.symbol(2, f"length_{row}") for row in range(rows)]
        if not ge:
            traced = tracer.record(run, fakes)
        elif piece.sizes:
            traced = record_pure(run, fakes)
        else:
            spliced = splice(module.graph, fakes, expander.call_function, record_pure)
            traced = spliced or record_pure(run, fakes)
    if not piece.sizes:
        if ge:
            simplify.for_ge(traced.graph)
        simplify.share_equal_calls(traced.graph, simplify.traced_storages)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    fixed = sorted(piece.fixed_inputs.difference(edges.copied))
    notes = list(dict.fromkeys(expander.notes))
    if from_variable("use_vendor_kernels"):
        notes += unfused_routers(graph)
    return Expanded(traced, fakes, fixed, length_inputs, edges, notes, symbols)


class _Expander(fx.Interpreter):
    """Runs each operator of ours as the vendor's, or as its reference where that is unusable."""

    def __init__(self, module: fx.GraphModule, fault: Fault, ge: ForGe | None) -> None:
        super().__init__(module)
        self.notes: list[str] = []
        self.lengths: dict[int, list[torch.SymInt]] = {}
        self._fault, self._ge = fault, ge

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if (kernel := KERNELS.get(target)) is None:
            return super().call_function(target, args, kwargs)
        if not (npu := kernel.for_npu(args, self.notes.append, self._fault, in_ge=bool(self._ge))):
            return kernel.static_reference(*args, **kwargs)
        keywords = dict(self._ge.keywords.get(target, {})) if self._ge else {}
        if target in _WITH_LENGTHS:
            seq_lens = args[_WITH_LENGTHS[target]]
            keywords["lengths"] = seq_lens.long() if self._ge else self.lengths.get(id(seq_lens))
            if keywords["lengths"] is None:
                self.notes.append(
                    f"using the slower reference kernel for {kernel.name}: in an ACL graph, "
                    "seq_lens must be an argument of the model"
                )
                return kernel.static_reference(*args, **kwargs)
        return npu.run(*args, **kwargs, **keywords)
