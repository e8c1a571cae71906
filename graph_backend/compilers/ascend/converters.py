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
from graph_backend.compilers.ascend.expansion import Expanded, Fault, ForGe, expand
from graph_backend.compilers.base import Piece


class NotConvertibleError(CompileError):
    def __init__(self, node: fx.Node, cause: str) -> None:
        line = node.meta.get("stack_trace") or "the model"
        super().__init__(
            f"torchair cannot convert {node.target} at {line} ({cause}); "
            "write it with other operators, or use the compiler 'npugraph_ex'"
        )
        self.cause = cause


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
    """Expands a piece, with more decompositions until each operator has a converter."""
    importlib.import_module("torchair._ge_concrete_graph.ge_converter.custom")
    importlib.import_module("torchair.ops._npu_fused_infer_attention_score")
    # This form takes the lengths as a tensor, so growing sequences do not recompile the graph.
    attend = vendor.package("torchair").ops.npu_fused_infer_attention_score
    keywords: dict[Any, dict[str, Any]] = {
        kernels.paged_attention: {"attend": attend},
        kernels.latent_attention: {"attend": attend},
        kernels.latent_kv_write: {"write": _write_latent},
        kernels.paged_kv_write: {"scatter": _scatter},
    }
    table = dict(_decompositions())
    while True:
        expanded = expand(piece, fault, ForGe(keywords, table))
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
