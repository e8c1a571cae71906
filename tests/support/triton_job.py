"""A job that compiles and launches vllm-ascend's own Triton kernels, and prints their digests.

Usage: triton_job.py launch|compile SIZE... Each size gives a variant of each kernel. Only the
kernels are taken from the vendor's files, so the job does not wait for all of vLLM's imports.
"""

import ast
import hashlib
import json
import sys
import types

import torch
import torch_npu  # noqa: F401
import triton
import triton.language as tl

from support import vendor

SOURCES = vendor.wheel("vllm-ascend", "0.35.0rc1") / "vllm_ascend/ops/triton"


def kernels_in(name):
    tree = ast.parse((path := SOURCES / name).read_text())
    functions = (node for node in tree.body if isinstance(node, ast.FunctionDef))
    tree.body = [f for f in functions if any("jit" in ast.unparse(d) for d in f.decorator_list)]
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(triton=triton, tl=tl, extract_slice=tl.extract_slice)
    exec(compile(tree, path, "exec"), vars(module))
    return module


def calls(size):
    x = torch.ones(4, 2 * size, dtype=torch.float16, device="npu")
    groups, scales = torch.ones(8, dtype=torch.int64, device="npu"), x.float()
    rms_norm, muls_add = kernels_in("rms_norm.py"), kernels_in("muls_add.py")
    yield rms_norm.triton_rms_kernel, (x, size, x, 1e-6, 4), {"DIM": size, "BLOCK_M": 2}
    yield muls_add.muls_add_kernel, (x, x, x, 0.5, size, 2), {"BLOCK_SIZE": size}
    columns = {"TOTAL_COLS": 2 * size, "HALF_COLS": size, "COL_BLOCK_SIZE": size}
    experts = {"NUM_EXPERTS": 8, "NUM_EXPERTS_ALGIN": 8, "GROUP_LIST_TYPE": 1, "NUM_CORES": 40}
    yield (
        kernels_in("activation/swiglu_quant.py")._swiglu_quant_kernel,
        (x, groups, x.to(torch.int8), scales),
        columns | experts | {"DTYPE_MAX": 127, "SCALE": True},
    )
    yield (
        kernels_in("rope.py")._triton_rope_siso,
        (x, size, x, size, x, size, None, None, None, 4),
        {"n_h": 2, "hd": size, "rope_dim": size, "pad_n_h": 2, "pad_rope_dim": size}
        | {"BLOCK_SIZE": size, "IS_NEOX_STYLE": True, "USE_COS_SIN": False},
    )


if __name__ == "__main__":
    digests = {}
    for size in map(int, sys.argv[2:]):
        for kernel, arguments, constants in calls(size):
            built = kernel.run(*arguments, **constants, grid=(4,), warmup=sys.argv[1] != "launch")
            digests[f"{kernel.__name__} {size}"] = hashlib.sha256(built.kernel).hexdigest()
    print(json.dumps(digests), flush=True)
