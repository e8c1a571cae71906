"""What vllm-ascend's worker needs besides operators. Imported at the end of its module."""

import torch_npu
from vllm.compilation.wrapper import TorchCompileWithNoGuardsWrapper
from vllm_ascend.compilation import compiler_interface
from vllm_ascend.worker import worker

from mock_cann import hccl, record, serving_operators


def _matmul_add(x, weight, total):
    """From ATB, a library of its own. The worker calls it once, to warm up."""
    total.add_(x.float().T @ weight.float())


hccl.install()
serving_operators.holds_packed_limits = False
torch_npu._npu_matmul_add_fp32 = _matmul_add
worker._register_atb_extensions = lambda: None
record.calls(TorchCompileWithNoGuardsWrapper, "aot_compile", "trace")
record.calls(compiler_interface, "npugraph_ex_compile", "graph")
record.calls(compiler_interface, "fusion_pass_compile", "graph")
