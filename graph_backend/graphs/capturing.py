"""The body of `capture`, which learns from the example inputs what sizes may vary."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend._errors import InputError
from graph_backend.cache.layered import Cache
from graph_backend.graphs.captured import Captured, Server
from graph_backend.graphs.key import ingredients
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.shapes import Shapes, Size, Sizes, TensorShape
from graph_backend.graphs.spec import Call, Dynamic, GraphSpec
from graph_backend.settings import load
from graph_backend.settings import parsing as parse

MakeInputs = Callable[..., Sequence[Any] | Mapping[str, Any] | torch.Tensor]
_EXAMPLE_LENGTH = 16  # short, since each start runs the model on it


def capture(
    model: Callable[..., Any],
    make_inputs: MakeInputs,
    batch_sizes: Iterable[int],
    options: Mapping[str, Any],
    extra_key: object,
    max_length: int | None,
) -> Captured:
    sizes = parse.batch_sizes("batch_sizes", batch_sizes)
    settings = load(options)
    if not (callable(model) and callable(make_inputs)):
        raise InputError("capture takes a module, then a function from a batch size to its inputs")
    _require_arguments(make_inputs, with_length=max_length is not None)
    extra, unseen = ingredients.extra(extra_key)
    if transform := private.transform_in_effect():
        unseen.append(f"{transform} is in effect")
    spec = GraphSpec(model, _label(model), ingredients=extra, unseen=unseen)
    load_graphs = functools.partial(load_or_build, settings=settings, cache=Cache.of(settings))
    if max_length is None:
        example, axes = functools.partial(_call, make_inputs), _batch_axes(make_inputs, sizes)
        spec = replace(spec, batch_sizes=sizes, example=example, axes=axes)
        return Captured(Server(spec, load_graphs, extra_key))

    longest = parse.length("max_length", max_length)
    dynamic = _dynamic(make_inputs, longest)
    batch, length = dynamic.sizes
    # If the model takes another path at one of these, it is compiled now and not while serving.
    edges = (sizes[0], length), (sizes[-1], length), (batch, longest)
    spec = replace(spec, dynamic=dynamic)
    return Captured(Server(spec, load_graphs, extra_key, {"length": longest}, edges))


def _call(make_inputs: MakeInputs, *sizes: int) -> Call:
    arguments = make_inputs(*sizes)
    if isinstance(arguments, torch.Tensor):
        call = Call((arguments,))
    elif isinstance(arguments, tuple | list):
        call = Call.of(arguments)
    elif isinstance(arguments, Mapping) and all(isinstance(name, str) for name in arguments):
        call = Call.of((), arguments)
    else:
        raise InputError(
            f"make_inputs returned a {type(arguments).__name__}; it must return a tuple of the "
            "model's positional arguments, or a dict from names to its keyword arguments"
        )
    call.require_plain()
    return call.with_tensors([tensor.contiguous() for tensor in call.tensors])


def _outline(make_inputs: MakeInputs, *sizes: int) -> Call:
    """Makes an example without its memory, since it may hold a whole KV cache."""
    call = _call(make_inputs, *sizes)
    return call.with_tensors([t.new_empty(()).expand(t.shape) for t in call.tensors])


def _open_shapes(symbols: tuple[str, ...], examples: Mapping[Sizes, Call]) -> Shapes | None:
    """Finds the sizes that follow each symbol. Returns None if anything else changes with them."""
    by_values = dict(zip(zip(*examples, strict=True), symbols, strict=True))

    def size_of(*values: int) -> Size:
        return by_values.get(values, values[0])

    def shape_of(*leaves: Any) -> TensorShape | str | None:
        if isinstance(leaves[0], torch.Tensor):
            return TensorShape(tuple(map(size_of, *(getattr(x, "shape", ()) for x in leaves))))
        return by_values.get(leaves) if type(leaves[0]) is int else None

    shapes = Shapes(symbols, list(map(shape_of, *(call.leaves for call in examples.values()))))
    is_regular = len({tuple(call.describe(shapes)) for call in examples.values()}) == 1
    return shapes if is_regular and shapes.has_each_symbol else None


def _batch_axes(make_inputs: MakeInputs, sizes: Sequence[int]) -> list[list[int]] | None:
    """Finds each tensor's batch dimensions. Returns None if the arguments cannot be padded."""
    examples: dict[Sizes, Call] = {(size,): _outline(make_inputs, size) for size in sizes}
    if len(sizes) == 1:  # it takes two sizes to tell a batch dimension from one of equal length
        other = sizes[0] - 1 or 2
        try:
            examples[other,] = _outline(make_inputs, other)
        except Exception:
            return None  # make_inputs owes us only the listed size
    shapes = _open_shapes(("batch",), examples)
    return shapes.axes if shapes and "batch" not in shapes.leaves else None  # an int has no rows


def _dynamic(make_inputs: MakeInputs, longest: int) -> Dynamic:
    length = min(_EXAMPLE_LENGTH, longest)
    sizes, others = (2, length), (3, length - 1)
    examples: dict[Sizes, Call] = {at: _outline(make_inputs, *at) for at in (sizes, others)}
    if not (shapes := _open_shapes(("batch", "length"), examples)):
        given = (f"make_inputs{at} gives ({call.text()})" for at, call in examples.items())
        raise InputError(
            f"{', and '.join(given)}; each size must be fixed, the batch size or the length, "
            "and both of those must occur"
        )
    trial = 3, min(2 * length + 5, longest)
    return Dynamic(shapes, sizes, lambda at: _call(make_inputs, *at), [trial])


def _require_arguments(make_inputs: MakeInputs, *, with_length: bool) -> None:
    try:
        inspect.signature(make_inputs).bind(*range(1 + with_length))
    except ValueError:
        return  # a builtin, which has no signature to ask
    except TypeError:
        raise InputError(
            "make_inputs must take (batch_size, length) with max_length, and (batch_size) "
            "without it; change one or the other"
        ) from None


def _label(model: Any) -> str:
    with contextlib.suppress(Exception):  # a `__getattr__` may raise anything
        if named := getattr(model, "name_or_path", None) or getattr(model, "__name__", None):
            return str(named)
    return type(model).__name__
