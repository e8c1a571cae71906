"""A program that imports torch, and reports the versions, compilers and devices that it finds."""

import importlib
from collections.abc import Callable
from typing import Any

import torch

from graph_backend import _requirements, _versions
from graph_backend._errors import GraphError, summary
from graph_backend.compilers import registry
from graph_backend.diagnosis.finding import answer
from graph_backend.settings import from_variable


def facts() -> dict[str, Any]:
    found: dict[str, Any] = {"torch": str(torch.__version__)}
    if error := _import_error("graphs.build.builder", _requirements.require_torch):
        return found | {"graphs_error": error}
    if error := _import_error("runner.start.full", _requirements.require_transformers):
        found["runner_error"] = error
    return found | _compilers_and_devices()


def _import_error(module: str, require: Callable[[], None]) -> str | None:
    try:
        require()
        with _requirements.naming_the_tested_version():
            importlib.import_module(f"graph_backend.{module}")
    except GraphError as error:
        return str(error)
    except Exception as error:
        return f"a library cannot be imported ({summary(error)}); see what `pip check` says"
    return None


def _compilers_and_devices() -> dict[str, Any]:
    from graph_backend.compilers.cpu import toolchain
    from graph_backend.devices import npu
    from graph_backend.kernels.library import KERNELS, absence

    found: dict[str, Any] = {
        "cxx": toolchain.find_compiler(),
        "cxx_missing": toolchain.why_unavailable(),
        "device": "cpu",
    }
    if found["cxx"]:
        try:
            toolchain.load_library(toolchain.build_library("#include <omp.h>\n#include <span>"))
        except (GraphError, OSError) as error:
            found["cxx_error"] = str(error)
    found["compilers"] = _compilers_for("cpu")
    try:
        npu.torch_npu()
    except GraphError as error:
        return found | ({"npu_error": str(error)} if _versions.installed("torch-npu") else {})
    found |= npu.identity()
    if npu.is_available():
        found |= {"device": "npu", "compilers": _compilers_for("npu")}
        module = npu.torch_npu().npu
        found |= {"devices": module.device_count(), "memory_bytes": module.mem_get_info()[1]}
        wanted = KERNELS.values() if from_variable("use_vendor_kernels") else ()
        operators = found["operators"] = {}
        for kernel in wanted:
            if kernel.npu and not operators.get(name := kernel.npu.vendor_operator):
                operators[name] = absence(kernel)  # several of ours may use it
    return found


def _compilers_for(device: str) -> list[str]:
    names = registry.names_for(device)
    return [name for name in names if not registry.create(name).why_unavailable()]


if __name__ == "__main__":
    answer(facts())
