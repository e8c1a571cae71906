"""What a forward pass does that a trace does not record."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import graph_backend
from graph_backend import GraphError
from graph_backend.compilers.fx import FxCompiler


def capture(model, make_inputs=lambda n: torch.zeros(n, 2), compiler="fx"):
    return graph_backend.capture(model, make_inputs, [2], compiler=compiler)


def seeded(x):
    torch.manual_seed(7)
    return x + torch.rand(x.shape)


def seeded_for_a_while(x):
    with torch.random.fork_rng():
        return seeded(x)


@pytest.mark.parametrize("model", [seeded, seeded_for_a_while])
def test_seeding_is_refused_and_leaves_the_random_state_alone(model):
    before = torch.get_rng_state()
    with pytest.raises(GraphError, match=r"sets torch's random state at .*test_effects.py:\d+"):
        capture(model)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_change_to_an_argument_or_to_torch_is_refused():
    with pytest.raises(GraphError, match="changes a list or dict that it is given"):
        capture(lambda xs: xs.append(xs[0] + 1) or xs[0], lambda n: ([torch.zeros(n, 2)],))
    try:
        with pytest.raises(GraphError, match="process-wide settings"):
            capture(lambda x: torch.set_default_dtype(torch.float64) or x + 1)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.as_strided((x.shape[0], 2), (2, 1)) + 0.0,
        lambda x: (x * 1).as_strided((x.shape[0], 2), (2, 1), 0),
        lambda x: x.as_strided((x.shape[0], 2), (2, 1), 0) + 0.0,
        lambda x: x + x.stride(0),
        lambda x: x.contiguous().add_(1) + x,
    ],
)
def test_a_model_that_depends_on_strides(model, caplog):
    graphs = capture(model)
    assert_close(graphs(torch.eye(2)), model(torch.eye(2)))
    assert "eagerly" not in caplog.text
    for view in (lambda x: x[:2].t(), lambda x: x[1:]):
        ours, theirs = (view(torch.arange(6.0).view(3, 2)) for _ in range(2))
        assert_close((graphs(ours), ours), (model(theirs), theirs))
    assert caplog.text.count("calls with views run eagerly") == 1


def test_the_dtype_of_an_autocast_that_the_model_turns_on(counts):
    def model(x):
        with torch.autocast("cpu"):
            return x @ torch.ones(2, 2)

    graphs, unaffected, x = capture(model), capture(torch.sin), torch.ones(2, 2)
    torch.set_autocast_dtype("cpu", torch.float16)
    try:
        with pytest.raises(GraphError, match=r"was torch\.bfloat16 at capture"):
            graphs(x)
        assert_close(unaffected(x), x.sin())
        assert capture(model)(x).dtype == torch.float16
    finally:
        torch.set_autocast_dtype("cpu", torch.bfloat16)
    assert (counts("hits"), counts("damaged")) == (0, 0)


@torch.no_grad()
def test_a_deep_copy_follows_the_copied_weights(counts):
    graphs = capture(model := nn.Linear(2, 2), compiler="inductor")
    twin, twin_graphs = copy.deepcopy((model, graphs))
    twin.weight.mul_(3)
    x = torch.randn(2, 2)
    assert_close((graphs(x), twin_graphs(x)), (model(x), twin(x)))
    assert not torch.equal(model(x), twin(x))
    assert (counts("compiles"), counts("eager_calls")) == (1, 0)


@torch.no_grad()
def test_graphs_keep_serving_after_torch_compile(counts):
    graphs, x = capture(model := nn.Sequential(nn.Linear(2, 2))), torch.randn(2, 2)
    torch.compile(model, backend="eager")(x)
    assert_close(graphs(x), model(x))
    assert (counts("compiles"), counts("eager_calls")) == (1, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("fault", [lambda y: y * 1.15, lambda y: y.flip(0)], ids=["scale", "rows"])
def test_the_check_against_eager_can_fail_in_half_precision(dtype, fault, monkeypatch):
    torch.manual_seed(0)
    layers = (layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()))
    model, load = nn.Sequential(*layers).to(dtype), FxCompiler.load

    def faulty(self, files):
        piece = load(self, files)
        return lambda *inputs: list(map(fault, piece(*inputs)))

    def inputs(n):
        return torch.randn(n, 64).to(dtype)

    refused = pytest.raises(
        GraphError, match=r"disagrees with eager.*fx only repeats what was traced"
    )
    with patch.object(FxCompiler, "load", faulty), refused:
        capture(model, inputs)
    monkeypatch.setenv("GRAPH_CACHE_NO_COMPILE", "1")
    with pytest.raises(GraphError, match="has no cached graph"):
        capture(model, inputs)


@torch.no_grad()
def test_torch_compile_follows_that_dtype_too():
    def model(x):
        with torch.autocast("cpu"):
            y = x @ torch.ones(2, 2)
        return y, x.to(y.dtype)

    fast = torch.compile(model, backend="ascend_graph", options={"compiler": "fx"})
    try:
        for dtype in (torch.bfloat16, torch.float16):
            torch.set_autocast_dtype("cpu", dtype)
            assert [each.dtype for each in fast(torch.ones(2, 2))] == [dtype, dtype]
    finally:
        torch.set_autocast_dtype("cpu", torch.bfloat16)
