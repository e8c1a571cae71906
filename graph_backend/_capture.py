"""`capture`: cached graphs for any module."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from graph_backend._errors import InputError
from graph_backend.cache.store import GraphStore
from graph_backend.graphs import buckets
from graph_backend.graphs.dispatch import GraphSet
from graph_backend.graphs.key import ingredients
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.spec import Call, GraphSpec
from graph_backend.settings import load
from graph_backend.settings import parsing as parse

MakeInputs = Callable[[int], Sequence[Any] | torch.Tensor]


def capture(
    model: Callable[..., Any],
    make_inputs: MakeInputs,
    batch_sizes: Iterable[int] = (1, 2, 4),
    cache_dir: str | os.PathLike[str] | None = None,
    compiler: str = "auto",
    extra_key: object = None,
) -> Callable[..., Any]:
    """Build or load one inference graph per batch size, and return them as one function.

    `make_inputs(batch_size)` returns the model's positional arguments for that size. The function
    that is returned takes such arguments for any size up to the largest. `extra_key` joins the
    cache key, for what the model depends on and we cannot see: docs/usage.md has the cases.
    """
    sizes = parse.batch_sizes("batch_sizes", batch_sizes)
    settings = load({"cache_dir": cache_dir, "compiler": compiler})
    if not (callable(model) and callable(make_inputs)):
        raise InputError("capture takes a module, then a function from a batch size to its inputs")
    example, axes = examples(make_inputs, sizes)
    extra, unseen = ingredients.extra(extra_key)
    spec = GraphSpec(model, _label(model), sizes, example, axes, extra, unseen=unseen)
    return GraphSet(load_or_build(spec, settings, GraphStore.of(settings)))


def examples(
    make_inputs: MakeInputs, sizes: Sequence[int]
) -> tuple[Callable[[int], Call], buckets.Axes | None]:
    """A spec's `example` and `axes`."""

    def example(size: int) -> Call:
        arguments = make_inputs(size)
        if isinstance(arguments, torch.Tensor):
            arguments = (arguments,)
        if not isinstance(arguments, tuple | list):
            raise InputError(
                f"make_inputs returned a {type(arguments).__name__}; "
                "it must return a tuple of the model's positional arguments"
            )
        call = Call.of(arguments)
        call.require_plain()
        return call.with_tensors([tensor.contiguous() for tensor in call.tensors])

    def outline(size: int) -> Call:
        call = example(size)  # kept without its memory: it may hold a whole KV cache
        return call.with_tensors([t.new_empty(()).expand(t.shape) for t in call.tensors])

    outlines = {size: outline(size) for size in sizes}
    if len(sizes) == 1:  # it takes two sizes to tell a batch dimension from one of equal length
        try:
            outlines[sizes[0] - 1 or 2] = outline(sizes[0] - 1 or 2)
        except Exception:
            return example, None  # make_inputs owes us only the listed size
    return example, buckets.batch_axes(outlines)


def _label(model: Any) -> str:
    named = getattr(model, "name_or_path", None) or getattr(model, "__name__", None)
    return str(named or type(model).__name__)
