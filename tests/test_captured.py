"""What `capture` returns stands wherever the model stood."""

import contextvars
import copy
import functools
import inspect
import math
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import einops
import numpy
import pytest
import torch
import transformers
from support.models import TINY
from support.processes import script, write
from torch import nn
from torch.testing import assert_close

import graph_backend
from graph_backend import GraphError


def capture(model, make_inputs=lambda n: torch.rand(n, 2), **more):
    return graph_backend.capture(model, make_inputs, [2], compiler="fx", **more)


def with_length(n, length):
    return torch.rand(n, length, 2)


def tokens(n, length=5):
    ids = torch.randint(100, (n, length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def bert():
    config = transformers.BertConfig(use_cache=False, **TINY | {"num_hidden_layers": 1})
    return transformers.BertModel(config).eval()


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelname == "WARNING"]


@torch.no_grad()
def test_in_a_parent_it_has_the_models_weights_and_attributes(counts):
    parent = nn.Sequential(inner := nn.Sequential(nn.Linear(2, 2), nn.Dropout()), nn.Tanh()).eval()
    inner.note, before, x = "mine", list(parent.state_dict()), torch.rand(2, 2)
    parent[0] = graphs = capture(inner)
    assert (graphs.note, graphs.training, list(parent.state_dict())) == ("mine", False, before)
    assert [name for name, _ in parent.named_parameters()] == before
    assert inspect.signature(graphs.forward) == inspect.signature(inner.forward)
    parent.load_state_dict({name: value * 2 for name, value in parent.state_dict().items()})
    assert_close(parent.to("cpu").eval()(x), inner(x).tanh())
    assert_close(copy.deepcopy(parent)(x), inner(x).tanh())
    assert_close(capture(parent)(x), inner(x).tanh())
    assert_close(torch.compile(parent, backend="eager", fullgraph=True)(x), inner(x).tanh())
    assert counts("eager_calls") == 0
    parent.train()
    with pytest.raises(GraphError, match=r"changed after capture \(model.training"):
        parent(x)


def test_its_own_hooks_run_around_the_graphs(counts):
    graphs, x = capture(torch.sin), torch.rand(2, 2)
    graphs.register_forward_hook(lambda module, given, y: y + 1)
    assert_close(graphs(x), x.sin() + 1)
    assert counts("eager_calls") == 0


SCALE = contextvars.ContextVar("scale", default=1)


def with_einops(x):
    return einops.reduce(einops.rearrange(x, "n (a b) -> n a b", a=2), "n a b -> n b", "sum")


def with_numpy(x):
    return x * float(numpy.prod([2, 3]))


def with_an_enum_of_torchs(x):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return x * 2


def with_a_context_variable(x):
    token = SCALE.set(3)
    y = x * SCALE.get()
    SCALE.reset(token)
    return y


@functools.singledispatch
def dispatched(x):
    return x * 2


@functools.cache
def ones(width):
    return torch.ones(width)


@pytest.mark.parametrize(
    "model",
    [
        *(with_einops, with_numpy, with_an_enum_of_torchs, with_a_context_variable),
        pytest.param(lambda x: dispatched(x), id="singledispatch"),
        pytest.param(lambda x: x + ones(2), id="cache"),
    ],
)
def test_everyday_python_is_served_by_one_graph(model, counts, caplog):
    graphs = capture(model)
    for x in torch.rand(2, 2, 2):
        assert_close(graphs(x), model(x))
    assert (counts("traces"), counts("eager_calls"), warnings_in(caplog)) == (1, 0, [])


@torch.no_grad()
def test_what_a_first_call_sets_up_costs_one_eager_call(counts):
    graphs = capture(model := bert(), lambda n: tokens(n) | {"output_hidden_states": True})
    for given in (tokens(2) | {"output_hidden_states": True} for _ in range(3)):
        assert_close(graphs(**given), model(**given))
    assert counts("eager_calls") == 1


def test_a_function_becomes_a_module_too():
    graphs = nn.Sequential(capture(torch.sin)).eval().float()
    assert (graphs.state_dict(), list(graphs.parameters())) == ({}, [])
    assert_close(graphs(torch.eye(2)), torch.eye(2).sin())


@torch.no_grad()
@pytest.mark.parametrize("more", [{}, {"max_length": 8}], ids=["fixed", "dynamic"])
def test_other_keywords_run_eagerly_and_the_graphs_go_on(more, counts, caplog):
    graphs, given = capture(model := bert(), tokens, **more), tokens(2)
    assert (graphs.config, graphs.device) == (model.config, model.device)
    bert()  # transformers notes every model that is made
    assert_close(graphs(**given), model(**given))
    assert not warnings_in(caplog)
    # transformers answers this one by adding hooks to the model.
    for keywords in ({"output_hidden_states": True}, {"attention_mask": None}):
        assert_close(graphs(**given | keywords), model(**given | keywords))
        assert f"differs from the examples in {next(iter(keywords))};" in caplog.text
    assert_close(graphs(**given), model(**given))
    assert counts("eager_calls") == 2


def test_an_argument_that_requires_a_gradient_gets_one():
    x = torch.rand(2, 2, requires_grad=True)
    (capture(torch.sin)(x) + x).sum().backward()
    assert_close(x.grad, x.cos() + 1)


def test_one_tensor_given_twice():
    graphs = capture(lambda a, b: a if a is b else a + b, lambda n: (*torch.rand(2, n, 2),))
    x = torch.ones(2, 2)
    assert (graphs(x, x).max(), graphs(x, x.clone()).max()) == (1, 2)


def test_one_tensor_given_twice_to_a_graph_that_is_built_later():
    def compare(a, b):
        return a if a is b else a + b

    def model(a, b):
        return compare(a, b) if a.shape[1] == 5 else a * b

    graphs = capture(model, lambda n, length: (*torch.rand(2, n, length),), max_length=8)
    x = torch.ones(2, 5)
    assert (graphs(x, x).max(), graphs(x, x.clone()).max()) == (1, 2)


def test_pickling_is_refused_with_the_fix():
    with pytest.raises(GraphError, match="pickle the model, and capture it in the other process"):
        pickle.dumps(nn.Sequential(capture(nn.Linear(2, 2))))


def test_a_file_is_refused_unless_the_extra_key_stands_for_it(tmp_path):
    (path := tmp_path / "limit").write_text("6")

    def model(x):
        return x.clamp(max=int(path.read_text()))

    with pytest.raises(GraphError, match=r"test_captured.py:\d+ calls open.*name it in extra_key"):
        capture(model)
    assert capture(model, extra_key=path.read_text())(torch.full((2, 2), 9.0)).max() == 6


class Counting(nn.Module):
    step = 0

    def forward(self, x):
        self.step += 1
        return x * 2 if self.step > 3 else x


def test_a_counter_goes_on_counting(caplog):
    graphs, x = capture(model := Counting()), torch.ones(2, 2)
    assert [graphs(x).max().item() for _ in range(5)] == [1, 1, 1, 2, 2]
    model.step = 0
    assert (graphs(x).max(), model.step) == (1, 1)
    [message] = warnings_in(caplog)
    assert "sets model.step in its forward pass" in message


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = self.grown(32)

    def grown(self, length):
        return (torch.arange(length) / length).cos()[:, None]

    def forward(self, x):
        if x.shape[1] > self.table.shape[0]:
            self.table = self.grown(x.shape[1])
        return x * self.table[: x.shape[1]]


def test_a_table_that_grows_is_served_by_graphs_once_it_has(counts):
    graphs, twin = capture(Rotary(), with_length, max_length=64), Rotary()
    for length in (8, 60, 8, 64, 60):
        x = with_length(2, length)
        assert_close(graphs(x), twin(x))
    assert counts("eager_calls") == 2


@torch.no_grad()
@pytest.mark.parametrize("had_run", [False, True])
def test_a_hook_keeps_what_each_call_gave(had_run):
    model, latest, every = nn.Linear(2, 2), {}, []
    model.register_forward_hook(lambda _, given, y: latest.update(y=y) or every.append(y))
    outputs = [model(torch.rand(2, 2))] if had_run else []
    graphs = capture(model)
    outputs += [graphs(torch.rand(2, 2)) for _ in range(3)]
    assert_close((latest, every), ({"y": outputs[-1]}, outputs))


def test_a_size_that_is_taken_as_a_number_gets_a_bounded_number_of_graphs(counts, caplog):
    def model(x):
        return x / math.sqrt(x.shape[1])

    graphs = capture(model, with_length, max_length=200)
    for length in range(1, 201):
        x = with_length(2, length)
        assert_close(graphs(x), model(x))
    assert (counts("compiles"), counts("eager_calls")) == (16, 184)
    [message] = warnings_in(caplog)
    assert "After 16 graphs, further sizes run eagerly" in message


def test_a_quantised_layer_is_refused_by_its_name():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Tanh(), nn.Linear(2, 2)))
    with pytest.raises(GraphError, match=r"model\.1 is a quantised Linear.*before quantising"):
        capture(model)


@pytest.mark.parametrize("route", ["capture", "torch.compile"])
def test_threads_that_all_need_a_new_graph(route, counts):
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh()).requires_grad_(False)

    def function(x):
        return model(x) * len(x)

    if route == "capture":
        fast = capture(function, with_length, max_length=8)
    else:
        torch.compiler.reset()
        fast = torch.compile(function, backend="ascend_graph", options={"compiler": "fx"})
    inputs = [with_length(size % 6 + 1, 3) for size in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(fast, inputs)), list(map(function, inputs)))
    assert not torch.compiler.is_compiling()
    assert counts("compiles") > 1 > counts("eager_calls")


def test_a_forked_child_is_served_by_native_graphs(tmp_path):
    program = write(
        tmp_path / "program.py",
        """
        import os, signal, torch, graph_backend
        torch.set_num_threads(3)
        def model(x): return x.sin() * 2
        graphs = graph_backend.capture(model, lambda n, m: torch.rand(n, m), [2], max_length=2**17)
        def check():
            for x in (torch.rand(2, 5), torch.rand(4, 2**17)):
                torch.testing.assert_close(graphs(x), model(x))
            assert (torch.get_num_threads(), graph_backend.stats()["eager_calls"]) == (3, 0)
        check()
        if not (child := os.fork()):
            signal.alarm(120)
            check()
            os._exit(0)
        check()
        assert os.waitpid(child, 0)[1] == 0
        """,
    )
    script(program).ok()
