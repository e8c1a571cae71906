"""From logits to the probabilities that top-k and then top-p leave. A `k` of 0 is off."""

import torch
from torch import Tensor

from graph_backend.kernels.library import NpuKernel, define


def reference(logits: Tensor, k: int, p: float) -> Tensor:  # [rows, vocabulary]
    if k:
        logits = logits.masked_fill(logits < logits.topk(k)[0][:, -1:], -torch.inf)
    if p < 1:
        ranked, tokens = logits.softmax(1).sort(descending=True)
        is_beyond = ranked.cumsum(1) - ranked >= p
        is_beyond[:, 0] = False
        logits = logits.masked_fill(is_beyond.scatter(1, tokens, is_beyond), -torch.inf)
    return logits.softmax(1)


def _on_npu(logits: Tensor, k: int, p: float) -> Tensor:
    each_k = logits.new_full([len(logits)], k, dtype=torch.int32) if k else None
    each_p = logits.new_full([len(logits)], p) if p < 1 else None
    if k or p < 1:
        logits = torch.ops.npu.npu_top_k_top_p(logits, each_p, each_k)
    return logits.softmax(1)


top_k_top_p = define(
    "top_k_top_p(Tensor logits, int k, float p) -> Tensor",
    reference,
    NpuKernel(
        "npu_top_k_top_p",
        run=_on_npu,
        takes=lambda logits, k, p: {"a top_k of at most 1024": k <= 1024},
        sample=lambda random, size: (random(2, size).float(), min(size, 8), 0.7),
        in_graphs=False,
    ),
)
