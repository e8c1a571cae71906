"""torchair's binding to GE.

Like GE, it serves one device, ties a graph to its first stream, prints to stdout, leaves files in
the working folder, and keeps compile results in a folder that it indexes by full path.
"""

import collections
import ctypes
import enum
import hashlib
import importlib.util
import json
import os
from pathlib import Path

import torch

from . import evaluator
from .limits import require
from .operators import on_host

events = collections.Counter()
_session = {}
_ON_HOST, _NZ = 0, 29
loaded = []  # the proto and options of each graph
TorchDataType = enum.Enum(
    "TorchDataType",
    "BOOL UINT8 INT8 INT16 UINT16 INT32 UINT32 INT64 UINT64 BF16 FLOAT16 FLOAT32 FLOAT64 "
    "COMPLEX64 COMPLEX128",
)


def InitializeGraphEngine(options):
    for name in ("attr", "decorator", "scipy"):
        require(importlib.util.find_spec(name), f"EC0010: Failed to import Python module {name}")
    if not _session:
        _session["device"] = torch.device("npu", int(options["ge.exec.deviceId"]))
        _session["work"] = Path(os.environ.get("ASCEND_WORK_PATH", ".")).resolve()


def FinalizeGraphEngine():
    pass


def GetNpuStorageSizes(tensor):
    return list(tensor.shape)


def check_cann_compat(operator, inputs, attributes):
    return ""


def get_registered_ir_def(name):
    return "None", [], [], []


class TorchNpuGraphBase:
    def __init__(self, name):
        self._is_compiled, self._stream = False, None

    def load(self, serialized, options, placements, output_dtypes, executor):
        from torchair._ge_concrete_graph.ge_ir_pb2 import ModelDef

        self._graph, self._options = ModelDef.FromString(serialized).graph[0], dict(options)
        inputs = (op.output_desc[0].attr for op in self._graph.op if op.type == "Data")
        is_nz = ["format_for_int" in each and each["format_for_int"].i == _NZ for each in inputs]
        compiled_for = [op.name for op in self._graph.op], is_nz
        self._binary = hashlib.sha256(repr(compiled_for).encode()).digest()
        self._placements = list(placements)
        loaded.append((self._graph, self._options))

    def set_hint_shape(self, inputs, outputs):
        self._shapes = inputs  # a dynamic size is -1

    def compile(self):
        self._is_compiled = True
        if "ge.graph_compiler_cache_dir" not in self._options:
            self._build()
            return
        folder = Path(self._options["ge.graph_compiler_cache_dir"])
        index = folder / f"{self._options['ge.graph_key']}.idx"
        index.with_suffix(".lock").touch()
        if index.exists() and not os.environ.get("MOCK_NPU_IGNORES_MOVED_RESULTS"):
            [result] = json.loads(index.read_text())["cache_file_list"]
            assert Path(result["cache_file_name"]).read_bytes() == self._binary, "another graph's"
            events["reused"] += 1
            return
        (binary := folder / f"{index.stem}_20260101000000.om").write_bytes(self._binary)
        result = {"cache_file_name": str(binary), "graph_key": index.stem}
        index.write_text(json.dumps({"cache_file_list": [result]}))
        self._build()

    def _build(self):
        ctypes.CDLL(None).printf(b".")  # with no newline, and into C's own buffer
        (_session["work"] / "kernel_meta").mkdir(parents=True, exist_ok=True)
        events["compiled"] += 1

    def run(self, arguments):
        assert self._is_compiled
        inputs, assigned, _ = arguments
        device, stream = _session["device"], torch.npu.current_stream()
        self._stream = self._stream or stream
        require(stream.device == device, f"a stream of GE's device {device}, not {stream.device}")
        require(stream == self._stream, "Unsupported run graph with different stream.")
        require(not torch.npu.is_current_stream_capturing(), "a stream that is not captured")
        for tensor, placement in zip(inputs, self._placements, strict=True):
            place = torch.device("cpu") if placement == _ON_HOST else device
            require(tensor.device == place, f"an input on {place}, not {tensor.device}")
            require(tensor.is_contiguous(), "contiguous inputs")
        for tensor, shape in zip(inputs, self._shapes, strict=True):
            if not shape:
                continue  # also for an internal format, whose shape the vendor leaves to GE
            fits = all(size in (-1, given) for size, given in zip(shape, tensor.shape, strict=True))
            require(fits, f"an input of shape {shape}, not {list(tensor.shape)}")
        with torch._C.DisableTorchFunction():
            computed = evaluator.evaluate(self._graph, list(map(on_host, inputs)))
            outputs = [
                torch.empty(value.shape, dtype=value.dtype, device=device)
                if target is None
                else target
                for value, target in zip(computed, assigned or [None] * len(computed), strict=True)
            ]
            for output, value in zip(outputs, computed, strict=True):
                require(output.shape == value.shape, "an output of the shape that it computes")
                on_host(output).copy_(value)
        return outputs
