"""Python functions as kernels on the current stream."""

import ctypes
import functools
import os
import traceback

import torch
from torch.utils._pytree import tree_map_only

_runtime = ctypes.PyDLL("libascendcl.so")
_Kernel = ctypes.CFUNCTYPE(None)
_captured = []  # a graph may replay them at any time


def launch(function):
    if not torch.npu.is_current_stream_capturing():
        function()
        return

    def replayed():
        try:
            function()
        except BaseException:  # ctypes would print it, and go on
            traceback.print_exc()
            os.abort()

    _captured.append(_Kernel(replayed))
    _runtime.mock_launch(ctypes.c_void_p(torch.npu.current_stream().npu_stream), _captured[-1])


def on_stream(kernel, *given, **more):
    """Launches a kernel that takes CPU tensors, on the same memory."""
    from mock_cann.operators import on_host

    given, more = tree_map_only(torch.Tensor, on_host, (given, more))
    launch(functools.partial(torch.inference_mode()(kernel), *given, **more))
