"""Sizes that are known only at a call. In a dynamic graph they are sympy expressions, which stand
in shapes and in operators' arguments wherever another graph has a number."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import fx

from graph_backend import _torch_private as private

CONDITIONS = "conditions.txt"  # what a compiled piece assumes, one Python expression a line


def is_symbolic(size: Any) -> bool:
    return hasattr(size, "free_symbols")


def symbols_in(graph: fx.Graph) -> set[Any]:
    found: set[Any] = set()

    def note(value: Any) -> None:
        found.update(getattr(value, "free_symbols", ()))

    for node in graph.nodes:
        fx.node.map_aggregate((node.args, node.kwargs, tuple(node.meta.get("spec") or ())), note)
    return found


def resolved(arguments: Any, values: Mapping[Any, Any]) -> Any:
    """Computes each symbolic size in `arguments` from `values`: ints, SymInts or FX proxies."""
    return fx.node.map_aggregate(
        arguments, lambda each: private.compute_size(each, values) if is_symbolic(each) else each
    )


def at_arbitrary_values(size: Any) -> int:
    """Gives a size some fixed value, for questions of layout that no symbol's value decides."""
    if not is_symbolic(size):
        return int(size)
    values = {each: 101 + zlib.crc32(each.name.encode()) % 400 for each in size.free_symbols}
    return abs(int(size.subs(values)))


def make_inputs_of(symbols: Iterable[Any], graph: fx.Graph) -> None:
    """Adds an input for each symbol and nodes that compute sizes, as torch's compilers expect."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    calls = [node for node in graph.nodes if node.op != "placeholder"]
    with graph.inserting_before(calls[0]):
        values = {each: fx.Proxy(graph.placeholder(each.name), tracer) for each in symbols}
    for node in calls if values else ():
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.node.map_aggregate(
                resolved((node.args, node.kwargs), values),
                lambda each: each.node if isinstance(each, fx.Proxy) else each,
            )


class Symbols:
    """A SymInt for each symbol, and the conditions that code has put on them since."""

    def __init__(self, tracer: private.FakeTracer, examples: Mapping[Any, int]) -> None:
        self._tracer, self._examples = tracer, examples
        self.values = {
            symbol: tracer.symbol(example, symbol.name, is_length=bool(symbol.is_positive))
            for symbol, example in examples.items()
        }
        self.by_traced = {value.node.expr: symbol for symbol, value in self.values.items()}

    def fake_inputs(self, specs: Iterable[Any]) -> list[Any]:
        """Makes a piece's arguments under the active tracer: its tensors, and then its sizes."""
        return [*(spec.empty(self.values) for spec in specs), *self.values.values()]

    def conditions(self, more: Sequence[Any] = ()) -> list[str]:
        """Returns the conditions as Python, with `more` that are on the tracer's symbols.

        torch asks whether a length is 1 only to choose layouts. That is left out, and lengths of 1
        are settled by comparing with eager.
        """
        guards = (each.xreplace(self.by_traced) for each in self._tracer.conditions())
        named = [each for each in guards if not _holds_from_two(each)]
        named += [each.xreplace(self.by_traced) for each in more]
        try:
            sources = dict.fromkeys(map(private.size_source, named))
        except NotImplementedError:
            return [f"{symbol.name} == {value}" for symbol, value in self._examples.items()]
        return [source for source in sources if source != "True"]

    def files(self) -> dict[str, bytes]:
        return {CONDITIONS: "\n".join(self.conditions()).encode()} if self.values else {}


def _holds_from_two(condition: Any) -> bool:
    """Whether the condition is true whenever each length is at least 2."""
    lengths = {symbol: symbol + 1 for symbol in condition.free_symbols if symbol.is_positive}
    shifted = condition.xreplace(lengths)
    if shifted.is_Relational:
        shifted = shifted.func((shifted.lhs - shifted.rhs).expand(), 0)
    return str(shifted) == "True"
