"""What decides a GE graph's time on a device: its operators, and the bytes that they move."""

import collections
import contextlib
import dataclasses

from mock_cann import evaluator

_EDGES = {"Data", "RefData", "NetOutput"}
# Slices and transposes are not among these: GE has no strides, and copies for them.
_VIEWS = {"Reshape", "Squeeze", "Unsqueeze", "ExpandDims", "Shape", "Identity"}
_MATMULS = {"MatMul", "MatMulV2", "BatchMatMul"}  # these can read a transposed matrix in place


def launched(graph):
    """Those that run at each step. GE computes constants once, and drops what nothing needs."""
    sources = {op.name: [each.rpartition(":")[0] for each in op.input if each] for op in graph.op}
    needed, pending = set(), [op.name for op in graph.op if op.type == "NetOutput"]
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += sources[name]
    varying = {op.name for op in graph.op if op.type in _EDGES}
    while more := {n for n in needed - varying if not varying.isdisjoint(sources[n])}:
        varying |= more
    transposes = {op.name for op in graph.op if op.type == "Transpose"}
    copied = {name for op in graph.op if op.type not in _MATMULS for name in sources[op.name]}
    varying -= transposes - copied
    return [op for op in graph.op if op.name in varying and op.type not in _EDGES | _VIEWS]


def operators(graph):
    return collections.Counter(op.type for op in launched(graph))


@dataclasses.dataclass
class Traffic:
    bytes: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    experts: list = dataclasses.field(default_factory=list)  # in use, at each grouped matmul


@contextlib.contextmanager
def traffic(graph):
    """Of its runs meanwhile. Each operator reads its inputs once, and writes its outputs once."""
    found, names = Traffic(), {op.name for op in launched(graph)}

    def observe(op, inputs, outputs):
        if op.name in names:
            found.bytes[op.type] += _moved(op, inputs, outputs)
        if op.type == "GroupedMatmul":
            found.experts.append(int(inputs[7].count_nonzero()))

    evaluator.observers.append(observe)
    try:
        yield found
    finally:
        evaluator.observers.remove(observe)


def _moved(op, inputs, outputs):
    """Only an operator that is given indices or lengths touches less than a whole tensor."""
    if op.type == "GatherV2":
        return _size(inputs[1]) + 2 * _size(*outputs)
    if op.type == "ScatterNdUpdate":
        return _size(inputs[1]) + 2 * _size(inputs[2])
    if op.type == "KvRmsNormRopeCache":
        return _size(*inputs[:5]) + _size(inputs[0])
    if op.type == "GroupedMatmul":
        x, stack, counts = inputs[0], inputs[1], inputs[7]
        return _size(x, counts, *outputs) + int(counts.count_nonzero()) * _size(stack[0])
    if op.type == "FusedInferAttentionScore":
        named = dict(zip((each.name for each in op.input_desc), inputs, strict=True))
        caches = [*inputs[1:3], named.get("key_rope")]
        distinct = {each.data_ptr(): each for each in caches if each is not None}.values()
        per_token = sum(_size(each[0]) for each in distinct) // op.attr["block_size"].i
        others = [each for each in inputs if all(each is not cache for cache in caches)]
        return _size(*others, *outputs) + per_token * int(named["actual_seq_lengths_kv"].sum())
    return _size(*inputs, *outputs)


def _size(*tensors):
    return sum(each.numel() * each.itemsize for each in tensors if each is not None)
