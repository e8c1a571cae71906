"""The `ascend_graph` backend of `torch.compile`.

Dynamo traces before it calls a backend, so this route skips compiling but not tracing or guards.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from graph_backend import _requirements
from graph_backend._log import warn_once
from graph_backend.settings import load
from graph_backend.settings import parsing as parse

if TYPE_CHECKING:
    from torch import fx

# At the import, so that `torch.compile` itself says what is needed, before Dynamo has traced.
_requirements.require_torch()
with _requirements.naming_the_tested_version():
    import torch

    from graph_backend import _torch_private as private
    from graph_backend.graphs import dynamo

_OPTIONS = ("cache_dir", "compiler", "max_graphs")


@_requirements.naming_the_tested_version()
def ascend_graph(
    module: "fx.GraphModule",
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    options = options or {}
    parse.refuse_unknown("option", options, _OPTIONS)
    settings = load(options)
    if mode not in (None, "default"):
        warn_once(f"torch.compile's mode {mode!r} has no effect on the ascend_graph backend")
    label = private.dynamo_frame_name()
    for device in dynamo.autocast_devices(module):  # Dynamo has no guard for the default dtype
        dtype = torch.get_autocast_dtype(device)
        private.guard_in_dynamo(f"torch.get_autocast_dtype({device!r}) == {dtype}")
    if not dynamo.needs_autograd(module):
        return dynamo.CompiledGraph(module, label, settings)
    warn_once(
        f"autograd is on, so ascend_graph runs {label} eagerly and skips the cache; "
        "call it under torch.no_grad() or torch.inference_mode() to get cached graphs"
    )
    return functools.partial(dynamo.run_eagerly, module)
