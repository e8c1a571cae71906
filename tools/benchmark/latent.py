"""Latent attention on a CPU, at DeepSeek-V2-Lite's sizes: a layer's decode step, less its matmuls
with the hidden state.

The peers are the same absorbed form in torch's operators, on latents that lie in one run, and
transformers' own way, which expands the whole context at each step.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from measuring import Target, arguments, in_turns, report

from graph_backend import kernels
from graph_backend.compilers.cpu import pieces, toolchain
from graph_backend.kernels.cpu import CPU_KERNELS

HEADS, RANK, HEAD_SIZE, ROPE_SIZE, BLOCK_SIZE = 16, 512, 128, 64, 16
CASES = [(1, 1024, 1024), (1, 1024, 32768), (1, 8192, 32768), (16, 1024, 32768)]


@functools.cache
def tuned(operator: Any) -> Callable[..., torch.Tensor]:
    kernel = CPU_KERNELS[operator]
    library = toolchain.build_library(kernel.source(), ["-ffp-contract=fast"])
    return kernel.bind(pieces.bind(library, kernel.symbol, IndexError), operator)


def contenders(batch: int, context: int, max_model_len: int) -> dict[str, Callable[[int], Any]]:
    query, rope = torch.randn(batch, HEADS, HEAD_SIZE), torch.randn(batch, HEADS, ROPE_SIZE)
    up = torch.randn(HEADS, 2 * HEAD_SIZE, RANK) / 20
    key_up, value_up = up[:, :HEAD_SIZE].mT.contiguous(), up[:, HEAD_SIZE:].contiguous()
    ropes, latents = torch.randn(batch, context, ROPE_SIZE), torch.randn(batch, context, RANK)
    caches = [each.view(-1, BLOCK_SIZE, 1, each.shape[2]) for each in (ropes, latents)]
    tables = torch.zeros(batch, max_model_len // BLOCK_SIZE, dtype=torch.int32)
    tables[:, : context // BLOCK_SIZE] = torch.arange(len(caches[0])).view(batch, -1)
    paging = *caches, tables, torch.full([batch], context)
    linear, attend = tuned(kernels.head_linear), tuned(kernels.latent_attention)

    def ours(turn: int) -> torch.Tensor:
        return linear(attend(linear(query, key_up), rope, *paging, 0.07), value_up)

    def absorbed(turn: int) -> torch.Tensor:
        scores = kernels.head_linear(query, key_up) @ latents.mT + rope @ ropes.mT
        return kernels.head_linear((scores * 0.07).softmax(-1) @ latents, value_up)

    def expanded(turn: int) -> torch.Tensor:
        by_head = (latents @ up.flatten(0, 1).T).view(batch, context, HEADS, -1).transpose(1, 2)
        keys, values = by_head.chunk(2, -1)
        scores = query[:, :, None] @ keys.mT + (rope @ ropes.mT)[:, :, None]
        return ((scores * 0.07).softmax(-1) @ values)[:, :, 0]

    for other in (absorbed, expanded):
        torch.testing.assert_close(ours(0), other(0), rtol=1e-3, atol=1e-3)
    return {"ours": ours, "absorbed": absorbed, "expanded": expanded}


def main() -> None:
    given = arguments(__doc__, rounds=None).parse_args()
    figures, targets = {}, []
    for case in CASES:
        name = "batch {}, context {}, max_model_len {}".format(*case)
        times = figures[name] = in_turns(contenders(*case), turns=15)
        targets.append(Target(name, times["absorbed"]["median"] / times["ours"]["median"], 1))
    report({"milliseconds": figures}, targets, given.output)


if __name__ == "__main__":
    main()
