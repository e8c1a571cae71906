"""The `ascend_graph` backend of `torch.compile`."""

import pytest
import torch
from support.processes import cli, fresh, script, write
from torch import nn
from torch.testing import assert_close

from graph_backend import GraphError

both_compilers = pytest.mark.parametrize("compiler", ["fx", "inductor"])


@pytest.fixture(autouse=True)
def forget_frames():
    torch.compiler.reset()


def compiled(model, compiler="fx", dynamic=None, **options):
    options = {"compiler": compiler, **options}
    return torch.compile(model, backend="ascend_graph", dynamic=dynamic, options=options)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.LayerNorm(16), nn.Linear(16, 4)).eval()


def test_found_by_entry_point_and_a_second_process_compiles_nothing(tmp_path):
    program = write(
        tmp_path / "program.py",
        """
        import json, torch
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
        fast = torch.compile(model, backend="ascend_graph")
        with torch.no_grad():
            torch.testing.assert_close(fast(x := torch.randn(2, 8)), model(x))
        import graph_backend
        print(json.dumps(graph_backend.stats()))
        """,
    )
    assert script(program).json["compiles"] == 1
    # A new interpreter, in which nothing has imported the package before torch looks for it.
    warm = fresh(program, env={"CXX_COMPILER": "no-such-compiler"}).json
    assert (warm["hits"], warm["compiles"], warm["traces"]) == (1, 0, 0)


@torch.no_grad()
def test_symbolic_sizes_get_a_graph_each_up_to_the_limit_and_then_share_one(counts):
    model = mlp()
    fast = compiled(model, dynamic=True, max_graphs=3)
    for size in (2, 3, 5, 3, 2, 6, 7):
        x = torch.randn(size, 8)
        assert_close(fast(x), model(x))
    assert (counts("compiles"), counts("eager_calls")) == (4, 0)
    assert [entry["batch_size"] for entry in cli("list", "--json").json] == [0, 2, 3, 5]


@torch.no_grad()
def test_graph_breaks(counts):
    def function(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y - 3

    fast = compiled(function)
    for x in (torch.ones(3), -torch.ones(3)):
        assert_close(fast(x), function(x))
    assert counts("compiles") == 3


@both_compilers
@torch.no_grad()
def test_mutation_and_aliasing_keep_their_meaning(compiler, counts):
    def function(a, b):
        a.mul_(2)
        c = b + 1
        return a[1:], c, c.view(-1)

    fast = compiled(function, compiler)
    for _ in range(2):
        ours, theirs = torch.arange(6.0), torch.arange(6.0)
        got, expected = fast(ours[:4], ours[2:]), function(theirs[:4], theirs[2:])
        assert_close((ours, got), (theirs, expected))
        assert got[0].data_ptr() == ours[1:].data_ptr()
        assert got[1].data_ptr() == got[2].data_ptr()
    assert counts("compiles") == 1


@torch.no_grad()
def test_buffers_are_updated_once_a_call(counts):
    model, twin = nn.BatchNorm1d(4), nn.BatchNorm1d(4)
    fast = compiled(nn.Sequential(model))
    for _ in range(3):
        x = torch.randn(5, 4)
        assert_close(fast(x), twin(x))
    assert_close(model.state_dict(), twin.state_dict())
    assert counts("compiles") == 1


@torch.no_grad()
def test_random_numbers_follow_the_seed(counts):
    def function(x):
        return x + torch.rand_like(x)

    results = []
    for run in (function, compiled(function)):
        torch.manual_seed(3)
        results.append([run(torch.zeros(4)) for _ in range(2)])
    assert_close(*results)
    assert (counts("compiles"), counts("eager_calls")) == (1, 0)


@torch.no_grad()
def test_numbers_that_vary(counts):
    def function(x, scale, repeats):
        return x.repeat(repeats) * scale

    fast = compiled(function)
    for scale, repeats in ((0.5, 2), (1.5, 3), (2.5, 3), (0.5, 4)):
        assert_close(fast(torch.ones(2), scale, repeats), function(torch.ones(2), scale, repeats))
    assert counts("compiles") > 0 == counts("eager_calls")


def test_with_autograd_gradients_are_right_and_one_message_says_why(caplog, cache):
    model, x = mlp(), torch.randn(3, 8)
    expected = torch.autograd.grad(model(x).square().sum(), model.parameters())
    fast = compiled(model)
    assert_close(torch.autograd.grad(fast(x).square().sum(), model.parameters()), expected)
    fast(torch.randn(5, 8))
    assert caplog.text.count("skips the cache") == 1
    assert not cache.exists()


def test_inference_mode_and_autocast(counts):
    model, x = mlp(), torch.randn(3, 8)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(model)(x), model(x))
    with torch.inference_mode():
        assert_close(compiled(model)(x), model(x))
    assert counts("compiles") == 2


@torch.no_grad()
def test_a_graph_that_cannot_be_cached_is_tried_once_and_runs_eagerly(counts, caplog):
    fast, x = compiled(lambda x: x.sin() * 2), torch.complex(torch.ones(2), torch.ones(2)).conj()
    for _ in range(3):
        assert_close(fast(x), x.sin() * 2)
    assert (counts("compiles"), counts("eager_calls")) == (0, 3)
    assert caplog.text.count("skips the cache: argument 0 is a Tensor that a graph cannot") == 1


def test_a_misspelt_option_names_the_right_one():
    with pytest.raises(Exception, match="did you mean 'cache_dir'") as raised:
        compiled(mlp(), cachedir="x")(torch.ones(1, 8))
    assert isinstance(raised.value.inner_exception, GraphError)
