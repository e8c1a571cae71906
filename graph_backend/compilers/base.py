"""What a compiler is given, and what it must provide."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from graph_backend.compilers import sizes as symbolic
from graph_backend.compilers.source import function_name, render

Files = Mapping[str, bytes]
Function = Callable[..., Sequence[Any]]


class TensorSpec(NamedTuple):
    """A tensor without its values. The device is a type: its index differs from pod to pod."""

    shape: tuple[Any, ...]  # ints, and in a dynamic graph symbolic sizes
    stride: tuple[Any, ...]
    dtype: torch.dtype
    device: str

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device.type)

    def empty(self, symbols: Mapping[Any, torch.SymInt]) -> torch.Tensor:
        """Allocates such a tensor, with these values for its symbolic sizes."""
        shape, stride = symbolic.resolved((self.shape, self.stride), symbols)
        return torch.empty_strided(shape, stride, dtype=self.dtype, device=self.device)

    def outline(self) -> torch.Tensor:
        """Returns such a tensor on the meta device, for questions about its layout."""
        shape, stride = ([*map(symbolic.at_arbitrary_values, each)] for each in self[:2])
        return torch.empty_strided(shape, stride, dtype=self.dtype, device="meta")

    def permuted(self, order: Sequence[int]) -> "TensorSpec":
        shape, stride = (tuple(each[at] for at in order) for each in (self.shape, self.stride))
        return self._replace(shape=shape, stride=stride)

    def contiguous(self) -> "TensorSpec":
        lengths = [size or 1 for size in self.shape]
        stride = tuple(math.prod(lengths[at + 1 :]) for at in range(len(lengths)))
        return self._replace(stride=stride)

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{dtype}{list(self.shape)} strides {list(self.stride)} on {self.device}"


@dataclass(frozen=True)
class Piece:
    """A graph of operators, from tensors to a tuple of tensors.

    A piece returns no view of an input, and changes none unless the compiler takes whole graphs.
    Each node's `meta["spec"]` is a TensorSpec, or None where its value is not one tensor. An input
    whose `meta["fixed"]` is true, such as a weight, keeps its address from call to call.

    A piece of a dynamic graph has `sizes`: the symbols that it uses, each with an example's value.
    It is called with their values after its tensors.

    A piece with an `operator` has no graph. It is the compiler's own kernel for that operator, for
    any shape, and is called as the operator is.
    """

    graph: fx.Graph
    operator: Any = None
    sizes: Mapping[Any, int] = field(default_factory=dict)

    @classmethod
    def cut_out(cls, nodes: Sequence[fx.Node]) -> tuple["Piece", list[fx.Node], list[fx.Node]]:
        """Copies these nodes into a piece. Also returns the nodes that it reads and provides."""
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

    def with_sizes(self, examples: Mapping[Any, int]) -> "Piece":
        """Returns this piece with those of a dynamic graph's symbols that it uses."""
        used = symbolic.symbols_in(self.graph) if examples else set()
        return Piece(self.graph, sizes={s: value for s, value in examples.items() if s in used})

    @staticmethod
    def is_operator(files: Files) -> bool:
        """Tells from its files whether a compiled piece is one operator's kernel."""
        return b"def forward(" not in files["graph.py"]

    @cached_property
    def inputs(self) -> list[TensorSpec]:
        return [node.meta["spec"] for node in self.graph.find_nodes(op="placeholder")]

    @cached_property
    def source(self) -> str:
        """The piece as Python. Equal pieces have equal text, wherever they stand in a model."""
        if self.operator:
            return f"import torch\n\nforward = {function_name(self.operator)}\n"
        header = ""
        for index, node in enumerate(self.graph.find_nodes(op="placeholder")):
            notes = (node.meta.get("format") or "") + ", fixed" * (index in self.fixed_inputs)
            header += f"# a{index}: {node.meta['spec']}{notes}\n"
        header += "".join(f"# {s}: may be negative\n" for s in self.sizes if not s.is_positive)
        return header + render(self.graph, self.sizes)

    @cached_property
    def fixed_inputs(self) -> frozenset[int]:
        inputs = enumerate(self.graph.find_nodes(op="placeholder"))
        return frozenset(index for index, node in inputs if node.meta.get("fixed"))

    def copy_of_graph(self) -> fx.Graph:
        graph = fx.Graph()
        graph.output(graph.graph_copy(self.graph, {}))
        return graph

    def module(self, changed: fx.Graph | None = None) -> fx.GraphModule:
        """Wraps a copy of the graph for torch's compilers, or `changed` if passes have made one."""
        graph = self.copy_of_graph() if changed is None else changed
        symbolic.make_inputs_of(self.sizes, graph)
        return fx.GraphModule(torch.nn.Module(), graph)


class NewRefusalsError(Exception):
    """`lower` raises this when it has found more calls to refuse, to get a new partition."""


class Compiler(ABC):
    """Turns pieces into files, and files into functions. Only `lower` and `load` are required."""

    # If true, it also gets other libraries' operators, and the writes to the model's own state.
    whole_graph: bool = False
    own_kernels: Collection[Any] = ()  # the operators that it has tuned versions of

    def __init__(self, name: str, options: Mapping[str, Any] | None = None) -> None:
        self.name, self.options = name, options or {}

    def identity(self) -> dict[str, str]:
        """Returns all that its files depend on, beyond torch and the piece. It joins the key."""
        return {}

    def why_unavailable(self) -> str | None:
        """Says why it cannot build on this machine, with the fix. It may still be able to load."""
        return None

    def binds_weights(self) -> bool:
        """Whether a loaded piece with fixed shapes keeps to the weights of its first call.

        Layers then share a piece's files, but each loads it for itself.
        """
        return False

    def rewrite(self, graph: fx.Graph) -> None:
        """Changes a whole graph before it is partitioned. New nodes need their `meta`."""
        return None

    def refusal(self, node: fx.Node) -> str | None:
        """Says why this call must run between graphs, or "" if that is not worth a message."""
        return None

    def has_kernel_for(self, node: fx.Node) -> bool:
        """Whether this call, which lies outside any graph, becomes a piece with an `operator`."""
        return False

    @abstractmethod
    def lower(self, pieces: Sequence[Piece]) -> Callable[[], list[Files]]:
        """Does the work that needs Python now, and returns the rest as a job for another thread.

        What it assumes of a piece's `sizes` goes into the file `sizes.CONDITIONS`.
        """

    def link(
        self, program: fx.Graph, compiled: Sequence[Files], sizes: Mapping[Any, int]
    ) -> list[Files]:
        """May join compiled pieces into new ones, and change the program to call those.

        Returns the new pieces' files, which are numbered after the `compiled` ones.
        """
        return []

    @abstractmethod
    def load(self, files: Files) -> Function:
        """Makes a function of a piece's files, which include its source as `graph.py`.

        A warm start calls only this, so it must not trace or compile.
        """

    def files_after_run(self, function: Function) -> Files:
        """Returns more files to store, which a loaded piece has made in its first run."""
        return {}
