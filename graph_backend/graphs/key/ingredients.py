"""All that is in a graph's key. It is made with no trace.

Left out on purpose: the weights' values, which are inputs of the graph; paths, host names and a
device's index, which differ from pod to pod; and the C++ compiler, which a server may lack.
"""

import functools
import os
import re
import sys
from collections.abc import Mapping

import torch

import graph_backend
from graph_backend.cache import harmless
from graph_backend.cache.document import FORMAT_VERSION
from graph_backend.cache.key import GraphKey, digest, digest_json
from graph_backend.compilers.base import Compiler
from graph_backend.devices import npu
from graph_backend.graphs.key import origin
from graph_backend.graphs.key.describe import Description, Shared
from graph_backend.graphs.key.snapshot import ModelSnapshot
from graph_backend.graphs.modes import Modes
from graph_backend.graphs.spec import GraphSpec

_INDEX = re.compile(r"\.\d+(?=\.|$)")
_LONGEST_FACT = 200
_MOST_NAMED = 2000


class Keys:
    """The keys of one model's graphs, which differ by batch size and compiler."""

    def __init__(self, spec: GraphSpec, snapshot: ModelSnapshot, device: str) -> None:
        self._toolchain = toolchain()
        self._device = npu.identity() if device == "npu" else {}
        self._modes = Modes.current(device).for_key()
        self._model = {"structure": digest_json(snapshot.facts)}
        if not spec.is_generated:
            self._model |= _named(snapshot.facts)
        self._inputs = {size: _inputs(spec, size) for size in spec.buckets}
        self._identity = functools.cache(lambda compiler: compiler.identity())
        self._spec = spec

    def of(self, batch_size: int, compiler: Compiler) -> GraphKey:
        return GraphKey(
            {
                **self._toolchain,  # the versions of the format, Python, torch and this package
                **self._device,  # torch-npu, CANN, the driver and the chip
                **self._modes,  # process-wide switches, such as autocast
                **self._model,  # all that the model holds
                **self._spec.ingredients,  # the KV size, vLLM's settings and rank, or `extra_key`
                **self._identity(compiler),  # CPU features, or the vendor's options and operators
                "compiler": compiler.name,
                "batch_size": str(batch_size),
                "inputs": self._inputs[batch_size],  # shapes, dtypes and scalars
            }
        )

    @property
    def model_digest(self) -> str:
        """It is the same for every batch size and compiler."""
        return digest_json(
            [self._toolchain, self._modes, self._model, dict(self._spec.ingredients)]
        )


def toolchain() -> dict[str, str]:
    return {
        "format": str(FORMAT_VERSION),
        "python": f"{sys.implementation.name} {sys.version_info.major}.{sys.version_info.minor}",
        "torch": str(torch.__version__),
        "ascend_graph": f"{graph_backend.__version__} {_own_source()}",
    }


def _named(facts: Mapping[str, str]) -> dict[str, str]:
    """Returns the model's facts for `explain` and `show`, with repeated layers merged."""
    groups: dict[str, list[str]] = {}
    for path, fact in facts.items():
        if path.startswith("model"):
            groups.setdefault(_INDEX.sub(".*", path), []).append(fact)
    outermost = sorted(groups, key=lambda name: name.count("."))[:_MOST_NAMED]
    return {name: _merged(groups[name]) for name in outermost}


def extra(value: object) -> tuple[dict[str, str], list[str]]:
    """Describes `extra_key`, with its tensors by value. Also returns what cannot be described."""
    description = Description(Shared(exemptions=()))
    description.add("extra_key", value)
    facts, unknown = description.facts, list(description.unknown.values())
    for path, tensor in description.tensors.items():
        with description.failing_closed(path):
            facts[path] += repr(tensor.tolist())
    for deferred in description.deferred.values():
        if deferred.kind == "function" and deferred.owner.__closure__:
            unknown.append(f"{deferred.path} is a closure")
    # Always hashed, since a number here may be a PIN.
    return {"extra_key": "None" if value is None else digest_json(facts)}, unknown


def _inputs(spec: GraphSpec, batch_size: int) -> str:
    call = spec.example_of(batch_size)
    described = "; ".join(map(harmless.value, call.describe(spec.shapes_of(batch_size, call))))
    if spec.axes or spec.dynamic_of(batch_size):
        return described  # the tensors are contiguous, or their shapes give the strides
    return f"{described}; strides {[tensor.stride() for tensor in call.tensors]}"


def _merged(facts: list[str]) -> str:
    is_one = len(facts[0]) <= _LONGEST_FACT and facts.count(facts[0]) == len(facts)
    return facts[0] if is_one else digest(" ".join(facts))


@functools.cache
def _own_source() -> str:
    """The version alone would miss edits between releases. Two folders shape no graph."""
    contents = []
    for folder, subfolders, names in os.walk(origin.PACKAGE):
        subfolders[:] = sorted(set(subfolders) - {"cli", "diagnosis", "__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".cpp", ".h")):
                with open(os.path.join(folder, name), "rb") as file:
                    contents.append(file.read())
    return digest(b"".join(contents))[:12]
