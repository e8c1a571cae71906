"""torchair's native module. Like GE, it keeps compile results in a folder, indexed by full path."""

import collections
import enum
import hashlib
import json
from pathlib import Path

from . import evaluator

events = collections.Counter()
loaded = []  # the proto and options of each graph
TorchDataType = enum.Enum(
    "TorchDataType",
    "BOOL UINT8 INT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 BF16 FLOAT16 FLOAT32 FLOAT64 "
    "COMPLEX64 COMPLEX128",
)


def InitializeGraphEngine(options):
    events["initialised"] += 1


def FinalizeGraphEngine():
    events["finalised"] += 1


def check_cann_compat(operator, inputs, attributes):
    return ""


def get_registered_ir_def(name):
    return "None", [], [], []


class TorchNpuGraphBase:
    def __init__(self, name):
        self._is_compiled = False

    def load(self, serialized, options, placements, output_dtypes, executor):
        from torchair._ge_concrete_graph.ge_ir_pb2 import ModelDef

        self._graph, self._options = ModelDef.FromString(serialized).graph[0], dict(options)
        self._binary = hashlib.sha256(repr([op.name for op in self._graph.op]).encode()).digest()
        loaded.append((self._graph, self._options))

    def set_hint_shape(self, inputs, outputs):
        assert all(size >= 0 for shape in inputs for size in shape), "a dynamic shape"

    def compile(self):
        self._is_compiled = True
        if "ge.graph_compiler_cache_dir" not in self._options:
            events["compiled"] += 1
            return
        folder = Path(self._options["ge.graph_compiler_cache_dir"])
        index = folder / f"{self._options['ge.graph_key']}.idx"
        index.with_suffix(".lock").touch()
        if index.exists():
            [result] = json.loads(index.read_text())["cache_file_list"]
            assert Path(result["cache_file_name"]).read_bytes() == self._binary, "another graph's"
            events["reused"] += 1
            return
        (binary := folder / f"{index.stem}_20260101000000.om").write_bytes(self._binary)
        result = {"cache_file_name": str(binary), "graph_key": index.stem}
        index.write_text(json.dumps({"cache_file_list": [result]}))
        events["compiled"] += 1

    def run(self, arguments):
        assert self._is_compiled
        inputs, assigned, _ = arguments
        assert all(tensor.is_contiguous() for tensor in inputs), "GE reads plain memory"
        outputs = evaluator.evaluate(self._graph, inputs)
        for index, target in enumerate(assigned):
            if target is not None:
                outputs[index] = target.copy_(outputs[index])
        return outputs
