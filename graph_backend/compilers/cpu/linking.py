"""Joining each run of native calls in a program into one piece.

Reading the weights empties the processor's caches, so Python between the calls is several times
slower than usual: a quarter of a small model's step.
"""

import operator
from collections.abc import Mapping, Sequence
from itertools import groupby

import torch
from torch import fx

from graph_backend.compilers.base import Files, Function, Piece
from graph_backend.compilers.cpu import pieces
from graph_backend.compilers.cpu.recording import NotNativeError, Recorder, tape_files
from graph_backend.compilers.source import execute


@torch.inference_mode(False)
def link(program: fx.Graph, compiled: Sequence[Files]) -> list[Files]:
    tuned = {f"piece_{n}" for n, files in enumerate(compiled) if pieces.WRAPPER not in files}
    if not tuned:
        return []  # pieces then meet only across what stays in Python
    recorder = Recorder()
    functions = {f"piece_{n}": recorder.load(files) for n, files in enumerate(compiled)}
    linked: dict[str, tuple[int, Files]] = {}
    for nodes in _native_runs(program, recorder, functions):
        called = [node.target for node in nodes if node.op == "call_module"]
        piece, inputs, outputs = Piece.cut_out(nodes)
        has_only_tensors = all(map(_is_tensor, inputs + outputs))
        if len(called) < 2 or tuned.isdisjoint(called) or not has_only_tensors:
            continue
        if piece.source not in linked:
            try:
                files = _files(piece, recorder, functions)
            except NotNativeError:
                continue  # one piece's result has to be copied for the next
            linked[piece.source] = len(compiled) + len(linked), files
        with program.inserting_before(nodes[0]):
            name = f"piece_{linked[piece.source][0]}"
            results = program.create_node("call_module", name, tuple(inputs))
            for position, node in enumerate(outputs):
                result = program.call_function(operator.getitem, (results, position))
                result.meta = node.meta
                node.replace_all_uses_with(result)
        for node in reversed(nodes):
            program.erase_node(node)
    return [files for _, files in linked.values()]


def _native_runs(
    program: fx.Graph, recorder: Recorder, functions: Mapping[str, Function]
) -> list[list[fx.Node]]:
    def is_native(node: fx.Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in native
        if node.op != "call_module" or not all(map(_is_tensor, node.all_input_nodes)):
            return False
        given = fx.map_arg(node.args, lambda source: source.meta["spec"].outline())
        try:
            recorder.record(lambda: functions[str(node.target)](*given))
        except NotNativeError:
            return False
        return True

    native: set[fx.Node] = set()
    for node in program.nodes:
        if is_native(node):
            native.add(node)
    return [list(run) for is_in, run in groupby(program.nodes, native.__contains__) if is_in]


def _files(piece: Piece, recorder: Recorder, functions: Mapping[str, Function]) -> Files:
    forward = execute(piece.source, "piece", functions)["forward"]
    inputs = [spec.outline() for spec in piece.inputs]
    calls, results = recorder.record(lambda: forward(*inputs))
    return {"graph.py": piece.source.encode(), **tape_files(piece, inputs, calls, results)}


def _is_tensor(node: fx.Node) -> bool:
    return node.meta.get("spec") is not None
