"""Graphs with dynamic sizes, through `capture` and `torch.compile`."""

import copy

import pytest
import torch
import transformers
from support.encoder import one_layer_bert
from support.models import sentences, tiny_bert
from support.processes import cli, script, write
from torch import nn
from torch.testing import assert_close

from graph_backend import GraphError, capture

both_compilers = pytest.mark.parametrize("compiler", ["fx", "inductor"])
SHAPES = [(1, 1), (2, 1), (1, 9), (2, 2), (5, 16), (11, 3), (3, 64)]


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


def grid(batch, length):
    return torch.randn(batch, length)


def captured(model, make_inputs=grid, compiler="fx", max_length=64):
    return capture(model, make_inputs, [1, 8], compiler=compiler, max_length=max_length)


def compiled(model, compiler="fx", dynamic=None, **options):
    options = {"compiler": compiler, **options}
    return torch.compile(model, backend="ascend_graph", dynamic=dynamic, options=options)


@pytest.mark.parametrize(("compiler", "bert"), [("fx", tiny_bert), ("inductor", one_layer_bert)])
def test_one_graph_serves_bert_at_every_shape(compiler, bert, counts):
    captured(bert(), sentences, compiler)
    graphs = captured(model := bert(), sentences, compiler)
    for shape in SHAPES[2:]:  # transformers' attention branches at a length of 1
        inputs = sentences(*shape)
        assert_close(graphs(**inputs), model(**inputs), rtol=1e-4, atol=1e-4)
    assert [counts(name) for name in ("compiles", "hits", "traces", "eager_calls")] == [1, 1, 1, 0]
    [entry] = cli("list", "--json").json
    assert (entry["kind"], entry["batch_size"]) == ("dynamic_graph", 0)
    assert entry["inputs"] == "int64[batch, length] int64[batch, length]"


BY_SIZE = {
    "a branch on the length": lambda x: x.sin() if x.shape[1] > 20 else x.cos(),
    "a branch in the middle": lambda x: x * 2 if x.shape[1] == 9 else x + 1,
    "a branch on the batch": lambda x: x * 2 if x.shape[0] % 2 else x + 1,
    "squeeze": lambda x: (x + 1).squeeze().unsqueeze(0) * 2,
    "squeeze of a computed size": lambda x: (x[:, 1:] + 1).squeeze(1).unsqueeze(-1) * 2,
    "a slice that may be empty": lambda x: x[:, 2:].exp().sum(1),
    "a slice that may be short": lambda x: x[:, :4].exp() + x[:, -3:].sum(),
    "a step": lambda x: x[:, ::2] * 2,
    "the length as a number": lambda x: x / x.shape[1] ** 0.5 + x.shape[0],
    "sizes as results": lambda x: (x.t() + 1, x.shape[0] * x.shape[1], x.shape[1] / 2),
    "positions": lambda x: x + torch.arange(x.shape[1]),
    "rows that mix": lambda x: x.softmax(0) @ x.t(),
    "a size from values": lambda x: x[x > 0].sum() + x,
    "a broadcast": lambda x: x.sum(0) + x.sum(1) if x.shape[0] == x.shape[1] else x + 1,
}


@pytest.mark.parametrize("name", BY_SIZE)
def test_what_depends_on_a_size_is_right_at_every_size(name, counts):
    for _ in range(2):
        before, graphs = counts("compiles"), captured(BY_SIZE[name])
        for shape in SHAPES:
            x = grid(*shape)
            assert_close(graphs(x), BY_SIZE[name](x))
    assert (counts("compiles"), counts("eager_calls")) == (before, 0)


def test_native_code_is_right_at_every_size(counts):
    def all_at_once(x):
        return [rule(x) for name, rule in BY_SIZE.items() if not name.startswith(("a br", "sq"))]

    graphs = captured(all_at_once, compiler="inductor")
    for shape in ((1, 9), (2, 5), (11, 4), (3, 64), (40, 33), (1, 1)):
        x = grid(*shape)
        assert_close(graphs(x), all_at_once(x))
    assert counts("eager_calls") == 0


def test_the_far_end_of_the_range_is_built_at_capture(counts):
    graphs = captured(BY_SIZE["a branch on the length"])
    assert counts("compiles") == 2
    graphs(grid(3, 21))
    assert counts("compiles") == 2


def test_a_size_that_is_taken_as_a_number_gets_a_graph_each_and_a_message(caplog):
    def model(x):
        return x * len(x)

    graphs = captured(model)
    for shape in SHAPES:
        x = grid(*shape)
        assert_close(graphs(x), model(x))
    assert caplog.text.count("'batch' as a plain number") == 1


def test_an_int_argument_may_be_the_length_and_arguments_may_be_views():
    def model(x, length):
        return x.mul_(2)[:, length - 1] + length

    graphs = captured(model, lambda n, length: (grid(n, length), length))
    ours = grid(5, 3).t()
    theirs = ours.clone()
    assert_close((graphs(ours, 5), ours), (model(theirs, 5), theirs))
    with pytest.raises(GraphError, match=r"take \(float32\[batch, length\] on cpu, length\)"):
        graphs(ours, 4)


class Branching(nn.Linear):
    def forward(self, x):
        y = super().forward(x[..., None])
        return y * 2 if x.shape[1] == 9 else y


def test_a_later_graph_is_of_the_model_that_was_captured():
    graphs = captured(model := Branching(1, 3))
    twin, twins_graphs = copy.deepcopy((model, graphs))
    twin.weight.mul_(2)
    assert_close(twins_graphs(x := grid(2, 9)), twin(x))
    model.register_forward_hook(lambda *given: None)
    with pytest.raises(GraphError, match="changed after capture"):
        graphs(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(**sentences(2, 65)), "length of 65 is over max_length, which is 64"),
        (lambda f: f(**sentences(0, 3)), "batch is 0"),
        (lambda f: f(**sentences(2, 3) | {"input_ids": torch.ones(2, 4).long()}), r"\[2, 4\]"),
        (lambda f: f(**sentences(2, 3) | {"input_ids": torch.ones(2, 3)}), "float32"),
        (lambda f: f(**sentences(2, 3) | {"input_ids": torch.ones(2).long()}), "were given"),
    ],
)
def test_wrong_calls(call, message):
    graphs = captured(lambda input_ids, attention_mask: input_ids * attention_mask, sentences)
    with pytest.raises(GraphError, match=message):
        call(graphs)


def test_calls_with_other_keywords_are_the_models_own(counts):
    def model(input_ids, attention_mask=2, **others):
        return input_ids * attention_mask + len(others)

    graphs, given = captured(model, sentences), sentences(2, 3)
    for call in (
        lambda f: f(*given.values()),
        lambda f: f(input_ids=given["input_ids"]),
        lambda f: f(**given, self=object()),
        lambda f: f(**given | {"attention_mask": 3}),
    ):
        assert_close(call(graphs), call(model))
    assert counts("eager_calls") == 4


@pytest.mark.parametrize(
    ("make_inputs", "max_length", "message"),
    [
        (lambda n: grid(n, 4), 8, r"must take \(batch_size, length\)"),
        (grid, None, r"must take \(batch_size, length\)"),
        (grid, 0, "max_length is 0"),
        (lambda n, length: grid(n, 4), 8, "both of those must occur"),
        (lambda n, length: (grid(n, length), grid(n, 2 * length)), 8, "each size must be"),
        (lambda n, length: {1: grid(n, length)}, 8, "dict from names"),
    ],
)
def test_wrong_examples(make_inputs, max_length, message):
    with pytest.raises(GraphError, match=message):
        captured(lambda *given: given[0] + 1, make_inputs, max_length=max_length)


def test_a_kv_cache_among_the_results_gets_its_fix(llama):
    model = transformers.AutoModelForCausalLM.from_pretrained(llama, num_hidden_layers=1)
    with pytest.raises(GraphError, match=r"DynamicCache.*use_cache=False"):
        captured(model, sentences)
    graphs = captured(model, lambda *sizes: sentences(*sizes) | {"use_cache": False})
    for shape in SHAPES:
        inputs = sentences(*shape) | {"use_cache": False}
        assert_close(graphs(**inputs).logits, model(**inputs).logits, rtol=1e-4, atol=1e-4)


PROGRAM = """
import json, sys, torch, transformers
from support.encoder import one_layer_bert
from support.models import sentences
import graph_backend

def sweep(backend, **how):
    model = one_layer_bert()
    fast = torch.compile(model, backend=backend, dynamic=sys.argv[1] == "dynamic" or None, **how)
    for batch in (1, 2, 3, 5, 8):
        for length in (4, 7, 12, 30, 64):
            inputs = sentences(batch, length)
            torch.testing.assert_close(fast(**inputs), model(**inputs), rtol=1e-4, atol=1e-4)

def generate(backend, **how):
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2], num_hidden_layers=1)
    prompt = torch.tensor([[5, 6, 7, 8]])
    expected = model.generate(prompt, max_new_tokens=24)
    model.forward = torch.compile(model.forward, backend=backend, **how)
    assert model.generate(prompt, max_new_tokens=24).equal(expected)

handed_over = []
def counting(module, inputs, **how):
    handed_over.append(module)
    return torch._dynamo.lookup_backend("ascend_graph")(module, inputs, options={"compiler": "fx"})

with torch.no_grad():
    (generate if sys.argv[1] == "generate" else sweep)(counting)
print(json.dumps(graph_backend.stats() | {"stock": len(handed_over)}))
"""


@pytest.mark.parametrize("use", ["default", "dynamic", "generate"])
def test_torch_compile_compiles_no_more_often_than_stock_and_only_once(use, llama, tmp_path):
    program = write(tmp_path / "program.py", PROGRAM)
    cold, warm = (script(program, use, llama).json for _ in range(2))
    assert 0 < cold["compiles"] <= cold["stock"] <= 4
    assert (warm["compiles"], warm["traces"], warm["hits"]) == (0, 0, cold["compiles"])
    assert cold["eager_calls"] == warm["eager_calls"] == 0


@both_compilers
def test_strides_aliases_and_ints_that_vary(compiler, counts):
    def function(x, y, shift):
        x.mul_(2)
        return x[1:], y.t() * 3 + shift

    fast = compiled(function, compiler, dynamic=True)
    for rows, columns, shift in ((4, 5, 7), (6, 3, -4), (3, 9, 2)):
        ours = grid(rows, columns + 3)
        theirs = ours.clone()
        got = fast(ours[:, :columns], ours[:, 2:], shift)
        assert_close((got, ours), (function(theirs[:, :columns], theirs[:, 2:], shift), theirs))
        assert got[0].data_ptr() == ours[1:].data_ptr()
    assert (counts("compiles"), counts("eager_calls")) == (1, 0)


def test_a_float_with_many_values_becomes_an_input(counts):
    def function(x, scale):
        return x.sin() * (scale + 1)

    fast = compiled(function, dynamic=True, max_graphs=2)
    for step in range(12):
        x = grid(3, 4)
        assert_close(fast(x, step + 0.5), function(x, step + 0.5))
    assert (counts("compiles"), counts("eager_calls")) == (3, 0)


def test_eager_calls_are_counted_and_each_model_has_its_message(counts, caplog):
    class First(nn.Module):
        def forward(self, x):
            return x.sin()

    class Second(nn.Module):
        def forward(self, x):
            return x.cos()

    with torch.enable_grad():
        for model in map(compiled, (First(), Second())):
            for _ in range(3):
                model(torch.ones(2, requires_grad=True))
    assert counts("eager_calls") == 6
    assert [caplog.text.count(f"runs {name} eagerly") for name in ("First", "Second")] == [1, 1]


def test_one_bad_input_does_not_make_later_calls_eager(counts):
    model = nn.Sequential(nn.Embedding(5, 3))
    fast = compiled(model)
    with pytest.raises(IndexError):
        fast(torch.tensor([7]))
    assert_close(fast(torch.tensor([2])), model(torch.tensor([2])))
    assert (counts("compiles"), counts("eager_calls")) == (1, 1)
