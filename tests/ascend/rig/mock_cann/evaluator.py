"""Runs a GE proto with torch's CPU operators. This checks a graph's wiring, and nothing of CANN."""

import torch

from . import operators
from .ge_operators import ELEMENTWISE, OTHERS, dtype_of

observers = []  # each is called with every operator that runs, its inputs and its outputs


def evaluate(graph, inputs):
    by_name = {op.name: op for op in graph.op}
    values = {}
    [output] = (op for op in graph.op if op.type == "NetOutput")
    # Depth first from the outputs, so an operator that nothing depends on is never run.
    pending = [output]
    while pending:
        op = pending[-1]
        sources = [name.rpartition(":") for name in op.input]
        if waiting := [by_name[name] for name, _, _ in sources if name and name not in values]:
            pending += waiting
            continue
        if pending.pop().name not in values:
            given = [values[n][int(i)] if n else None for n, _, i in sources if i != "-1"]
            given = [
                None if each is None else each.contiguous() for each in given
            ]  # GE has no strides
            result = _run(op, given, inputs)
            values[op.name] = result if isinstance(result, tuple | list) else [result]
            for observe in observers:
                observe(op, given, values[op.name])
    return [value.clone() for value in values[output.name]]


def _run(op, given, inputs):
    from torchair.ge._ge_graph import _ge_proto_dtype_to_ge_dtype

    if op.type == "Data":
        return inputs[op.attr["index"].i]
    if op.type == "Const":
        stored = op.attr["value"].t
        dtype = dtype_of(_ge_proto_dtype_to_ge_dtype(stored.desc.dtype))
        flat = torch.tensor(list(stored.data), dtype=torch.uint8).view(dtype)
        return flat.view(list(stored.desc.shape.dim))
    attributes = _Attributes(op.attr)
    if op.type == "FusedInferAttentionScore":
        named = dict(zip((each.name for each in op.input_desc), given, strict=True))
        names = ("num_heads", "num_key_value_heads", "scale", "input_layout", "block_size")
        attend = operators.with_faults("npu_fused_infer_attention_score", "ge", operators.attention)
        return attend(*given[:3], **{n: attributes[n] for n in names}, **_rest(named))
    if op.type in ELEMENTWISE:
        assert len({t.dtype for t in given}) == 1, f"{op.name} mixes dtypes, which GE refuses"
        return ELEMENTWISE[op.type](*given)
    if op.type not in OTHERS:
        raise NotImplementedError(f"the mock of GE has no {op.type}")
    return OTHERS[op.type](attributes, *given)


def _rest(named):
    names = "atten_mask", "actual_seq_lengths_kv", "block_table", "query_rope", "key_rope"
    return {name: named.get(name) for name in names}


class _Attributes:
    def __init__(self, attributes):
        self._attributes = attributes

    def __getitem__(self, name):
        kind = self._attributes[name].WhichOneof("value")
        value = kind and getattr(self._attributes[name], kind)
        return list(value.i) if kind == "list" else value.decode() if kind == "s" else value
