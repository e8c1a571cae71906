"""A program that compares each fused operator with its reference: eagerly, and in each graph."""

from collections import defaultdict
from typing import Any

import torch

from graph_backend.compilers import registry
from graph_backend.devices import npu
from graph_backend.diagnosis.finding import answer
from graph_backend.kernels.library import KERNELS, Case, absence, eager_fault


def trials() -> dict[str, list[dict[str, Any]]]:
    dtypes = [torch.float16, torch.bfloat16] if npu.has_bfloat16() else [torch.float16]
    present = [kernel for kernel in KERNELS.values() if not absence(kernel)]
    sized = [(kernel, size) for kernel in present if kernel.npu for size in kernel.npu.sizes]
    cases = [Case(kernel, dtype, size) for kernel, size in sized for dtype in dtypes]
    cases = [case for case in cases if not case.npu.limits(*case.sample("cpu"))]
    faults = {"eager": dict(zip(cases, map(eager_fault, cases), strict=True))}
    cases = [case for case in cases if case.npu.in_graphs]
    for name in (name for name, each in registry.COMPILERS.items() if each.npu_graph):
        compiler: Any = registry.create(name)
        faults[name] = dict(zip(cases, compiler.prober().try_all(cases), strict=True))
    by_operator = defaultdict(list)
    for mode, found in faults.items():
        for case, fault in found.items():
            trial = {"mode": mode, "dtype": str(case.dtype), "size": case.size, "fault": fault}
            by_operator[case.npu.vendor_operator].append(trial)
    return by_operator


if __name__ == "__main__":
    answer({"operators": trials()})
