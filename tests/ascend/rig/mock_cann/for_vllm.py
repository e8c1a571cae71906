"""What vllm-ascend's worker needs besides operators. Imported at the end of its module."""

import sys
import types
from importlib import metadata

import torch
import torch_npu
import vllm_ascend
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm_ascend import utils
from vllm_ascend.compilation import compiler_interface
from vllm_ascend.worker import worker

from mock_cann import hccl, record, serving_operators


def _matmul_add(x, weight, total):
    """From ATB, a library of its own. The worker calls it once, to warm up."""
    total.add_(x.float().T @ weight.float())


def _reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    """From ATB too. 0.23 writes its KV cache with it."""
    given = key, value, key_cache, value_cache, slot_indices
    torch_npu.npu_scatter_pa_kv_cache(*given, cache_mode="Norm")


def _add_rms_norm_bias(x, residual, weight, bias=None, epsilon=1e-6):
    normed, rstd, total = torch_npu.npu_add_rms_norm(x, residual, weight, epsilon)
    return normed if bias is None else normed + bias, rstd, total


hccl.install()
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
    _library = torch.library.Library("_C_ascend", "FRAGMENT")
    _library.define(
        "npu_add_rms_norm_bias(Tensor x, Tensor residual, Tensor weight, Tensor? bias=None,"
        " float epsilon=1e-6) -> (Tensor, Tensor, Tensor)"
    )
    _library.impl("npu_add_rms_norm_bias", _add_rms_norm_bias, "CompositeImplicitAutograd")

if metadata.version("vllm") == "0.36.0":  # vllm-ascend 0.35 was written for a commit near it
    from vllm.v1.kv_cache_interface import KVCacheGroup
    from vllm.v1.worker.gpu.input_batch import InputBatch

    KVCacheGroup.distinct_specs = property(lambda group: [*{*group.kv_cache_specs.values()}])
    _make_dummy = InputBatch.make_dummy
    InputBatch.make_dummy = lambda *given, is_prefill=False, **more: _make_dummy(*given, **more)
