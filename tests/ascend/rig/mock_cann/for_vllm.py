"""What vllm-ascend's worker needs besides operators. Imported at the end of its module."""

import sys
import types
from importlib import metadata

import torch_npu
import vllm_ascend
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm_ascend import utils
from vllm_ascend.compilation import compiler_interface
from vllm_ascend.device_allocator import camem
from vllm_ascend.worker import worker

from mock_cann import engine_operators, hccl, record, serving_operators, sleep_mode  # noqa: F401


def _matmul_add(x, weight, total):
    """From ATB, a library of its own. The worker calls it once, to warm up."""
    total.add_(x.float().T @ weight.float())


def _reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    """From ATB too. 0.23 writes its KV cache with it."""
    given = key, value, key_cache, value_cache, slot_indices
    torch_npu.npu_scatter_pa_kv_cache(*given, cache_mode="Norm")


hccl.install()
sleep_mode.install(camem)
torch_npu._npu_reshape_and_cache = _reshape_and_cache
serving_operators.holds_packed_limits = False
torch_npu._npu_matmul_add_fp32 = _matmul_add
worker._register_atb_extensions = lambda: None
record.calls(TorchCompileWithNoGuardsWrapper, "aot_compile", "trace")
record.calls(compiler_interface, "npugraph_ex_compile", "graph")
record.calls(compiler_interface, "fusion_pass_compile", "graph")
utils.enable_custom_op()  # or 0.23 first tries to import its absent C++ operators inside Dynamo

if metadata.version("vllm") == "0.30.0":  # its norm has no path without the C++ operators
    _name = "vllm_ascend.vllm_ascend_C"
    vllm_ascend.vllm_ascend_C = sys.modules[_name] = types.ModuleType(_name)

if metadata.version("vllm") == "0.36.0":  # vllm-ascend 0.35 was written for a commit near it
    from vllm.v1.kv_cache_interface import KVCacheGroup
    from vllm.v1.worker.gpu.input_batch import InputBatch

    KVCacheGroup.distinct_specs = property(lambda group: [*{*group.kv_cache_specs.values()}])
    _make_dummy = InputBatch.make_dummy
    InputBatch.make_dummy = lambda *given, is_prefill=False, **more: _make_dummy(*given, **more)
