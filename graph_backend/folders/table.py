"""The folders that compilers write into. A new one is a line in `KERNELS` or in `VLLM_FOLDERS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from graph_backend.folders import finished
from graph_backend.folders.fixed_places import (
    FixedPlace,
    InductorGraphs,
    InductorHeaders,
    StaticKernels,
)
from graph_backend.folders.folder import FolderSpec
from graph_backend.folders.toolchain import Toolchain


@dataclass(frozen=True)
class KernelSpec:
    """A folder whose compiler names each kernel by a hash of all but the toolchain."""

    kind: str
    compiler: str
    toolchain: Sequence[str]  # the parts of `Toolchain` that make its key
    pattern: str  # of the path of a kernel's folder, or of its files; the group is its name
    depth: int  # the most parts that such a path has
    is_whole: Callable[[Sequence[str]], bool] = finished.files
    has_known_end: bool = True  # otherwise more files may come, so it must have been quiet a while
    indexes: str = ""  # a pattern for JSON files with absolute paths of other files
    variable: str = ""  # that points the compiler at a folder
    place: type[FixedPlace] = FixedPlace  # for what that variable does not move
    chosen_by: Sequence[str] = ()  # other variables with which a user chooses the folder
    needs_ascend: bool = False
    needs_one_of: Sequence[str] = ()  # packages

    def applies_to(self, toolchain: Toolchain) -> bool:
        has_device = toolchain.is_ascend or not self.needs_ascend
        return has_device and (not self.needs_one_of or toolchain.has(*self.needs_one_of))


_OPERATORS = ("ascend", "bisheng", "operators")
TRITON_KERNELS = KernelSpec(
    "triton_kernels",
    "triton",
    ("host", "ascend", "triton", "bishengir", "hivmc", "bisheng"),
    r"([\w=-]+)",
    depth=1,
    is_whole=finished.triton_kernel,
    indexes=r".*/__grp__.*",
    variable="TRITON_CACHE_DIR",
    chosen_by=("SGLANG_CACHE_DIR", "TRITON_CACHE_MANAGER", "TRITON_KERNEL_OVERRIDE"),
)
STATIC_KERNELS = KernelSpec(
    "static_kernels",
    "op_compiler",
    _OPERATORS,
    r"([^/]+/\w+)",
    depth=2,
    place=StaticKernels,
    needs_ascend=True,
)
# Its graphs are left out. They hold variables' values, and outlast a change to a custom operator.
INDUCTOR_KERNELS = KernelSpec(
    "inductor_kernels",
    "torchinductor",
    ("host", "ascend", "inductor"),
    r"(\w\w/\w+\.(?:so|main\.so|best_config))",
    depth=2,
    variable="TORCHINDUCTOR_CACHE_DIR",
    place=InductorGraphs,
    chosen_by=("SGLANG_CACHE_DIR",),
)
KERNELS = (
    TRITON_KERNELS,
    STATIC_KERNELS,
    KernelSpec(
        "single_operators",
        "cann",
        _OPERATORS,
        r"(.+)\.(?:o|json)",
        depth=4,
        is_whole=finished.operator,
        variable="ACL_OP_COMPILER_CACHE_DIR",
        chosen_by=("ASCEND_CACHE_PATH",),
        needs_ascend=True,
    ),
    INDUCTOR_KERNELS,
    KernelSpec(
        "inductor_headers",
        "torchinductor",
        INDUCTOR_KERNELS.toolchain,
        r"(\w+\.h\.gch)",
        depth=1,
        place=InductorHeaders,
        chosen_by=("TORCHINDUCTOR_CACHE_DIR", "SGLANG_CACHE_DIR"),
    ),
    KernelSpec(
        "deep_gemm_kernels",
        "deep_gemm",
        ("host", "ascend", "bisheng", "deep_gemm"),
        r"((?:\w+/)?cache/[^/]+)",
        depth=3,
        has_known_end=False,
        variable="DG_JIT_CACHE_DIR",
        chosen_by=("DJ_JIT_CACHE_DIR", "SGLANG_CACHE_DIR"),
        needs_ascend=True,
        needs_one_of=("deep_gemm", "vllm_ascend_kernels"),
    ),
    KernelSpec(
        "tilelang_kernels",
        "tilelang",
        ("host", "ascend", "bisheng", "tilelang"),
        r"(.+/kernels/[0-9a-f]{64})",
        depth=4,
        has_known_end=False,
        variable="TILELANG_CACHE_DIR",
        needs_ascend=True,
        needs_one_of=("tilelang",),
    ),
)

# These depend on the model, so only the vLLM plugin, which can see it, keeps them.
COMPILE_CACHE = FolderSpec(
    "compile_cache",
    "torch_compile_cache",
    left_out=(
        *("*/cache_key_factors.json", "*/computation_graph.py"),  # written for people to read
        "*/inductor_cache/*",  # vllm-ascend has no use for it, but a trainer in its process has
    ),
    indexes=("*/vllm_compile_cache.py",),
)
STARTUP_PLAN = FolderSpec("startup_plan", "startup_plan")
VLLM_FOLDERS = (COMPILE_CACHE, STARTUP_PLAN)  # below VLLM_CACHE_ROOT
MODEL_INSPECTION = FolderSpec("model_inspection")  # vLLM fills it before there is any worker
