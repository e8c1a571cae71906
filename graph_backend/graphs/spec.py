"""What is to be compiled (`GraphSpec`), and the arguments of one call of it (`Call`)."""

import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend import devices
from graph_backend._errors import InputError
from graph_backend._torch_private import pytree
from graph_backend.cache import harmless
from graph_backend.cache.explain import batch_sizes_text
from graph_backend.graphs.key.exemptions import Exemption
from graph_backend.graphs.shapes import Shapes, Sizes, TensorShape

DYNAMIC = 0  # the batch size under which a dynamic graph is kept and listed
_SCALARS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)
_LEAVES = (torch.Tensor, torch.SymInt, *_SCALARS)


@dataclass(slots=True)  # not frozen, which would triple the cost of making one at each call
class Call:
    """A call's arguments as a flat list. `tree` is None where they are flat and positional."""

    leaves: Sequence[Any]
    tree: Any = None
    names: tuple[str, ...] | None = None  # of the keywords, where no argument is a container

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> "Call":
        by_name = dict(sorted(kwargs.items())) if kwargs else {}
        leaves = [*args, *by_name.values()]
        if all(map(isinstance, leaves, itertools.repeat(_LEAVES))):
            names = tuple(by_name)
            return cls(leaves, _flat_tree(len(args), names), names) if names else cls(args)
        return cls(*pytree.tree_flatten((tuple(args), by_name)))

    def arguments(self) -> tuple[Sequence[Any], Mapping[str, Any]]:
        if self.tree is None:
            return self.leaves, {}
        args, kwargs = pytree.tree_unflatten(self.leaves, self.tree)
        return args, kwargs

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def with_tensors(self, tensors: Sequence[torch.Tensor]) -> "Call":
        new = iter(tensors)
        leaves = [next(new) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return Call(leaves, self.tree)

    def is_same_as(self, other: "Call") -> bool:
        return self.tree == other.tree and all(map(operator.is_, self.leaves, other.leaves))

    def require_plain(self) -> None:
        for index, leaf in enumerate(self.leaves):
            if not (
                is_plain(leaf) if isinstance(leaf, torch.Tensor) else isinstance(leaf, _SCALARS)
            ):
                raise InputError(
                    f"argument {index} is a {type(leaf).__name__} that a graph cannot take; use "
                    "dense tensors, numbers, strings and None, alone or in tuples, lists or dicts"
                )

    def signature(self) -> tuple[Any, ...]:
        """Returns all of the call that a graph is fixed to, apart from strides, as a table key."""
        leaves = [
            (leaf.shape, leaf.dtype, leaf.device, leaf.layout, type(leaf))
            if isinstance(leaf, torch.Tensor)
            else repr(leaf)  # tells 1 from 1.0 and True, and 0.0 from -0.0
            for leaf in self.leaves
        ]
        return (self.names or (self.tree and repr(self.tree)), *leaves)

    def keywords(self) -> dict[str, str]:
        """Gives each keyword's value as text, which says of a tensor only that it is one."""
        leaves = [torch.Tensor if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        return {name: repr(value) for name, value in Call(leaves, self.tree).arguments()[1].items()}

    def describe(self, shapes: Shapes | None = None) -> list[str]:
        """Describes each leaf and then the structure, with symbols in place of the open sizes."""
        fits = shapes and len(shapes.leaves) == len(self.leaves)
        open_sizes = shapes.leaves if shapes and fits else itertools.repeat(None)
        structure = [] if self.tree is None else [repr(self.tree)]
        return [*map(_describe, self.leaves, open_sizes), *structure]

    def text(self, shapes: Shapes | None = None) -> str:
        """Writes the arguments as in Python's source, for a message."""

        class Unquoted(str):
            __repr__ = str.__str__

        leaves = [*map(Unquoted, self.describe(shapes)[: len(self.leaves)])]
        args, kwargs = Call(leaves, self.tree).arguments()
        given = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return harmless.message(", ".join(given))

    def data_shapes(self, shapes: Shapes | None) -> str:
        """Describes the tensors for a listing, but for the weights, which Dynamo passes too."""
        return " ".join(
            text.partition(" on ")[0]
            for leaf, text in zip(self.leaves, self.describe(shapes), strict=False)
            if isinstance(leaf, torch.Tensor) and not private.has_fixed_address(leaf)
        )

    def batch_size(self) -> int:
        """Guesses it for a listing, from the first tensor that is no parameter."""
        data = (t for t in self.tensors if t.ndim and not isinstance(t, torch.nn.Parameter))
        return next((tensor.shape[0] for tensor in data), 1) or 1


def _describe(leaf: Any, shape: TensorShape | str | None) -> str:
    """A leaf that does not fit its shape is described as it is."""
    if not isinstance(leaf, torch.Tensor):
        return shape if isinstance(shape, str) and type(leaf) is int else repr(leaf)
    sizes, strides = list(map(str, leaf.shape)), ""
    if isinstance(shape, TensorShape) and len(shape.sizes) == leaf.ndim:
        sizes = [s if isinstance(s, str) else n for s, n in zip(shape.sizes, sizes, strict=True)]
        strides = "" if shape.strides is None else f" strides {list(shape.strides)}"
    dtype, device = str(leaf.dtype).removeprefix("torch."), leaf.device.type
    return f"{dtype}[{', '.join(sizes)}] on {device}{devices.format_note(leaf)}{strides}"


@functools.lru_cache(maxsize=256)
def _flat_tree(positional: int, names: tuple[str, ...]) -> Any:
    return pytree.tree_structure(((0,) * positional, dict.fromkeys(names, 0)))


def is_plain(tensor: torch.Tensor) -> bool:
    """Tells whether it is dense memory that native code can read as it is."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_neg() or tensor.is_conj()
    if special or tensor.layout != torch.strided:
        return False
    return not (private.has_operator_overrides(tensor) or private.is_zero_tensor(tensor))


@dataclass(frozen=True)
class Dynamic:
    """Asks for a graph that leaves `shapes` open. It must hold for `sizes`, and is traced there.

    With `trials`, `example` takes any sizes. A new graph is then also compared with eager at those
    of them that it holds for, and with each length at 1.
    """

    shapes: Shapes
    sizes: Sizes
    example: Callable[[Sizes], Call]
    trials: Sequence[Sizes] = ()
    kind: str = "dynamic_graph"


@dataclass(frozen=True)
class GraphSpec:
    """What to compile: a model, and example calls of it for each batch size.

    `dynamic` asks for one more graph, which is not for one batch size.
    `axes` holds each tensor argument's batch dimensions, or is None if sizes cannot be padded.
    `scratch` narrows a tensor that the model writes to the part that the examples touch.
    `validate` is called before the first trace, and raises if the model must not be served.
    `validate_trace` is given each trace, and raises if its graphs must not be served.
    `context` surrounds each trace and dummy run of a batch size.
    `opaque_namespace` holds an engine's operators, at which every graph is split.
    `kernels` are operators of ours whose tuned versions entries should hold, called or not.
    `exemptions` are attributes of an engine's classes that stay out of the key.
    `is_generated` is for Dynamo's graph as the model, whose attributes mean nothing to a user.
    `unseen` says what `ingredients` should hold and cannot; each start then traces.
    `settings` are those that shape the model, as the user knows them, to explain a miss.
    """

    model: Callable[..., Any]
    label: str
    batch_sizes: Sequence[int] = ()
    example: Callable[[int], Call] = lambda size: Call(())
    axes: Sequence[Sequence[int]] | None = None
    ingredients: Mapping[str, str] = field(default_factory=dict)
    kv_plan: str | None = None
    scratch: Callable[[torch.Tensor], torch.Tensor] = lambda tensor: tensor
    validate: Callable[[], None] = lambda: None
    validate_trace: Callable[[Any], None] | None = None
    context: Callable[[int], AbstractContextManager[Any]] = nullcontext
    opaque_namespace: str | None = None
    kernels: Sequence[Any] = ()
    exemptions: Sequence[Exemption] = ()
    is_generated: bool = False
    unseen: Sequence[str] = ()
    settings: Mapping[str, str] = field(default_factory=dict)
    dynamic: Dynamic | None = None

    @property
    def buckets(self) -> list[int]:
        return [*self.batch_sizes, *([DYNAMIC] if self.dynamic else [])]

    def buckets_text(self, buckets: Sequence[int]) -> str:
        return batch_sizes_text(buckets, self.dynamic.kind if self.dynamic else "graph")

    def dynamic_of(self, bucket: int) -> Dynamic | None:
        return self.dynamic if bucket == DYNAMIC else None

    def example_of(self, bucket: int) -> Call:
        dynamic = self.dynamic_of(bucket)
        return dynamic.example(dynamic.sizes) if dynamic else self.example(bucket)

    def shapes_of(self, bucket: int, example: Call) -> Shapes:
        """Says which sizes of the bucket's example are open. Its `axes` are called `batch`."""
        if dynamic := self.dynamic_of(bucket):
            return dynamic.shapes
        axes = iter(self.axes or itertools.repeat(()))

        def shape_of(sizes: Sequence[int]) -> TensorShape:
            dims = next(axes)
            return TensorShape(tuple("batch" if d in dims else n for d, n in enumerate(sizes)))

        leaves = [shape_of(x.shape) if torch.is_tensor(x) else None for x in example.leaves]
        return Shapes(("batch",) if self.axes else (), leaves)
