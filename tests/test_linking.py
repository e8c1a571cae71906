"""Runs of native calls that are replayed from a tape."""

import functools
import operator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.models import save_tiny, stock_tokens, token_prompts
from support.processes import cli
from torch import fx, nn
from torch.testing import assert_close

import graph_backend
from graph_backend import kernels
from graph_backend.compilers import registry
from graph_backend.compilers.base import Piece, TensorSpec
from graph_backend.compilers.cpu.tape import Linked
from graph_backend.compilers.source import execute, render

COMPILER = registry.create("inductor")


@functools.cache
def linear_piece():
    piece = Piece(fx.Graph(), kernels.linear)
    [files] = COMPILER.lower([piece])()
    return files | {"graph.py": piece.source.encode()}


def run(program, compiled, inputs):
    pieces = {f"piece_{index}": COMPILER.load(files) for index, files in enumerate(compiled)}
    return execute(render(program), "program", pieces)["forward"](*inputs)


def described(node, tensor):
    node.meta["spec"] = TensorSpec.of(tensor)
    return node


# Which earlier value it takes, its width, whether it is returned, and 0 for an eager call.
matmuls = st.tuples(st.integers(0), st.integers(1, 70), st.booleans(), st.integers(0, 5))


@given(st.lists(matmuls, min_size=2, max_size=25))
def test_a_linked_program_gives_the_same_bits(steps):
    torch.manual_seed(0)
    program, inputs = fx.Graph(), [torch.randn(3, 9)]
    sources = [source % (index + 1) for index, (source, *_) in enumerate(steps)]
    widths = [9, *(width for _, width, _, _ in steps)]
    inputs += [torch.randn(widths[n + 1], widths[source]) for n, source in enumerate(sources)]
    first, *weights = (described(program.placeholder("a"), tensor) for tensor in inputs)
    values, returned = [first], []
    for (_, width, is_returned, kind), source, weight in zip(steps, sources, weights, strict=True):
        arguments = values[source], [weight], [None]
        if kind:
            call = program.create_node("call_module", "piece_0", arguments)
        else:
            call = program.call_function(kernels.linear, arguments)
        result = program.call_function(operator.getitem, (call, 0))
        values.append(described(result, torch.empty(3, width)))
        returned += [result] * is_returned
    program.output((*returned, values[-1]))
    expected = run(program, [linear_piece()], inputs)

    linked = COMPILER.link(program, [linear_piece()], {})
    kinds = "".join("n" if kind else " " for *_, kind in steps)
    assert bool(linked) == ("nn" in kinds)
    assert_close(run(program, [linear_piece(), *linked], inputs), expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A model, its cache and its runner. Building native code is most of these tests' time."""
    folder = save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=400)
    cache = tmp_path_factory.mktemp("cache")
    config = {"enable_graph_mode": True}
    options = {"additional_config": config, "batch_sizes": [3], "cache_dir": cache}
    return folder, cache, graph_backend.ModelRunner(folder, **options)


def test_a_dense_step_is_one_call(served):
    _, cache, runner = served
    [graph] = runner._engine.graphs
    shown = cli("show", graph.id, "--cache-dir", cache, "--json").json
    assert shown["program"].count("piece_") == 1
    assert "torch.ops" not in shown["program"]


def test_a_prefill_has_a_tape_for_few_tokens_and_pieces_for_many(served, monkeypatch):
    folder, _, runner = served
    graph = runner._engine.loaded.graphs[0]
    [linked] = (piece for piece in graph.pieces.values() if isinstance(piece, Linked))
    one_by_one = mock.Mock(wraps=linked._one_by_one)
    monkeypatch.setattr(linked, "_one_by_one", one_by_one)
    for lengths in ((1,), (1, 1, 1), (2, 13), (128,), (60, 9, 60), (300,)):
        prompts = token_prompts(*lengths)
        tokens = [each.token_ids for each in runner.generate(prompts, 3)]
        assert tokens == stock_tokens(folder, prompts, 3)
        assert one_by_one.called == (sum(lengths) > 128)


class Tower(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, tokens):
        hidden = self.layers[0](self.embedding(tokens)).relu()
        ranked = self.layers[1](hidden).sort().values  # no native kernel, so it ends a tape
        return self.layers[3](self.layers[2](ranked).relu() + hidden), hidden


@torch.no_grad()
def test_a_tape_keeps_no_state(cache):
    model = Tower()
    graphs = graph_backend.capture(model, lambda size: (torch.arange(size),), [2])
    assert any('/tape"' in path.read_text() for path in cache.glob("entries/*/*.json"))

    batches = [torch.tensor([index % 10, index // 10]) for index in range(100)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(graphs, batches))
    assert_close(results, list(map(model, batches)))

    with pytest.raises(RuntimeError, match="out of bounds"):
        graphs(torch.tensor([1, 10]))
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter)
    assert_close(graphs(batches[7]), model(batches[7]))
