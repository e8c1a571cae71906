"""One stream and one thread at a time for all of a device's graphs.

GE ties a graph to its first stream, and ACL graphs share their working memory.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from graph_backend.compilers.base import Function
from graph_backend.devices import npu


def serialized(kernel: Function) -> Function:
    """For the current device. A call from another stream waits, and is waited for."""
    module = npu.torch_npu().npu
    lock, own = _first_stream(module.current_device())

    def run(*inputs: Any) -> Sequence[Any]:
        with lock:
            callers = module.current_stream()
            if callers == own:
                return kernel(*inputs)
            own.wait_stream(callers)
            with module.stream(own):
                outputs = kernel(*inputs)
            callers.wait_stream(own)
            for output in outputs:
                output.record_stream(callers)
            return outputs

    return run


@functools.cache
def _first_stream(index: int) -> tuple[threading.Lock, Any]:
    return threading.Lock(), npu.torch_npu().npu.current_stream(index)
