"""The folders that a start of vllm-ascend compiles into."""

import os
from pathlib import Path

from graph_backend.cache.folder import FolderSpec

COMPILE_CACHE = FolderSpec(
    "compile_cache",
    left_out=("*/cache_key_factors.json", "*/computation_graph.py"),  # written for people to read
    indexes=("*/vllm_compile_cache.py",),
)
TRITON_KERNELS = FolderSpec("triton_kernels", indexes=("*/__grp__*",))
STATIC_KERNELS = FolderSpec(
    "static_kernels",
    kept=("*.run", "static_kernel_cache/*.json"),  # the rest is dumped again at each start
    indexes=("static_kernel_cache/*.json",),
)
MODEL_INSPECTION = FolderSpec("model_inspection")  # it comes before any worker: see inspection.py

# A worker's folders, below its private one.
PLACES = {
    COMPILE_CACHE: "vllm/torch_compile_cache",
    TRITON_KERNELS: "triton",
    STATIC_KERNELS: "static_kernel_compile_outputs",
    FolderSpec("single_operators"): "operators",
    FolderSpec("deep_gemm_kernels"): "deep_gemm",
    FolderSpec("startup_plan"): "vllm/startup_plan",
}
_VARIABLES = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "ACL_OP_COMPILER_CACHE_DIR": "operators",
}


def variables(private: Path) -> dict[str, str]:
    """They point the engine at these folders."""
    # DeepGEMM takes a list, of which later folders may hold kernels that came with the image.
    given = os.environ.get("DG_JIT_CACHE_DIR") or os.environ.get("DJ_JIT_CACHE_DIR")
    deep_gemm = os.pathsep.join(filter(None, [str(private / "deep_gemm"), given]))
    places = {name: str(private / place) for name, place in _VARIABLES.items()}
    return places | {"DG_JIT_CACHE_DIR": deep_gemm}


def set_by_user() -> list[str]:
    return [name for name in _VARIABLES if os.environ.get(name)]
