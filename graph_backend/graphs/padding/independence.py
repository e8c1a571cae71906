"""Proving that a batch may be run in parts: no row depends on another row, or on its own place.

Padding asks less, since it only adds rows at the end. Here, whatever is not proven is refused.
"""

from torch import fx

from graph_backend import _torch_private as private
from graph_backend.graphs.padding import operators
from graph_backend.graphs.padding.operators import name_of
from graph_backend.graphs.padding.rows import RowFlow

_VIEWS = (operators.REARRANGEMENTS - {"copy"}) | operators.RESHAPES
_SPREADING = (operators.FACTORIES - {"arange", "eye"}) | {"expand", "repeat"}


def rows_are_independent(flow: RowFlow) -> bool:
    if flow.lost:
        return False
    row_numbers: set[fx.Node] = set()  # `arange(batch)`, and views of it
    inputs = {node.meta["storages"][0]: node for node in flow.graph.find_nodes(op="placeholder")}
    for node, dimensions in flow.row_dimensions.items():
        if len(dimensions) > 1:
            return False
        if not isinstance(node.target, private.OpOverload):
            continue
        written = private.storages_written_by(node)
        if any(each in inputs and not flow.row_dimensions.get(inputs[each]) for each in written):
            return False  # state, which each part would write again
        numbered = row_numbers.intersection(node.all_input_nodes)
        if (dimensions and _counts_from_zero(node, flow)) or (numbered and _is_view_of_all(node)):
            row_numbers.add(node)
        elif numbered:
            if not _takes_own_row(node, numbered, flow):
                return False
        elif not _works_row_by_row(node, flow):
            return False
    return row_numbers.isdisjoint(flow.graph.output_node().all_input_nodes)


def _is_view_of_all(node: fx.Node) -> bool:
    if name_of(node) != "slice":
        return name_of(node) in _VIEWS
    return bool(node.meta["spec"].shape == node.all_input_nodes[0].meta["spec"].shape)


def _counts_from_zero(node: fx.Node, flow: RowFlow) -> bool:
    if name_of(node) != "arange":
        return False
    given = private.named_arguments(node)
    return (given.get("start", 0), given["end"], given.get("step", 1)) == (0, flow.batch_size, 1)


def _takes_own_row(node: fx.Node, numbered: set[fx.Node], flow: RowFlow) -> bool:
    """Tells whether it has the form `mask[arange(batch)[:, None], positions]`."""
    if name_of(node) != "index" or private.written_arguments(node):
        return False
    given = private.named_arguments(node)
    source = given["self"]
    places = [at for at, index in enumerate(given["indices"]) if index in numbered]
    return (
        source not in numbered
        and places == list(flow.row_dimensions[source])
        and source.meta["spec"].shape[places[0]] == flow.batch_size
    )


def _works_row_by_row(node: fx.Node, flow: RowFlow) -> bool:
    if operators.is_foreign(node) or operators.is_random(node):
        return False
    sources = [source for source in node.all_input_nodes if flow.row_dimensions[source]]
    if not sources:
        return not flow.row_dimensions[node] or name_of(node) in _SPREADING
    if _is_view_of_all(node):
        return True  # and it has not lost the rows
    if any(not flow.row_dimensions[target] for target in private.written_arguments(node)):
        return False
    for source in sources:
        along = operators.ordered_dimensions(node, source)
        along.update(operators.mixed_dimensions(node, source))
        if not along.isdisjoint(flow.row_dimensions[source]):
            return False
    return True
