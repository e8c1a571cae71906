"""`capture`: cached graphs for any module."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from graph_backend import _requirements

if TYPE_CHECKING:
    import torch

    from graph_backend.graphs.capturing import MakeInputs


def capture(
    model: Callable[..., Any],
    make_inputs: "MakeInputs",
    batch_sizes: Iterable[int] = (1, 2, 4),
    cache_dir: str | os.PathLike[str] | None = None,
    compiler: str = "auto",
    extra_key: object = None,
    *,
    max_length: int | None = None,
) -> "torch.nn.Module":
    """Build or load a model's inference graphs, and return a module that stands in its place.

    `make_inputs(batch_size)` returns the model's arguments: a tuple, or a dict of keywords. Each
    of `batch_sizes` gets a graph. With `max_length`, it is `make_inputs(batch_size, length)`, and a
    dynamic graph serves any batch and any length up to that. `extra_key` joins the cache key, and
    stands for what the model reads and no call can check, such as a file.
    """
    _requirements.require_torch()
    with _requirements.naming_the_tested_version():
        from graph_backend.graphs import capturing

        options = {"cache_dir": cache_dir, "compiler": compiler}
        return capturing.capture(model, make_inputs, batch_sizes, options, extra_key, max_length)
