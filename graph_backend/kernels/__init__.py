"""Our `torch.library` operators, as `torch.ops.ascend_graph.*`. One operator a file."""

from graph_backend.kernels.add_rms_norm import add_rms_norm
from graph_backend.kernels.attention import attention
from graph_backend.kernels.expert_linear import expert_linear
from graph_backend.kernels.kv_write import paged_kv_write
from graph_backend.kernels.linear import linear
from graph_backend.kernels.paged_attention import paged_attention
from graph_backend.kernels.prefill_attention import prefill_attention
from graph_backend.kernels.rms_norm import rms_norm
from graph_backend.kernels.rotary import rotary
from graph_backend.kernels.swiglu import swiglu

__all__ = [
    "add_rms_norm",
    "attention",
    "expert_linear",
    "linear",
    "paged_attention",
    "paged_kv_write",
    "prefill_attention",
    "rms_norm",
    "rotary",
    "swiglu",
]
