"""Compile a model's graphs once per batch size, and serve them from a cache on disk."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from graph_backend._counters import stats
from graph_backend._errors import GraphError

if TYPE_CHECKING:
    from graph_backend._capture import capture
    from graph_backend.runner.model_runner import ModelRunner

__version__ = "0.1.0"
__all__ = ["GraphError", "ModelRunner", "capture", "stats"]

# Loaded on first use, so that looking at a cache does not import torch.
_LAZY = {
    "capture": "graph_backend._capture",
    "ModelRunner": "graph_backend.runner.model_runner",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
