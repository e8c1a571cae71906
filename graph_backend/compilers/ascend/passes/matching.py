"""What all patterns share: reading a graph from a result back to its inputs, and replacing that.

Nodes need `meta["spec"]` and `meta["storages"]`.
"""

import contextlib
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeGuard

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.compilers.base import TensorSpec

aten = torch.ops.aten
# torch-npu traces a cast as an operator of its own.
_CASTS = ("aten::_to_copy", "npu::_npu_dtype_cast", "npu::npu_dtype_cast")
_RESHAPES = {
    *(aten.view.default, aten._unsafe_view.default, aten.reshape.default, aten.clone.default),
    *(aten.unsqueeze.default, aten.squeeze.dim, aten.alias.default, aten.contiguous.default),
}
_RESHAPES_IF_WHOLE = {aten.expand.default, aten.slice.Tensor, aten.select.int}


class NoMatchError(Exception):
    pass


def require(condition: object) -> None:
    if not condition:
        raise NoMatchError


class Rewriter:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self._writers: dict[int, list[fx.Node]] = defaultdict(list)  # by storage
        for node in graph.nodes:
            for target in private.written_arguments(node):
                for storage in target.meta["storages"]:
                    self._writers[storage].append(node)

    def apply(self, pattern: Callable[["Rewriter", fx.Node], None]) -> bool:
        """Tries a pattern on each call, and returns whether it matched any.

        It starts from the end, so that the pattern's longest form is found first. A pattern changes
        the graph only inside `replacing`, and raises no `NoMatchError` from then on.
        """
        has_matched = False
        for node in reversed(self.graph.nodes):  # which skips those that are erased meanwhile
            if node.op == "call_function":
                with contextlib.suppress(NoMatchError), self.graph.inserting_before(node):
                    pattern(self, node)
                    has_matched = True
        return has_matched

    def is_written(self, node: fx.Node) -> bool:
        return any(self._writers_of(node))

    def _writers_of(self, node: fx.Node) -> Iterator[fx.Node]:
        for storage in node.meta["storages"]:
            yield from self._writers.get(storage, ())

    @contextlib.contextmanager
    def replacing(self, results: Sequence[fx.Node], inputs: Iterable[Any]) -> Iterator[None]:
        """Requires that one operator can stand for all calls from `inputs` to `results`.

        The block adds that operator, and those calls are then erased.
        """
        given = {node for node in inputs if isinstance(node, fx.Node)}
        # Later views rely on the layout, and a fused operator gives a contiguous one.
        require(all(not each.meta["spec"] or is_contiguous(each) for each in results))
        inside = _between(results, given)
        # It reads all of its inputs at once.
        first, last = min(inside), max(inside)
        require(not any(first < each < last for node in given for each in self._writers_of(node)))
        for node in inside.difference(results):
            require(all(user in inside or _is_unused(user) for user in node.users))
        yield
        self.erase(sorted(inside))

    def add(self, target: Any, *arguments: Any, **keywords: Any) -> fx.Node:
        """Adds a call. No later pattern looks into it, unless it is `described`."""
        node = self.graph.call_function(target, arguments, keywords)
        node.meta = {"spec": None, "storages": [id(node)], "static": True}
        node.meta["stack_trace"] = node.next.meta.get("stack_trace")
        return node

    def reshape(self, node: fx.Node, *shape: Any) -> fx.Node:
        return self.add(aten.reshape.default, node, list(shape))

    def cast(self, node: fx.Node, dtype: torch.dtype) -> fx.Node:
        if node.meta["spec"] and node.meta["spec"].dtype == dtype:
            return node
        return self.add(aten._to_copy.default, node, dtype=dtype)

    def items(self, node: fx.Node, count: int) -> list[fx.Node]:
        return [self.add(operator.getitem, node, index) for index in range(count)]

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        new.meta = dict(old.meta)
        old.replace_all_uses_with(new)

    def erase(self, nodes: Sequence[fx.Node]) -> None:
        """Erases those that have no user. Writes in place would outlive a search for dead code."""
        for node in reversed(nodes):
            for unused in [user for user in node.users if _is_unused(user)]:
                self.graph.erase_node(unused)
            if not node.users:
                self.graph.erase_node(node)

    def fuse(self, result: fx.Node, target: Any, *arguments: Any) -> None:
        """Puts one call in place of all between its arguments and `result`."""
        with self.replacing([result], arguments):
            self.replace(result, self.add(target, *arguments))


def _between(results: Iterable[fx.Node], inputs: Collection[fx.Node]) -> set[fx.Node]:
    inside, pending = set(), list(results)
    while pending:
        node = pending.pop()
        if node not in inside and node not in inputs:
            require(node.op == "call_function")
            inside.add(node)
            pending += node.all_input_nodes
    return inside


def _is_unused(node: fx.Node) -> bool:
    return node.target is operator.getitem and not node.users


def described(node: fx.Node, like: fx.Node, shape: Sequence[Any], dtype: torch.dtype) -> fx.Node:
    """Gives a new node a contiguous spec, on the device of `like`."""
    node.meta["spec"] = TensorSpec(tuple(shape), (), dtype, spec(like).device).contiguous()
    return node


def is_call(node: Any, *targets: Any) -> TypeGuard[fx.Node]:
    return isinstance(node, fx.Node) and any(node.target is target for target in targets)


def call(node: Any, *targets: Any) -> dict[str, Any]:
    """Requires a call of one of these operators, and returns its arguments by name."""
    require(is_call(node, *targets))
    return private.named_arguments(node)


def item(node: Any, index: int) -> Any:
    """Requires a call's result at this index, and returns that call."""
    require(is_call(node, operator.getitem) and node.args[1] == index)
    return node.args[0]


def spec(node: Any) -> TensorSpec:
    require(isinstance(node, fx.Node) and node.meta["spec"])
    return node.meta["spec"]  # type: ignore[no-any-return]


def shape(node: Any) -> tuple[Any, ...]:
    return spec(node).shape


def is_contiguous(node: fx.Node) -> bool:
    return spec(node).outline().is_contiguous()


def is_last(dimension: Any, node: Any) -> bool:
    """Whether it names the node's last dimension, alone or in a list."""
    last = len(shape(node)) - 1
    return dimension in (-1, last, [-1], [last])


def are_alike(*nodes: Any) -> bool:
    return len({(spec(node).dtype, spec(node).device) for node in nodes}) == 1


def terms(node: Any, target: Any = aten.add.Tensor) -> tuple[Any, Any]:
    """Requires a sum with no `alpha`, or such a difference, and returns its operands."""
    given = call(node, target)
    require(given["alpha"] == 1)
    return given["self"], given["other"]


def factors(node: Any) -> tuple[Any, Any]:
    given = call(node, aten.mul.Tensor)
    return given["self"], given["other"]


def in_either_order(pattern: Callable[[Any, Any], Any], pair: tuple[Any, Any]) -> Any:
    """Matches the operands of a sum or a product as they stand, or else swapped."""
    with contextlib.suppress(NoMatchError):
        return pattern(*pair)
    return pattern(*pair[::-1])


def is_cast(node: Any) -> TypeGuard[fx.Node]:
    target = getattr(node, "target", None)
    if not (isinstance(target, private.OpOverload) and target.name() in _CASTS):
        return False
    return spec(node).device == spec(node.args[0]).device


def before_cast(node: Any) -> Any:
    """Looks through one cast between floating-point dtypes, if there is one."""
    if is_cast(node) and all(spec(each).dtype.is_floating_point for each in (node, node.args[0])):
        return node.args[0]
    return node


def keeps_order(target: Any, arguments: Sequence[Any], before: Any, after: Any) -> bool:
    """Whether a call between these shapes leaves all values, and in their order."""
    if target in _RESHAPES_IF_WHOLE:
        return bool(math.prod(before) == math.prod(after))
    order = list(range(len(before)))
    if target is aten.transpose.int and order:
        first, second = arguments[1:]
        order[first], order[second] = order[second], order[first]
    elif target is aten.permute.default:
        order = [order[dimension] for dimension in arguments[1]]
    else:
        return target in _RESHAPES
    moved = [dimension for dimension in order if before[dimension] != 1]
    return moved == sorted(moved)


def before_reshapes(node: Any) -> Any:
    """Looks through all calls that keep the values and their order."""
    while isinstance(node, fx.Node) and node.args and isinstance(source := node.args[0], fx.Node):
        before, after = source.meta["spec"], node.meta["spec"]
        if not (before and after and keeps_order(node.target, node.args, before[0], after[0])):
            break
        node = source
    return node


def part(node: Any) -> tuple[fx.Node, Any]:
    """Requires a slice of a tensor's last dimension, and returns that tensor and the start."""
    node = node.args[0] if is_call(node, aten.clone.default) else node
    if is_call(node, aten.slice.Tensor):
        given = call(node, aten.slice.Tensor)
        require(given["step"] == 1)
        start = given["start"] or 0
    else:
        require(is_call(node, operator.getitem))
        split, index = node.args
        given = call(split, aten.split.Tensor, aten.split_with_sizes.default)
        sizes = given.get("split_sizes") or [given["split_size"]] * index
        start = sum(sizes[:index])
    require(is_last(given["dim"], node))
    return given["self"], start


def whole_of_halves(first: Any, second: Any) -> fx.Node:
    """Requires the two halves of a tensor's last dimension, and returns that tensor."""
    whole, (*leading, half) = part(first)[0], shape(first) or (0,)
    require((part(first), part(second)) == ((whole, 0), (whole, half)))
    require(shape(second) == shape(first) and shape(whole) == (*leading, 2 * half))
    return whole
