"""The sizes that a dynamic trace is right for, beyond those that torch has asked about.

The tracer takes each size that it does not know as neither 0 nor 1, and records no condition. For
1, only `squeeze` computes otherwise: a broadcast of unequal sizes leaves a condition of its own.
"""

from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend._torch_private import pytree


def unrecorded(graph: fx.Graph) -> list[Any]:
    import sympy

    lengths: dict[Any, None] = {}
    squeezed: dict[Any, None] = {}
    for node in graph.nodes:
        for value in pytree.tree_leaves(node.meta.get("val")):
            if isinstance(value, torch.Tensor):
                lengths |= dict.fromkeys(_expressions(value.shape))
        if isinstance(node.target, private.OpOverload) and "::squeeze" in node.target.name():
            shape = node.all_input_nodes[0].meta["val"].shape
            dimensions = private.named_arguments(node).get("dim", range(len(shape)))
            dimensions = [dimensions] if isinstance(dimensions, int) else dimensions
            squeezed |= dict.fromkeys(_expressions([shape[at] for at in dimensions if shape]))
    return [*(size >= 1 for size in lengths), *(sympy.Ne(size, 1) for size in squeezed)]


def _expressions(sizes: Any) -> list[Any]:
    """A size that depends on a tensor's values is computed as in eager mode, and needs none."""
    symbolic = (size.node for size in sizes if isinstance(size, torch.SymInt))
    return [size.expr for size in symbolic if size.has_hint()]
