"""Import `candidates` from `registry`. This module goes when nothing imports it."""

from graph_backend.compilers.registry import candidates

__all__ = ["candidates"]
