"""Calling a graph that the vendor's compiler has generated."""

import functools
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from graph_backend._errors import InputError
from graph_backend.compilers.ascend.layouts import Layouts
from graph_backend.compilers.base import Function
from graph_backend.devices import npu, vendor_output


class LoadedGraph:
    """Wraps the vendor's `kernel`, given the `names` that its stored source has defined.

    All graphs of a device run on one stream, one at a time: GE ties a graph to its first stream,
    and ACL graphs share their working memory. An engine that captures us chooses the stream itself.
    """

    def __init__(self, names: Mapping[str, Any], *, captured_by_engine: bool = False) -> None:
        self._kernel: Function = names["kernel"]
        self._layouts = Layouts(**names["LAYOUTS"])
        self._length_inputs = names["LENGTH_INPUTS"]
        self._frozen_inputs = names["FIXED_INPUTS"] if names["IS_FROZEN"] else []
        self._frozen_addresses: list[int] = []
        self._has_run = False
        self._npu = npu.torch_npu().npu
        self._stream = None if captured_by_engine else _first_stream(self._npu.current_device())

    def __call__(self, *given: Any) -> Sequence[Any]:
        # The vendor updates attention with numbers, so read them before they move to the device.
        lengths = [length for at in self._length_inputs for length in given[at].tolist()]
        inputs = [*self._layouts.to_graph(given), *lengths]
        return self._layouts.from_graph(self._run_on_own_stream(inputs))

    def _run_on_own_stream(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """A call from another stream waits for this one, and is waited for."""
        if self._stream is None:
            return self._run(inputs)
        lock, own = self._stream
        with lock:
            callers = self._npu.current_stream()
            if callers == own:
                return self._run(inputs)
            own.wait_stream(callers)
            with self._npu.stream(own):
                outputs = self._run(inputs)
            callers.wait_stream(own)
            for output in outputs:
                output.record_stream(callers)
            return outputs

    def _run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        # A frozen graph would go on reading a replaced weight's old memory.
        addresses = [inputs[index].data_ptr() for index in self._frozen_inputs]
        self._frozen_addresses = self._frozen_addresses or addresses
        if addresses != self._frozen_addresses:
            raise InputError("a weight has moved; update it in place, or unset frozen parameters")
        self._check_inputs(inputs)
        return self._kernel(*inputs) if self._has_run else self._run_first(inputs)

    def _check_inputs(self, inputs: Sequence[Any]) -> None:
        """Raises if this kind of graph would misread them."""

    def _run_first(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The vendor compiles or captures a graph in its first run, and prints as it does so."""
        with vendor_output.diverted():
            outputs = self._kernel(*inputs)
        self._has_run = True
        return outputs


@functools.cache
def _first_stream(device_index: int) -> tuple[threading.Lock, Any]:
    return threading.Lock(), npu.torch_npu().npu.current_stream(device_index)
