"""Tracing for an NPU, where torch-npu has versions of its own of some composite operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.devices.npu_strides import with_device_strides
from graph_backend.kernels.attention import in_place_of_sdpa


def record(
    tracer: private.FakeTracer, function: Callable[..., Any], inputs: Sequence[Any]
) -> fx.GraphModule:
    # Traced as on a CPU, so that padding and fusion know the parts and the batch size stays free.
    overridden = private.overridden_composites("PrivateUse1")
    decompositions = {operator: operator.decompose for operator in overridden}
    decompositions[torch.ops.aten.scaled_dot_product_attention.default] = in_place_of_sdpa
    tracer.correct_results(with_device_strides)
    # torch-npu's versions are autograd kernels, which would run before the tracer is asked.
    with private.below_autograd():
        return tracer.record(function, inputs, decompositions)
