"""The folders that a start of vllm-ascend compiles into. A new one is a line in `FOLDERS`."""

import os
from pathlib import Path

from graph_backend.folders.folder import FolderSpec

COMPILE_CACHE = FolderSpec(
    "compile_cache",
    "vllm/torch_compile_cache",
    left_out=("*/cache_key_factors.json", "*/computation_graph.py"),  # written for people to read
    indexes=("*/vllm_compile_cache.py",),
)
TRITON_KERNELS = FolderSpec("triton_kernels", "triton", "TRITON_CACHE_DIR", indexes=("*/__grp__*",))
STATIC_KERNELS = FolderSpec(
    "static_kernels",
    "static_kernel_compile_outputs",
    kept=("*.run", "static_kernel_cache/*.json"),  # the rest is dumped again at each start
    indexes=("static_kernel_cache/*.json",),
)
FOLDERS = (
    COMPILE_CACHE,
    TRITON_KERNELS,
    STATIC_KERNELS,
    FolderSpec("single_operators", "operators", "ACL_OP_COMPILER_CACHE_DIR"),
    FolderSpec("deep_gemm_kernels", "deep_gemm"),
    FolderSpec("startup_plan", "vllm/startup_plan"),
)
MODEL_INSPECTION = FolderSpec("model_inspection")  # vLLM fills it before there is any worker
_PLACES = {"VLLM_CACHE_ROOT": "vllm"} | {s.variable: s.place for s in FOLDERS if s.variable}


def variables(private: Path) -> dict[str, str]:
    """Returns the variables that point the engine at these folders."""
    # DeepGEMM takes a list, of which later folders may hold kernels that came with the image.
    given = os.environ.get("DG_JIT_CACHE_DIR") or os.environ.get("DJ_JIT_CACHE_DIR")
    deep_gemm = os.pathsep.join(filter(None, [str(private / "deep_gemm"), given]))
    places = {name: str(private / place) for name, place in _PLACES.items()}
    return places | {"DG_JIT_CACHE_DIR": deep_gemm}


def set_by_user() -> list[str]:
    return [name for name in _PLACES if os.environ.get(name)]
