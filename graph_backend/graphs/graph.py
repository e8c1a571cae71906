"""An entry made callable."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend.cache.kinds.graph import CallingConvention, GraphFiles, by_piece
from graph_backend.compilers.base import Compiler, Function, Piece
from graph_backend.compilers.source import execute
from graph_backend.graphs import buckets
from graph_backend.graphs.shapes import Sizes, predicate


class Graph:
    """Checks nothing: its callers make sure that the tensors are those that it was built for.

    `strings` are those that its program knows only by their hashes.
    """

    def __init__(
        self,
        entry: GraphFiles,
        compiler: Compiler,
        device: torch.device = devices.CPU,
        strings: Mapping[str, str] | None = None,
    ) -> None:
        self.record = entry.record
        self.calling: CallingConvention = entry.record.calling
        self.holds_for = predicate(self.calling.symbols, self.calling.conditions)
        program = entry.program
        self.pieces: dict[str, Function] = {
            name: compiler.load(files)
            for name, files in by_piece(entry.files).items()
            # One that has been linked into another is kept only for other entries to reuse.
            if f"{name}(" in program or Piece.is_operator(files)
        }
        self.kernels = {p.operator: p for p in self.pieces.values() if hasattr(p, "operator")}
        names: dict[str, Any] = dict(self.pieces)
        names["strings"] = strings or {}
        self._forward = devices.running_on(device, execute(program, "program", names)["forward"])
        first = len(self.calling.weights)
        self.written_arguments = [i - first for i in self.calling.written_inputs if i >= first]

    def run(
        self, weights: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor], sizes: Sizes = ()
    ) -> list[Any]:
        had_grad = torch.is_grad_enabled()
        private.set_grad_enabled(False)  # a tenth of the cost of torch.no_grad()
        try:
            if private.autocast_is_on():
                with private.without_autocast():  # its casts are in the graph
                    return list(self._forward(*weights, *tensors, *sizes))
            return list(self._forward(*weights, *tensors, *sizes))
        finally:
            private.set_grad_enabled(had_grad)

    def run_padded(
        self,
        weights: Sequence[torch.Tensor],
        tensors: Sequence[torch.Tensor],
        axes: buckets.Axes,
        padding: torch.Tensor | None,
        rows: int,
        sizes: Sizes = (),
    ) -> list[Any]:
        """Runs on contiguous copies that are padded to the bucket. Outputs keep their padding."""
        fitted = [
            (tensor if padding is None else buckets.pad(tensor, dims, padding)).contiguous()
            for tensor, dims in zip(tensors, axes, strict=True)
        ]
        outputs = self.run(weights, fitted, sizes)
        for index in self.written_arguments:
            if fitted[index] is not tensors[index]:
                with torch.no_grad():
                    tensors[index].copy_(buckets.first_rows(fitted[index], axes[index], rows))
        return outputs
