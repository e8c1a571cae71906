"""Splitting a graph into pieces for a compiler, and the program that calls them in order.

Whatever a compiler could get subtly wrong stays in the program and runs as in eager mode: other
libraries' operators, random numbers, writes to inputs, and views whose aliasing can be observed.
A compiler of whole graphs also takes those operators, and the writes to a model's own state.
"""

import operator
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.compilers.base import Compiler, Piece
from graph_backend.graphs import strings
from graph_backend.graphs.spec import GraphSpec
from graph_backend.kernels.library import KERNELS


def partition(
    graph: fx.Graph, compiler: Compiler, spec: GraphSpec, sizes: Mapping[Any, int]
) -> tuple[fx.Graph, list[Piece]]:
    """Returns a graph that calls `piece_0`, `piece_1`, ..., and those pieces.

    `sizes` are a dynamic graph's symbols, with their values in the example.
    """
    operations = [node for node in graph.nodes if node.op == "call_function"]
    eager = _eager_nodes(graph, operations, compiler, spec.opaque_namespace)
    program = fx.Graph()
    values: dict[fx.Node, Any] = {}
    for node in graph.nodes:
        if node.op in ("placeholder", "get_attr"):
            values[node] = program.node_copy(node)
    pieces: dict[object, tuple[int, Piece]] = {}
    is_shared = bool(sizes) or not compiler.binds_weights()

    def call(piece: Piece, arguments: Any) -> fx.Node:
        name = piece.source if is_shared else len(pieces)
        index, _ = pieces.setdefault(name, (len(pieces), piece))
        given = fx.map_arg(tuple(arguments), values.__getitem__)
        return program.create_node("call_module", f"piece_{index}", (*given, *piece.sizes))

    for is_eager, run in groupby(operations, eager.__contains__):
        nodes = list(run)
        if is_eager:
            for node in nodes:
                if compiler.has_kernel_for(node):
                    values[node] = call(Piece(fx.Graph(), node.target), node.args)
                else:
                    values[node] = program.node_copy(node, values.__getitem__)
            continue
        piece, inputs, outputs = Piece.cut_out(nodes)
        if outputs or any(map(private.written_arguments, nodes)):
            results = call(piece.with_sizes(sizes), inputs)
            for position, node in enumerate(outputs):
                values[node] = program.call_function(operator.getitem, (results, position))
    for extra in own_kernels(compiler, spec):
        pieces.setdefault(extra.source, (len(pieces), extra))
    for node, value in values.items():
        value.meta = node.meta
    program.node_copy(graph.output_node(), values.__getitem__)
    strings.conceal(program)
    return program, [piece for _, piece in pieces.values()]


def own_kernels(compiler: Compiler, spec: GraphSpec) -> list[Piece]:
    """Returns the tuned kernels that each entry holds, whether or not its graph calls them."""
    return [Piece(fx.Graph(), each) for each in spec.kernels if each in compiler.own_kernels]


def refused_calls(graph: fx.Graph, compiler: Compiler) -> list[str]:
    """Names each kind of call that the compiler leaves out, with its first line of code."""
    calls: dict[tuple[Any, str], str] = {}
    for node in graph.nodes:
        if node.op == "call_function" and (reason := _refusal(node, compiler)):
            line = node.meta.get("stack_trace") or "the model"
            calls.setdefault((node.target, reason), f"{node.target} at {line} ({reason})")
    return list(calls.values())


def written_inputs(graph: fx.Graph) -> list[int]:
    written = private.written_storages(graph)
    inputs = graph.find_nodes(op="placeholder")
    return [index for index, node in enumerate(inputs) if node.meta["storages"][0] in written]


def _eager_nodes(
    graph: fx.Graph, operations: Sequence[fx.Node], compiler: Compiler, opaque: str | None
) -> set[fx.Node]:
    """Returns the calls that must run between pieces."""
    whole = compiler.whole_graph
    creators: dict[int, fx.Node] = {}
    views: dict[int, list[fx.Node]] = defaultdict(list)
    writers: dict[int, list[fx.Node]] = defaultdict(list)
    for node in graph.nodes:
        for storage in node.meta.get("storages", ()):
            creators.setdefault(storage, node)
            views[storage].append(node)
        for storage in private.storages_written_by(node):
            writers[storage].append(node)
    returned = Counter(
        storage for node in graph.output_node().all_input_nodes for storage in node.meta["storages"]
    )

    def is_observable(storage: int) -> bool:
        is_input = creators[storage].op != "call_function"
        return is_input or returned[storage] > 1 or any(w in eager for w in writers[storage])

    def may_write(node: fx.Node, storage: int) -> bool:
        creator = creators[storage]
        if run_of.get(creator) == run_of[node]:
            return True
        # Other arguments may overlap in ways that a compiler cannot see.
        is_state = creator.meta.get("fixed") or node.target in KERNELS
        return bool(whole and creator.op == "placeholder" and is_state) and eager.isdisjoint(
            views[storage]
        )

    def must_be_eager(node: fx.Node) -> bool:
        here = run_of[node]
        if not all(may_write(node, storage) for storage in private.storages_written_by(node)):
            return True
        if node.target is operator.getitem and node.args[0] in eager:
            return True
        if all(run_of.get(user) == here for user in node.users):
            return False
        if node.meta["spec"] is None:  # a list of tensors cannot leave a piece
            return True
        storage = node.meta["storages"][0]
        source = node.args[0] if node.target is operator.getitem else node
        is_view = creators[storage] is not source or source.meta["storages"].count(storage) > 1
        return is_view and is_observable(storage)

    eager = {node for node in operations if not _is_compilable(node, whole)}
    eager |= {node for node in operations if _refusal(node, compiler) is not None}
    eager |= {node for node in operations if getattr(node.target, "namespace", "") == opaque}
    while True:  # each new cut can expose more
        runs = enumerate(groupby(operations, eager.__contains__))
        run_of = {node: index for index, (is_eager, run) in runs if not is_eager for node in run}
        if not (more := {node for node in run_of if must_be_eager(node)}):
            return eager
        eager |= more


def _refusal(node: fx.Node, compiler: Compiler) -> str | None:
    if not strings.may_be_secret(node):
        return compiler.refusal(node)
    is_split = compiler.whole_graph and _is_compilable(node, whole=True)
    return "its string argument may be a secret, which is not stored" if is_split else ""


def _is_compilable(node: fx.Node, whole: bool) -> bool:
    for value in (node, *node.all_input_nodes):
        spec = value.meta["spec"]
        if not value.meta["static"] or (spec and spec.dtype.is_complex):
            return False
    if node.target is operator.getitem:
        return True
    if not isinstance(node.target, private.OpOverload) or _is_random(node, node.target):
        return False
    if whole and node.target in KERNELS:
        return True
    return bool(node.meta["storages"]) and (whole or node.target.namespace in ("aten", "prims"))


def _is_random(node: fx.Node, target: private.OpOverload) -> bool:
    if torch.Tag.nondeterministic_seeded not in target.tags:
        return False
    arguments = private.named_arguments(node)
    return arguments.get("dropout_p") != 0 and arguments.get("train") is not False
