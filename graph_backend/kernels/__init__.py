"""Our `torch.library` operators, as `torch.ops.ascend_graph.*`."""

from graph_backend.kernels.add_rms_norm import add_rms_norm
from graph_backend.kernels.attention import attention
from graph_backend.kernels.expert_linear import expert_linear
from graph_backend.kernels.gating import grouped_softmax_gating, sigmoid_gating, softmax_gating
from graph_backend.kernels.grouped_matmul import grouped_matmul
from graph_backend.kernels.head_linear import head_linear
from graph_backend.kernels.interleaved_rotary import interleaved_rotary
from graph_backend.kernels.kv_write import paged_kv_write
from graph_backend.kernels.latent_attention import latent_attention
from graph_backend.kernels.latent_kv_write import latent_kv_write
from graph_backend.kernels.latent_prefill_attention import latent_prefill_attention
from graph_backend.kernels.linear import linear
from graph_backend.kernels.paged_attention import paged_attention
from graph_backend.kernels.prefill_attention import prefill_attention
from graph_backend.kernels.rms_norm import rms_norm
from graph_backend.kernels.rotary import rotary
from graph_backend.kernels.routing import finalize_routing, init_routing
from graph_backend.kernels.swiglu import swiglu
from graph_backend.kernels.top_k_top_p import top_k_top_p

__all__ = [
    "add_rms_norm",
    "attention",
    "expert_linear",
    "finalize_routing",
    "grouped_matmul",
    "grouped_softmax_gating",
    "head_linear",
    "init_routing",
    "interleaved_rotary",
    "latent_attention",
    "latent_kv_write",
    "latent_prefill_attention",
    "linear",
    "paged_attention",
    "paged_kv_write",
    "prefill_attention",
    "rms_norm",
    "rotary",
    "sigmoid_gating",
    "softmax_gating",
    "swiglu",
    "top_k_top_p",
]
