"""Our `torch.library` operators, as `torch.ops.ascend_graph.*`. One operator a file."""

from graph_backend.kernels.kv_write import paged_kv_write
from graph_backend.kernels.paged_attention import paged_attention

__all__ = ["paged_attention", "paged_kv_write"]
