"""`capture` and `torch.compile` on the mock NPU."""

import pytest
import torch
from mock_cann import graph_engine
from support.processes import script, write
from torch import nn
from torch.testing import assert_close

import graph_backend
from graph_backend._log import _unsaid
from graph_backend.cache.layered import Cache
from graph_backend.graphs.dispatch import Dispatcher
from graph_backend.graphs.pipeline import load_or_build
from graph_backend.graphs.spec import Call, GraphSpec
from graph_backend.settings import load

both_compilers = pytest.mark.parametrize("compiler", ["torchair", "npugraph_ex"])


def rows(size):
    return (torch.randn(size, 8).to("npu"),)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 4)).to("npu")


@both_compilers
@torch.no_grad()
def test_capture_pads_follows_weights_and_keeps_results(compiler, counts):
    graph_backend.capture(mlp(), rows, [2, 4], compiler=compiler)
    graphs = graph_backend.capture(model := mlp(), rows, [2, 4], compiler=compiler)
    inputs = [rows(size)[0] for size in (3, 4, 4, 1)]
    copies = [x.clone() for x in inputs]
    assert_close([graphs(x) for x in inputs], [model(x) for x in copies])
    assert_close(inputs, copies)
    model[0].weight.data = torch.randn(16, 8).to("npu")
    assert_close(graphs(inputs[1]), model(inputs[1]))
    assert (counts("hits"), counts("compiles")) == (2, 2)


@both_compilers
@torch.no_grad()
def test_the_backend_keeps_mutation_and_aliasing(compiler, counts):
    model = mlp()

    def function(x, view):
        x.mul_(2)
        y = model(x) + view
        return y, y.view(-1)

    fast = torch.compile(function, backend="ascend_graph", options={"compiler": compiler})
    for _ in range(2):
        theirs = (ours := rows(3)[0]).clone()
        got = fast(ours, ours[:, :4])
        assert_close((ours, got), (theirs, function(theirs, theirs[:, :4])))
        assert got[0].data_ptr() == got[1].data_ptr()
    assert counts("compiles") == 1


@both_compilers
def test_a_models_own_state_is_written_inside_the_graph(compiler, counts):
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("kept", torch.zeros(5, 8))

        def forward(self, x, at):
            self.kept[at] = x
            return self.kept.sum(0)

    def inputs(size):
        return *rows(size), torch.randperm(5)[:size].to("npu")

    graphs = graph_backend.capture(Memory().to("npu"), inputs, [2], compiler=compiler)
    twin = Memory().to("npu")
    for given in (inputs(2), inputs(2)):
        assert_close(graphs(*given), twin(*given))
    assert counts("pieces_compiled") == 1


def test_operators_without_a_converter_are_decomposed():
    index = torch.tensor([5, 1]).to("npu")

    def model(x):
        put, masked = x.clone(), x.clone()
        put[:, -index] = x[:, :2]
        masked[x > 0] = 7
        return (
            *(x.amax(1), x.amin((0, 1), keepdim=True), x.roll(3, 1), x.roll(-5)),
            *((x > -1).all(1), x.var(1), x.index_copy(1, index, x[:, :2]), put, masked),
        )

    [x] = rows(4)
    assert_close(graph_backend.capture(model, rows, [4])(x), model(x))
    assert graph_engine.events["compiled"] == 1


def kth_smallest(x):
    return x.sin().kthvalue(2).values.exp()


def zeta(x):
    return torch.special.zeta(x.exp() + 1, x.exp()).log()


def by_way_of_the_cpu(x):
    return x.sin().cpu().cos().to(x.device) + x


@pytest.mark.parametrize("route", ["capture", "compile"])
@pytest.mark.parametrize(
    ("compiler", "model", "operator"),
    [
        ("torchair", kth_smallest, "aten.kthvalue.default"),
        ("npugraph_ex", zeta, "aten.special_zeta.default"),
        ("torchair", by_way_of_the_cpu, "aten._to_copy.default"),
        ("npugraph_ex", by_way_of_the_cpu, "aten._to_copy.default"),
    ],
)
def test_a_call_that_no_graph_can_hold_runs_between_two_with_one_message(
    route, compiler, model, operator, counts, caplog
):
    for _ in ("cold", "warm"):
        caplog.clear(), _unsaid.cache_clear(), torch.compiler.reset()
        if route == "capture":
            graphs = graph_backend.capture(model, rows, [2, 4], compiler=compiler)
        else:
            graphs = torch.compile(model, backend="ascend_graph", options={"compiler": compiler})
        [x] = rows(4)
        assert_close(graphs(x), model(x))
        [message] = (each.message for each in caplog.records if each.levelname == "WARNING")
        assert f"{operator} at test_any_model.py:{model.__code__.co_firstlineno + 1} " in message
    assert counts("hits") == counts("compiles")


@both_compilers
def test_a_number_in_a_cpu_tensor_is_read_at_each_call(compiler, counts):
    def model(x, factor):
        return torch.where(x.sin() > 0, x * factor, torch.tensor(0.5))

    graphs = graph_backend.capture(
        model, lambda n: (*rows(n), torch.tensor(2.0)), [2], compiler=compiler
    )
    for given in ((*rows(2), torch.tensor(factor)) for factor in (3.0, 4.0)):
        assert_close(graphs(*given), model(*given))
    assert counts("pieces_compiled") == 1


def test_edited_code_is_stale_in_the_vendors_cache_and_rebuilt_in_ours(tmp_path):
    program = write(
        tmp_path / "program.py",
        """
        import json, torch, torch_npu, torchair, graph_backend, helper
        class Model(torch.nn.Module):
            def forward(self, x):
                return helper.scale(x)
        def ones(size):
            return (torch.ones(size).to("npu"),)
        model = Model()
        theirs = torchair.inference.cache_compile(model.forward, dynamic=False, cache_dir=".")
        ours = graph_backend.capture(model, ones, [2])(*ones(2))
        print(json.dumps([theirs(*ones(2))[0].item(), ours[0].item()]))
        assert not graph_backend.stats()["damaged"]
        """,
    )
    for factor, expected in ((2, "[2.0, 2.0]"), (3, "[2.0, 3.0]")):
        write(tmp_path / "helper.py", f"def scale(x):\n    return x * {factor}\n")
        assert script(program, cwd=tmp_path).ok().out.splitlines()[-1].strip(".") == expected


@torch.library.custom_op("engine::attend", mutates_args=["output"])
def attend(x: torch.Tensor, output: torch.Tensor) -> None:
    output.copy_(x.flip(-1))


@torch.no_grad()
def test_inside_an_engines_own_acl_graph(cache, counts, captures):
    """As under vllm-ascend: cut at the engine's operators, and captured by the engine."""
    first, second = mlp(), nn.Linear(4, 4).to("npu")

    def model(x):
        hidden = first(x)
        attend(hidden, output := torch.empty_like(hidden))
        return second(output)

    spec = GraphSpec(model, "model", [2], lambda n: Call(rows(n)), [[0]], opaque_namespace="engine")
    settings = load({"compiler": "npugraph_ex", "captured_by_engine": True})
    graphs = Dispatcher(load_or_build(spec, settings, Cache(cache)), watch="weights")
    [x] = rows(2)
    assert (counts("pieces_compiled"), captures) == (2, [])
    with torch.npu.graph(captured := torch.npu.NPUGraph()):
        result = graphs(x)
    x.copy_(*rows(2))
    captured.replay()
    assert_close(result, model(x))
