"""What a device does otherwise than a CPU: its operators, strides, indices, streams and memory."""

import pytest
import torch
from support.processes import script, write
from torch.testing import assert_close

import graph_backend

both_compilers = pytest.mark.parametrize("compiler", ["torchair", "npugraph_ex"])


def rows(size):
    return (torch.randn(size, 8).to("npu"),)


@pytest.mark.xfail(strict=True, reason="the library's attention has no GE converter")
def test_attention_as_the_library_traces_it(counts):
    def model(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    def inputs(size):
        return (torch.randn(size, 2, 5, 16).to("npu"),)

    graphs = graph_backend.capture(model, inputs, [2, 4], compiler="torchair")
    [x] = inputs(3)
    assert_close(graphs(x), model(x))
    assert counts("traces") == 1


@pytest.mark.xfail(strict=True, reason="the trace assumes a CPU's strides")
@both_compilers
def test_a_transposed_result_is_used_after_an_eager_operator(compiler):
    def model(x):
        doubled = x.transpose(0, 1) * 2
        nothing = torch.rand_like(x) * 0
        return doubled.transpose(0, 1).reshape(-1) + nothing.view(-1)

    [x] = rows(4)
    assert_close(graph_backend.capture(model, rows, [4], compiler=compiler)(x), model(x))


@pytest.mark.xfail(strict=True, reason="stored source names npu:0")
@pytest.mark.parametrize("compiler", ["npugraph_ex", "fx"])
def test_an_entry_serves_another_device(compiler, cache, tmp_path):
    program = """
        import json, sys, torch, graph_backend
        compiler, device = sys.argv[1:]
        def model(x):
            return x + torch.arange(3, device=x.device) + torch.tensor([1.0, 2, 3], device=x.device)
        x = torch.ones(2, 3, device=device)
        result = graph_backend.capture(model, lambda n: x[:n], [2], compiler=compiler)(x)
        stats = graph_backend.stats()
        print(json.dumps([str(result.device), result[0].tolist(), stats["hits"], stats["damaged"]]))
    """
    path = write(tmp_path / "program.py", program)
    for hits, device in enumerate(["npu:0", "npu:1"]):
        assert script(path, compiler, device).json == [device, [2, 4, 6], hits, 0]
    assert not any(b"npu:0" in file.read_bytes() for file in cache.glob("objects/*/*"))
