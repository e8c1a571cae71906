"""Bringing a piece down to the operators that torchair has GE converters for."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend import kernels
from graph_backend._errors import CompileError
from graph_backend.compilers.ascend import vendor
from graph_backend.compilers.ascend.decompositions import DECOMPOSITIONS, first_fusion_attention
from graph_backend.compilers.ascend.expansion import Expanded, Fault, expand
from graph_backend.compilers.base import Piece
from graph_backend.kernels.kv_write import on_npu as kv_write_on_npu
from graph_backend.kernels.latent_attention import on_npu as latent_attention_on_npu
from graph_backend.kernels.latent_kv_write import on_npu as latent_kv_write_on_npu
from graph_backend.kernels.paged_attention import on_npu as attention_on_npu


class NotConvertibleError(CompileError):
    def __init__(self, node: fx.Node, cause: str) -> None:
        line = node.meta.get("stack_trace") or "the model"
        super().__init__(
            f"torchair cannot convert {node.target} at {line} ({cause}); "
            "write it with other operators, or use the compiler 'npugraph_ex'"
        )
        self.cause = cause


def _attention(*arguments: Any, **keywords: Any) -> torch.Tensor:
    # This form takes the lengths as a tensor, so growing sequences do not recompile the graph.
    attend = vendor.package("torchair").ops.npu_fused_infer_attention_score
    return attention_on_npu(*arguments, **keywords, attend=attend, lengths=arguments[4].long())


def _latent_attention(*arguments: Any, **keywords: Any) -> torch.Tensor:
    attend = vendor.package("torchair").ops.npu_fused_infer_attention_score
    lengths = arguments[5].long()
    return latent_attention_on_npu(*arguments, **keywords, attend=attend, lengths=lengths)


def _scatter(cache: torch.Tensor, indices: torch.Tensor, rows: torch.Tensor) -> None:
    # torchair turns this pair back into one write in place.
    cache.copy_(torch.ops.npu.npu_scatter_nd_update(cache, indices, rows))


def _write_latent(*arguments: Any, **keywords: Any) -> None:
    # torchair turns these too into one write in place.
    *_, ropes, latents = torch.ops.npu.npu_kv_rmsnorm_rope_cache_v2_functional(
        *arguments, **keywords
    )
    arguments[5].copy_(ropes)
    arguments[6].copy_(latents)


def convertible(piece: Piece, fault: Fault) -> Expanded:
    importlib.import_module("torchair._ge_concrete_graph.ge_converter.custom")
    importlib.import_module("torchair.ops._npu_fused_infer_attention_score")
    versions: dict[Any, Callable[..., Any]] = {
        kernels.paged_attention: _attention,
        kernels.latent_attention: _latent_attention,
        kernels.latent_kv_write: functools.partial(latent_kv_write_on_npu, write=_write_latent),
        kernels.paged_kv_write: functools.partial(kv_write_on_npu, scatter=_scatter),
    }
    table = dict(_decompositions())
    while True:
        expanded = expand(piece, fault, versions=versions, decompositions=table)
        lacking = [node for node in expanded.module.graph.nodes if _lacks_converter(node.target)]
        if not lacking:
            return expanded
        for node in {node.target: node for node in reversed(lacking)}.values():
            if node.target in table or not (more := private.other_decomposition(node.target)):
                raise NotConvertibleError(node, f"{node.target} has no GE converter")
            table[node.target] = more


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    known = private.core_decompositions() | DECOMPOSITIONS
    table = {operator: rule for operator, rule in known.items() if _lacks_converter(operator)}
    if hasattr(torch.ops.npu, "npu_fusion_attention_v3"):
        table[torch.ops.npu.npu_fusion_attention_v3.default] = first_fusion_attention
    return table


def _lacks_converter(target: Any) -> bool:
    """Other libraries' operators are left to torchair, which can derive a converter from CANN."""
    if not isinstance(target, private.OpOverload) or target.namespace not in ("aten", "prims"):
        return False
    converter = getattr(target, "_ge_converter", None)
    # Most that are registered only raise.
    return converter is None or inspect.unwrap(converter).__code__.co_names in (
        ("NotImplementedError",),
        ("RuntimeError",),
    )
