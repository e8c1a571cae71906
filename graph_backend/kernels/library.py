"""The operator namespace."""

from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "ascend_graph"
_library = torch.library.Library(NAMESPACE, "DEF")


def define(schema: str, reference: Callable[..., Any], shape_function: Callable[..., Any]) -> Any:
    """Schemas are spelled out because older torch cannot infer one from `list[int]`."""
    name = _library.define(schema)
    _library.impl(name, reference, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", shape_function, lib=_library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default
