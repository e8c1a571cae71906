"""Joining each run of native calls in a program into one piece.

Reading the weights empties the processor's caches, so Python between the calls is several times
slower than usual: a quarter of a small model's step.
"""

import operator
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import fx

from graph_backend.compilers.base import Files, Function, Piece
from graph_backend.compilers.cpu import tape
from graph_backend.compilers.cpu.recording import NotNativeError, Recorder
from graph_backend.compilers.cpu.tape_writing import tape_files
from graph_backend.compilers.source import load_forward


@torch.inference_mode(False)
def link(program: fx.Graph, compiled: Sequence[Files], sizes: Mapping[Any, int]) -> list[Files]:
    """Implements `Compiler.link`. `sizes` are a dynamic graph's symbols, with example values."""
    by_name = {f"piece_{n}": files for n, files in enumerate(compiled)}
    tuned = {name for name, files in by_name.items() if Piece.is_operator(files)}
    if not tuned:
        return []  # pieces then meet only across what stays in Python
    recorder = Recorder(sizes)
    functions = {name: recorder.load(files) for name, files in by_name.items()}
    linked: dict[str, tuple[int, Files]] = {}
    for nodes in _native_runs(program, recorder, functions):
        called = [node.target for node in nodes if node.op == "call_module"]
        piece, inputs, outputs = Piece.cut_out(nodes)
        piece = piece.with_sizes(sizes)
        has_only_tensors = all(map(_is_tensor, inputs + outputs))
        if len(called) < 2 or tuned.isdisjoint(called) or not has_only_tensors:
            continue
        if piece.source not in linked:
            try:
                files = _files(piece, recorder, functions)
            except NotNativeError:
                continue  # one piece's result has to be copied for the next
            if piece.sizes:
                files |= tape.with_pieces({str(name): by_name[str(name)] for name in called})
            linked[piece.source] = len(compiled) + len(linked), files
        with program.inserting_before(nodes[0]):
            name = f"piece_{linked[piece.source][0]}"
            results = program.create_node("call_module", name, (*inputs, *piece.sizes))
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
        given = fx.map_arg(node.args, lambda source: source.meta["spec"])
        if (call := f"{node.target}{given}") not in tried:
            try:
                recorder.record(functions[str(node.target)], node.args)
                tried[call] = True
            except NotNativeError:
                tried[call] = False
        return tried[call]

    tried: dict[str, bool] = {}  # layers repeat
    native: set[fx.Node] = set()
    for node in program.nodes:
        if is_native(node):
            native.add(node)
    return [list(run) for is_in, run in groupby(program.nodes, native.__contains__) if is_in]


def _files(piece: Piece, recorder: Recorder, functions: Mapping[str, Function]) -> dict[str, bytes]:
    forward = load_forward(piece.source, functions)
    recording = recorder.record(forward, (*piece.graph.find_nodes(op="placeholder"), *piece.sizes))
    return {"graph.py": piece.source.encode(), **tape_files(piece, recording)}


def _is_tensor(node: fx.Node) -> bool:
    return node.meta.get("spec") is not None
