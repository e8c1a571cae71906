"""A program that prints what only torch can tell."""

from typing import Any

import torch

from graph_backend import _versions
from graph_backend._errors import GraphError
from graph_backend.compilers.cpu import toolchain
from graph_backend.devices import npu
from graph_backend.diagnosis.finding import answer
from graph_backend.kernels.library import KERNELS, absence
from graph_backend.settings import from_variable


def facts() -> dict[str, Any]:
    found: dict[str, Any] = {
        "torch": str(torch.__version__),
        "cxx": toolchain.find_compiler(),
        "cxx_missing": toolchain.why_unavailable(),
        "device": "cpu",
    }
    if found["cxx"]:
        try:
            toolchain.load_library(toolchain.build_library("#include <omp.h>\n#include <span>"))
        except (GraphError, OSError) as error:
            found["cxx_error"] = str(error)
    found["compilers"] = ["fx"] if found["cxx_missing"] else ["inductor", "fx"]
    try:
        npu.torch_npu()
    except GraphError as error:
        return found | ({"npu_error": str(error)} if _versions.installed("torch-npu") else {})
    found |= npu.identity()
    if npu.is_available():
        found |= {"device": "npu", "compilers": ["torchair", "npugraph_ex", "fx"]}
        module = npu.torch_npu().npu
        found |= {"devices": module.device_count(), "memory_bytes": module.mem_get_info()[1]}
        wanted = KERNELS.values() if from_variable("use_vendor_kernels") else ()
        operators = found["operators"] = {}
        for kernel in wanted:
            if kernel.npu and not operators.get(name := kernel.npu.vendor_operator):
                operators[name] = absence(kernel)  # several of ours may use it
    return found


if __name__ == "__main__":
    answer(facts())
