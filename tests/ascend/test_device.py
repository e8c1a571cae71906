"""What a device does otherwise than a CPU: its operators, strides, indices, streams and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch_npu
from support import caches
from support.processes import script, write
from torch.testing import assert_close

import graph_backend
from graph_backend import GraphError

both_compilers = pytest.mark.parametrize("compiler", ["torchair", "npugraph_ex"])


def rows(size):
    return (torch.randn(size, 8).to("npu"),)


def test_attention_as_the_library_traces_it(counts):
    def model(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    def inputs(size):
        return (torch.randn(size, 2, 5, 16).to("npu"),)

    graphs = graph_backend.capture(model, inputs, [2, 4], compiler="torchair")
    [x] = inputs(3)
    assert_close(graphs(x), model(x))
    assert counts("traces") == 1


@both_compilers
def test_a_transposed_result_is_used_after_an_eager_operator(compiler):
    def model(x):
        doubled = x.transpose(0, 1) * 2
        nothing = torch.rand_like(x) * 0
        return doubled.transpose(0, 1).reshape(-1) + nothing.view(-1)

    [x] = rows(4)
    assert_close(graph_backend.capture(model, rows, [4], compiler=compiler)(x), model(x))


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


@both_compilers
def test_transposed_and_sliced_tensors_cross_between_graphs(compiler):
    weight = torch.randn(8, 8).to("npu").t()

    def model(x):
        turned, part = (x @ weight).t(), x.sin()[:, 2:6]
        wide = x.cos()[:, None].expand(-1, 3, -1)
        nothing = torch.rand_like(x).sum() * 0
        return turned.t().view(-1) + nothing, part.view(-1, 2, 2) + nothing, wide + nothing, turned

    [x] = rows(4)
    got = graph_backend.capture(model, rows, [4], compiler=compiler)(x)
    assert_close(got, model(x), check_stride=True)


@both_compilers
def test_a_model_may_count_on_the_devices_strides(compiler):
    def model(x):
        return (x.t() * 2).view(-1)

    [x] = rows(4)
    assert_close(graph_backend.capture(model, rows, [4], compiler=compiler)(x), model(x))


@both_compilers
def test_graphs_are_called_from_another_thread_stream_and_device(compiler):
    model = torch.nn.Linear(8, 8).to("npu").requires_grad_(False)
    graphs = graph_backend.capture(model, rows, [2], compiler=compiler)

    def call(x):
        with torch.npu.stream(torch.npu.Stream()), torch.npu.device(1):
            return graphs(x)

    inputs = [rows(2)[0] for _ in range(16)]
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(call, inputs)), list(map(model, inputs)))


def test_the_runner_generates_on_its_device_from_any_thread(one_layer, tmp_path):
    program = """
        import json, sys, torch, graph_backend
        from concurrent.futures import ThreadPoolExecutor
        config = {"enable_graph_mode": True}
        runner = graph_backend.ModelRunner(
            sys.argv[1], additional_config=config, device="npu:1", batch_sizes=[1]
        )
        [theirs] = ThreadPoolExecutor().submit(runner.generate, ["Hi"]).result()
        print(json.dumps([theirs == runner.generate(["Hi"])[0], torch.npu.max_memory_allocated(0)]))
    """
    assert script(write(tmp_path / "program.py", program), one_layer).json == [True, 0]


def test_a_tensor_on_another_device_is_refused_and_nothing_is_lost(cache, counts):
    model = torch.nn.Linear(8, 8).to("npu")
    graphs = graph_backend.capture(model, rows, [2])
    stored = caches.files(cache, "entries")

    def second_device(size):
        return (torch.ones(size, 8, device="npu:1"),)

    with pytest.raises(GraphError, match="on npu:0 but were given a tensor on npu:1"):
        graphs(*second_device(2))
    with pytest.raises(GraphError, match="uses npu:0 and npu:1"):
        graph_backend.capture(lambda x: x.to("npu:1") + 1, rows, [2])
    model.to("npu:1")
    with pytest.raises(GraphError, match="has moved to npu:1"):
        graphs(*rows(2))
    with pytest.raises(GraphError, match="GE serves one device in a process"):
        graph_backend.capture(model, second_device, [2])
    assert (caches.files(cache, "entries"), counts("damaged")) == (stored, 0)


@both_compilers
def test_memory_that_runs_out_evicts_nothing(compiler, cache, tmp_path):
    program = """
        import json, sys, torch, graph_backend
        def model(x):
            return (x[:, None] * torch.ones(2**21, 1, device=x.device)).sum(1)
        x = torch.ones(2, 8, device="npu")
        try:
            graph_backend.capture(model, lambda n: x[:n], [2], compiler=sys.argv[1])
        except torch.OutOfMemoryError:
            print('"out of memory"')
        else:
            print(graph_backend.stats()["hits"])
    """
    path, small = write(tmp_path / "program.py", program), {"MOCK_NPU_MEMORY": 100 * 2**20}
    starts = [script(path, compiler, env=env).json for env in ({}, small, {})]
    assert starts == [0, "out of memory", 1]


def test_a_weights_format_is_in_the_key(counts):
    model = torch.nn.Linear(8, 8, bias=False).to("npu").requires_grad_(False)
    graphs = graph_backend.capture(model, rows, [2])
    torch.npu.config.allow_internal_format = True
    try:
        model.weight.data = torch_npu.npu_format_cast(model.weight.data, 29)
    finally:
        torch.npu.config.allow_internal_format = False
    with pytest.raises(GraphError, match="cast to another format"):
        graphs(*rows(2))
    graph_backend.capture(model, rows, [2])
    assert (counts("hits"), counts("compiles")) == (0, 2)
