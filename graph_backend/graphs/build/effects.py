"""What a forward pass does, or depends on, that its graph does not record."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.graphs.key import origin
from graph_backend.graphs.modes import Modes
from graph_backend.kernels.library import NAMESPACE

# Their results follow a tensor's place in memory, and not only its values.
_BY_LAYOUT = frozenset(
    "as_strided as_strided_ as_strided_copy as_strided_scatter stride storage_offset is_contiguous "
    "dim_order data_ptr untyped_storage storage set_ resize_ is_set_to".split()
)
# They return a view or a copy, by the layout. That shows if the model writes to an argument.
_VIEW_OR_COPY = frozenset({"contiguous", "reshape", "reshape_as", "flatten", "ravel"})
_REBINDING = frozenset(
    "set_ resize_ resize_as_ as_strided_ squeeze_ unsqueeze_ t_ transpose_ swapaxes_ "
    "swapdims_".split()
)
_VERSIONED_OPERATORS = ("aten", "prims", "npu", NAMESPACE)


class Effects:
    """Notes each torch function that the model calls, and draws conclusions from them."""

    def __init__(self, device: str) -> None:
        self.enters_autocast = False  # and takes its dtype from the process's default
        self._device, modes = device, Modes.current(device)
        self._default_dtype = modes.autocast_dtype if modes.autocast == "off" else None
        self._functions: dict[str, Callable[..., Any]] = {}

    def note(self, function: Callable[..., Any]) -> None:
        is_operator = isinstance(function, private.OPERATOR_TYPES)
        name = str(function) if is_operator else getattr(function, "__name__", "")
        self._functions[name] = function
        if self._default_dtype and torch.is_autocast_enabled(self._device):
            self.enters_autocast |= torch.get_autocast_dtype(self._device) == self._default_dtype

    def reads_strides(self, *, writes_arguments: bool) -> bool:
        called = {name.removeprefix("aten.").partition(".")[0] for name in self._functions}
        return bool(called & _BY_LAYOUT or (writes_arguments and called & _VIEW_OR_COPY))

    def unrecorded_code(self, graph: fx.Graph) -> list[str]:
        """Names the foreign code that torch has traced through, whose reads are not recorded."""
        kept = {str(getattr(node.target, "overloadpacket", "")) for node in graph.nodes}
        found = []
        for name, function in self._functions.items():
            if isinstance(function, private.OPERATOR_TYPES):
                packet = str(getattr(function, "overloadpacket", function))
                if packet not in kept and packet.partition(".")[0] not in _VERSIONED_OPERATORS:
                    found.append(f"the operator {name} is traced through its own code")
            elif _is_foreign(function):
                found.append(
                    f"{origin.qualified_name(function)} is called through __torch_function__"
                )
        return found


def rebinds(function: Callable[..., Any]) -> bool:
    """Tells whether it gives a tensor other memory or another shape, as setting `data` does."""
    name = getattr(function, "__name__", "")
    return name in _REBINDING or (name == "__set__" and function.__self__.__name__ == "data")  # type: ignore[attr-defined]


def _is_foreign(function: object) -> bool:
    namespace = getattr(function, "__globals__", None)
    return namespace is not None and origin.of_namespace(namespace) not in origin.VERSIONED
