"""From a function that makes example inputs to the graphs that `capture` returns."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from graph_backend import _torch_private as private
from graph_backend._errors import InputError
from graph_backend.cache.store import GraphStore
from graph_backend.graphs import buckets
from graph_backend.graphs.captured import Captured
from graph_backend.graphs.checked import NoGraphError
from graph_backend.graphs.dispatch import GraphSet
from graph_backend.graphs.dynamic import DynamicGraphSet
from graph_backend.graphs.key import ingredients
from graph_backend.graphs.load import LoadedGraphs
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.server import Server
from graph_backend.graphs.shapes import Shapes, Size, Sizes, TensorShape
from graph_backend.graphs.spec import Call, Dynamic, GraphSpec
from graph_backend.settings import load
from graph_backend.settings import parsing as parse

MakeInputs = Callable[..., Sequence[Any] | Mapping[str, Any] | torch.Tensor]
_SYMBOLS = ("batch", "length")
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
    load_graphs = functools.partial(load_or_build, settings=settings, store=GraphStore.of(settings))
    if max_length is None:
        example, axes = _examples(make_inputs, sizes)
        spec = replace(spec, batch_sizes=sizes, example=example, axes=axes)
        return Captured(Server(spec, load_graphs, GraphSet, extra_key))

    longest = parse.length("max_length", max_length)
    spec = replace(spec, dynamic=(dynamic := _dynamic(make_inputs, longest)))
    batch, length = dynamic.sizes

    def dispatcher(loaded: LoadedGraphs) -> DynamicGraphSet:
        graphs = DynamicGraphSet(loaded, load_graphs, {"length": longest})
        # Now rather than while serving, if the model takes another path at one of these.
        for edge in ((sizes[0], length), (sizes[-1], length), (batch, longest)):
            with contextlib.suppress(NoGraphError):  # the first such call says so
                graphs.cover(edge)
        return graphs

    return Captured(Server(spec, load_graphs, dispatcher, extra_key))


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


def _outline(call: Call) -> Call:
    """Without its memory: it may hold a whole KV cache."""
    return call.with_tensors([t.new_empty(()).expand(t.shape) for t in call.tensors])


def _examples(
    make_inputs: MakeInputs, sizes: Sequence[int]
) -> tuple[Callable[[int], Call], buckets.Axes | None]:
    """A spec's `example` and `axes`."""
    example = functools.partial(_call, make_inputs)
    outlines = {size: _outline(example(size)) for size in sizes}
    if len(sizes) == 1:  # it takes two sizes to tell a batch dimension from one of equal length
        try:
            outlines[sizes[0] - 1 or 2] = _outline(example(sizes[0] - 1 or 2))
        except Exception:
            return example, None  # make_inputs owes us only the listed size
    return example, buckets.batch_axes(outlines)


def _dynamic(make_inputs: MakeInputs, longest: int) -> Dynamic:
    length = min(_EXAMPLE_LENGTH, longest)
    sizes, other_sizes = (2, length), (3, length - 1)
    call, other = (_outline(_call(make_inputs, *each)) for each in (sizes, other_sizes))
    symbols = dict(zip(zip(sizes, other_sizes, strict=True), _SYMBOLS, strict=True))

    def open_size(*values: int) -> Size:
        return symbols.get((values[0], values[1]), values[0])

    def shape_of(leaf: Any, other_leaf: Any) -> TensorShape | str | None:
        if isinstance(leaf, torch.Tensor):
            other_shape = getattr(other_leaf, "shape", ())
            return TensorShape(tuple(map(open_size, leaf.shape, other_shape)))
        return symbols.get((leaf, other_leaf)) if type(leaf) is int else None

    shapes = Shapes(_SYMBOLS, list(map(shape_of, call.leaves, other.leaves)))
    is_regular = buckets.describe_dynamic(call, shapes) == buckets.describe_dynamic(other, shapes)
    if not (is_regular and shapes.has_each_symbol):
        given = (buckets.signature_text(c, buckets.describe_call(c)) for c in (call, other))
        raise InputError(
            f"make_inputs{sizes} gives ({next(given)}), and make_inputs{other_sizes} gives "
            f"({next(given)}); each size must be fixed, the batch size or the length, and both "
            "of those must occur"
        )

    def example(at: Sizes) -> Call:
        return _call(make_inputs, *at)

    return Dynamic(shapes, sizes, example, trials=[(3, min(2 * length + 5, longest))])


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
