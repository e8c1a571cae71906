"""Trying each fused operator as it will run: in this compiler's graph, at this dtype and size."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from graph_backend._errors import InputError, is_out_of_resources, summary
from graph_backend._torch_private import pytree
from graph_backend.compilers.base import Function, Piece, TensorSpec
from graph_backend.kernels.library import KERNELS, Case

Build = Callable[[Piece], Function]
FAULTS: dict[tuple[str, Case], str | None] = {}  # by the kind of graph


class Prober:
    """Compares fused operators with their references, in graphs that `build` compiles.

    A case counts as sound until it has been tried, so that all can share one compile.
    """

    def __init__(self, kind: str, build: Build) -> None:
        self._kind, self._build = kind, build
        self._untried: dict[Case, None] = {}

    def fault(self, case: Case) -> str | None:
        if (self._kind, case) not in FAULTS:
            self._untried[case] = None
        return FAULTS.get((self._kind, case))

    def try_new_cases(self) -> bool:
        """Tries the cases that `fault` was asked about, and returns whether all were sound."""
        cases, self._untried = list(self._untried), {}
        return not (cases and any(self.try_all(cases)))

    def try_all(self, cases: Sequence[Case]) -> list[str | None]:
        """Returns the fault of each case, or None, and remembers it for this process."""
        for case, fault in zip(cases, self._faults(cases), strict=True):
            FAULTS[self._kind, case] = fault and case.failure(f"in {self._kind}", fault)
        return [FAULTS[self._kind, case] for case in cases]

    @torch.no_grad()
    def _faults(self, cases: Sequence[Case]) -> list[str | None]:
        samples = [case.sample("npu") for case in cases]
        piece, inputs, counts = _piece(cases, samples)
        try:
            results = iter(self._build(piece)(*inputs))
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_resources(error):
                raise
            if len(cases) == 1:
                return [summary(error)]
            return [fault for case in cases for fault in self._faults([case])]
        return [
            case.mismatch([next(results) for _ in range(count)], sample)
            for case, sample, count in zip(cases, samples, counts, strict=True)
        ]


def _piece(
    cases: Sequence[Case], samples: Sequence[Sequence[Any]]
) -> tuple[Piece, list[torch.Tensor], list[int]]:
    """Returns a graph of one call for each case, its inputs, and each call's number of results."""
    graph = fx.Graph()
    operators = {kernel: target for target, kernel in KERNELS.items()}
    inputs = [value for sample in samples for value in sample if isinstance(value, torch.Tensor)]

    def described(node: fx.Node, tensor: torch.Tensor) -> fx.Node:
        spec = TensorSpec.of(tensor)._replace(device="npu")
        node.meta = {"spec": spec, "storages": [id(node)], "fixed": tensor.is_floating_point()}
        return node

    nodes = {id(t): described(graph.placeholder(f"a{at}"), t) for at, t in enumerate(inputs)}
    outputs, counts = [], []
    for case, sample in zip(cases, samples, strict=True):
        arguments = pytree.tree_map_only(torch.Tensor, lambda t: nodes[id(t)], tuple(sample))
        call = graph.call_function(operators[case.kernel], arguments)
        call.meta = {"spec": None, "storages": []}
        results, _ = case.expected()
        for index, result in enumerate(results):
            node = graph.call_function(operator.getitem, (call, index)) if results[1:] else call
            outputs.append(described(node, result))
        counts.append(len(results))
    graph.output(tuple(outputs))
    return Piece(graph), inputs, counts
