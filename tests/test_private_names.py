"""Private names and generated text of torch's and transformers', whose loss would raise nothing."""

import importlib
import pkgutil

import pytest
import torch
import transformers
from torch import fx

from graph_backend import _torch_private as private
from graph_backend.compilers.base import Piece, TensorSpec
from graph_backend.compilers.cpu import codegen
from graph_backend.graphs.key.exemptions import EXEMPT_GLOBALS, EXEMPTIONS, for_class
from graph_backend.graphs.key.queries import INSTALLATION

aten = torch.ops.aten


def generated(target, result, *inputs):
    graph = fx.Graph()
    nodes = [graph.placeholder(f"a{index}") for index in range(len(inputs))]
    nodes.append(graph.call_function(target, tuple(nodes)))
    for node, tensor in zip(nodes, [*inputs, result], strict=True):
        node.meta["spec"] = TensorSpec.of(tensor)
    graph.output((nodes[-1],))
    return codegen.generate(Piece(graph))


def test_inductor_hands_over_kernels_that_are_threaded_and_check_their_inputs():
    x = torch.empty(512, 512)
    code = generated(aten.sin.default, x, x)
    [kernel] = code.kernels.values()
    assert "#pragma omp parallel" in kernel
    assert "assert_size_stride" in code.wrapper
    assert "async_compile" not in code.wrapper


def test_a_kernel_that_can_raise_is_not_threaded():
    x, index = torch.empty(512, 512), torch.empty(512, dtype=torch.long)
    [kernel] = generated(aten.take.default, torch.empty(512), x, index).kernels.values()
    assert "TORCH_CHECK" in kernel
    assert "#pragma omp parallel" not in kernel


def test_a_trace_counts_as_compiling_and_its_tensors_are_known_as_fake():
    with private.FakeTracer().active():
        assert torch.compiler.is_compiling()
        assert hasattr(torch.empty(1), "fake_mode")


def test_dynamo_marks_fixed_addresses_and_what_it_wraps():
    torch._dynamo.mark_static_address(marked := torch.ones(1))
    assert private.has_fixed_address(marked)
    assert not private.has_fixed_address(torch.ones(1))
    function = lambda x: x  # noqa: E731
    assert private.compiled_original(torch.compile(function)) is function
    assert private.compiled_original(torch.compiler.disable(function)) is function


@torch.no_grad()
def test_dynamo_tells_the_frame_and_the_numbers_that_it_wraps():
    seen = []

    def backend(module, inputs):
        wrapped = map(private.is_wrapped_number, module.graph.find_nodes(op="placeholder"))
        seen.append((private.dynamo_frame_name(), any(wrapped)))
        return module.forward

    def scale(x, factor):
        return x * factor

    torch.compiler.reset()
    torch.compile(scale, backend=backend, dynamic=True)(torch.ones(2), 1.5)
    assert seen[0] == ("scale", True)


def test_a_modules_internals_are_all_known():
    """A new kind of hook would be described by its keys, which differ between processes."""
    assert set(vars(torch.nn.Module())) - {"training"} == private.MODULE_INTERNALS


@pytest.mark.parametrize(
    ("kind", "attribute"),
    [
        (transformers.LlamaModel, "name_or_path"),
        (transformers.LlamaConfig, "_name_or_path"),
        (torch.nn.Linear, "_is_torch_compile"),
        (torch.nn.Parameter, "_is_hf_initialized"),
    ],
)
def test_exemptions_still_find_their_classes(kind, attribute):
    assert attribute in for_class(kind, EXEMPTIONS)


def test_transformers_names():
    assert all(map(importlib.import_module, INSTALLATION))
    assert all(pkgutil.resolve_name(name) is not None for name in EXEMPT_GLOBALS)
    is_marked = getattr(transformers.MambaForCausalLM, "_is_stateful", False)
    assert is_marked or transformers.MambaConfig().layer_types
    config = transformers.LlamaConfig()
    assert hasattr(config, "_attn_implementation")
    assert hasattr(config, "_experts_implementation")
