"""What a compiler is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.compilers.source import function_name, render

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

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def outline(self) -> torch.Tensor:
        return self._replace(device="meta").empty()

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}{list(self.shape)} strides {list(self.stride)} on {self.device}"


@dataclass(frozen=True)
class Piece:
    """A graph of operators with fixed shapes, from tensors to a tuple of tensors.

    A piece returns no view of an input, and changes none unless the compiler takes whole graphs.
    Each node's `meta["spec"]` is a TensorSpec, or None where its value is not one tensor. An input
    whose `meta["fixed"]` is true, such as a weight, keeps its address from call to call.

    A piece with an `operator` has no graph. It is the compiler's own kernel for that operator, for
    any shape, and is called as the operator is.
    """

    graph: fx.Graph
    operator: Any = None

    @classmethod
    def cut_out(cls, nodes: Sequence[fx.Node]) -> tuple["Piece", list[fx.Node], list[fx.Node]]:
        """A copy of these nodes, with the nodes that are its inputs and its outputs."""
        inside = set(nodes)
        used = (source for node in nodes for source in node.all_input_nodes)
        inputs = list(dict.fromkeys(source for source in used if source not in inside))
        outputs = [node for node in nodes if not inside.issuperset(node.users)]
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"a{index}") for index, node in enumerate(inputs)}
        for node, placeholder in copies.items():
            placeholder.meta = dict(node.meta)
        for node in nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        return cls(graph), inputs, outputs

    @staticmethod
    def is_operator(files: Files) -> bool:
        """From the `source` that a compiled piece keeps."""
        return b"def forward(" not in files["graph.py"]

    @cached_property
    def inputs(self) -> list[TensorSpec]:
        return [node.meta["spec"] for node in self.graph.find_nodes(op="placeholder")]

    @cached_property
    def source(self) -> str:
        """Equal for equal pieces, wherever they stand in a model."""
        if self.operator:
            return f"import torch\n\nforward = {function_name(self.operator)}\n"
        header = "".join(
            f"# a{index}: {spec}{', fixed' * (index in self.fixed_inputs)}\n"
            for index, spec in enumerate(self.inputs)
        )
        return header + render(self.graph)

    @cached_property
    def fixed_inputs(self) -> frozenset[int]:
        inputs = enumerate(self.graph.find_nodes(op="placeholder"))
        return frozenset(index for index, node in inputs if node.meta.get("fixed"))

    def module(self) -> fx.GraphModule:
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return fx.GraphModule(torch.nn.Module(), graph)

    def fake_inputs(self) -> list[torch.Tensor]:
        with torch.inference_mode(False), private.fake_mode():
            return [spec.empty() for spec in self.inputs]


class NewRefusalsError(Exception):
    """From `lower`: the compiler has found more calls to refuse, so partition the graph again."""


class Compiler(ABC):
    """One that takes whole graphs gets every operator, and the writes to the model's own state."""

    whole_graph: bool = False
    own_kernels: Collection[Any] = ()  # the operators that it has tuned versions of

    def __init__(self, name: str, options: Mapping[str, Any] | None = None) -> None:
        self.name, self.options = name, options or {}

    def identity(self) -> dict[str, str]:
        """Key ingredients: all that its files depend on, beyond torch and the piece."""
        return {}

    def why_unavailable(self) -> str | None:
        """Why it cannot build on this machine, with the fix. It may still be able to load."""
        return None

    def rewrite(self, graph: fx.Graph) -> None:
        """Change a bucket's whole graph before it is partitioned. New nodes need their `meta`."""
        return None

    def refusal(self, node: fx.Node) -> str | None:
        """Why this call must run between graphs. Empty if that is not worth a message."""
        return None

    def has_kernel_for(self, node: fx.Node) -> bool:
        """Whether this call, which lies outside any graph, becomes a piece with an `operator`."""
        return False

    @abstractmethod
    def lower(self, pieces: Sequence[Piece]) -> Callable[[], list[Files]]:
        """Do the work that needs Python now, and return the rest as a job for another thread."""

    def link(self, program: fx.Graph, compiled: Sequence[Files]) -> list[Files]:
        """More pieces, numbered after these, which the program has been changed to call."""
        return []

    @abstractmethod
    def load(self, files: Files) -> Function:
        """Must not trace or compile. `files` also holds the piece's source, as `graph.py`."""

    def files_after_run(self, function: Function) -> Files:
        """More files to store, which a loaded piece has made in its first run."""
        return {}
