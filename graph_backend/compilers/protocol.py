"""What a compiler is given, and what it must provide."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.compilers.source import render

Files = Mapping[str, bytes]
Function = Callable[..., Sequence[Any]]


class TensorSpec(NamedTuple):
    """A tensor without its values. The device is a type: its index differs from pod to pod."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: str

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}{list(self.shape)} strides {list(self.stride)} on {self.device}"


@dataclass(frozen=True)
class Piece:
    """A graph of operators with fixed shapes, from tensors to a tuple of tensors.

    Unless the compiler takes whole graphs, a piece changes no input and returns no view of one.
    Each node's `meta["spec"]` is a TensorSpec, or None where its value is not one tensor.
    """

    graph: fx.Graph

    @cached_property
    def inputs(self) -> list[TensorSpec]:
        return [node.meta["spec"] for node in self.graph.find_nodes(op="placeholder")]

    @cached_property
    def source(self) -> str:
        """Equal for equal pieces, wherever they stand in a model."""
        header = "".join(f"# a{index}: {spec}\n" for index, spec in enumerate(self.inputs))
        return header + render(self.graph)

    def module(self) -> fx.GraphModule:
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return fx.GraphModule(torch.nn.Module(), graph)

    def fake_inputs(self) -> list[torch.Tensor]:
        with torch.inference_mode(False), private.fake_mode():
            return [
                torch.empty_strided(shape, stride, dtype=dtype, device=device)
                for shape, stride, dtype, device in self.inputs
            ]


class Compiler(Protocol):
    name: str
    whole_graph: bool

    def identity(self) -> dict[str, str]:
        """Key ingredients: all that its files depend on, beyond torch and the piece."""

    def obstacle(self) -> str | None:
        """Why it cannot build on this machine, with the mend. It may still be able to load."""

    def lower(self, pieces: Sequence[Piece]) -> Callable[[], list[Files]]:
        """Do the work that needs Python now, and return the rest as a job for another thread."""

    def load(self, files: Files) -> Function:
        """Must not trace or compile. `files` also holds the piece's source, as `graph.py`."""
