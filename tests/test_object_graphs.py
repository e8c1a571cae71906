"""Describing a model only spares a trace. Whatever the model holds, the start succeeds."""

import collections
import itertools
import tempfile
from unittest.mock import patch

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import graph_backend
from graph_backend.graphs.key import describe

TRACED = "is traced at each start"


class Raising:
    def __getattribute__(self, name):
        raise OSError(name)

    def __repr__(self):
        raise OSError


class Endless:
    """Each look at it finds two more."""

    @property
    def __dict__(self):
        return {"left": Endless(), "right": Endless()}


class LyingList(list):
    def __len__(self):
        return 10**12

    def __iter__(self):
        return itertools.count()

    def __getitem__(self, index):
        return LyingList()


class LyingDict(collections.OrderedDict):
    def __iter__(self):
        return itertools.count()

    def keys(self):
        raise OSError


class Slotted:
    __slots__ = ("held",)


def closure(held):
    def function(depth=0):
        return [each(depth + 1) for each in held if depth < 2 and type(each) is type(function)]

    return function


def doubled(held):
    """As a tree, it has 2**60 leaves."""
    for _ in range(60):
        held = held, held
    return held


def chain(held):
    for _ in range(5000):
        held = [held]
    return held


def holding(kind, name="held"):
    def make(held):
        setattr(made := kind(), name, held)
        return made

    return make


# Each is made from a list, which is filled with other nodes afterwards.
NODES = {
    "list": lambda held: held,
    "dict": lambda held: {"held": held, Slotted(): held},
    "set": lambda held: {closure(held), holding(Slotted)(held), frozenset([closure(held)])},
    "module": holding(torch.nn.Module),
    "odd name": holding(torch.nn.Module, "\udc80\x1b[2J"),
    "exempt attribute": holding(torch.nn.Module, "_is_hf_initialized"),
    "tensor": holding(lambda: torch.ones(1)),
    "slots": holding(Slotted),
    "class": lambda held: type("Made", (), {"held": held, "method": closure(held)})(),
    "closure": closure,
    "doubled": doubled,
    "chain": chain,
    "raising": lambda held: Raising(),
    "endless": lambda held: Endless(),
    "lying list": lambda held: LyingList([held]),
    "lying dict": lambda held: LyingDict(held=held),
    "generator": lambda held: (each for each in held),
}
GLOBAL = None


class Model(torch.nn.Module):
    numbers = itertools.count()  # no forward pass reads it

    def __init__(self, held, limit=6):
        super().__init__()
        self.held, self.limit, self.call = held, limit, closure(held)
        self.layer = torch.nn.Sequential(torch.nn.Sequential(torch.nn.PReLU()))

    def forward(self, x):
        self.call()
        return self.layer(x).clamp(max=self.limit + (GLOBAL is self))


def capture(model, **more):
    """`Model` goes through what it holds, so an `extra_key` has to stand for that.

    One row is traced with no symbolic size, in half the time.
    """
    more = {"compiler": "fx", "extra_key": "held"} | more
    return graph_backend.capture(model, lambda n: torch.rand(n, 2), [1], **more)


def limit_of(graphs):
    return graphs(torch.full((1, 2), 99.0))[0, 0].item()


def object_graph(nodes):
    lists = [[] for _ in nodes]
    made = [NODES[kind](held) for (kind, _), held in zip(nodes, lists, strict=True)]
    for (_, edges), held in zip(nodes, lists, strict=True):
        held += [made[edge % len(made)] for edge in edges]
    return made


def assert_starts_and_follows_the_limit(nodes):
    before = graph_backend.stats()
    with tempfile.TemporaryDirectory() as folder, patch.object(describe, "MAX_VALUES", 3000):
        for limit in (6, 8):
            made = object_graph(nodes)
            with patch.dict(globals(), GLOBAL=object_graph(nodes)):
                assert limit_of(capture(Model(made, limit), cache_dir=folder)) == limit
    assert graph_backend.stats()["eager_calls"] == before["eager_calls"]


@pytest.mark.parametrize("kind", NODES)
def test_each_kind_in_a_cycle(kind):
    assert_starts_and_follows_the_limit([(kind, [0, 1]), (kind, [0, 1])])


@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(NODES)), st.lists(st.integers(0, 7), max_size=4)),
        min_size=1,
        max_size=8,
    )
)
def test_any_object_graph(nodes):
    assert_starts_and_follows_the_limit(nodes)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: chain(0), "too deep"),
        (lambda: list(range(describe.MAX_VALUES)), "too many"),
        (Raising, "raised OSError when read"),
    ],
)
def test_the_graph_is_then_found_by_its_trace_with_one_message(make, reason, counts, caplog):
    for _ in range(2):
        assert limit_of(capture(Model([make()]))) == 6
    assert (counts("compiles"), counts("hits")) == (1, 1)
    [message] = [text for text in caplog.messages if TRACED in text]
    assert reason in message
    assert len(message) < 400


@pytest.mark.parametrize("kind", [*sorted(NODES.keys() - {"doubled"}), "large array"])
def test_what_is_held_and_never_read_needs_no_extra_key(kind, counts):
    model = Model([])
    model.call = tuple  # its closure has the same code as those in NODES
    with patch.object(describe, "MAX_VALUES", 20_000):
        model.unread = [numpy.ones(2**20) if kind not in NODES else NODES[kind]([iter([])])]
        assert limit_of(capture(model, extra_key=None)) == 6
    assert counts("eager_calls") == 0


def test_what_may_be_read_is_refused_without_one():
    with pytest.raises(graph_backend.GraphError, match=r"too deep.*name it in extra_key"):
        capture(Model([chain(0)]), extra_key=None)


def test_closures_that_hold_each_other_need_no_trace(counts, caplog):
    def model(limit):
        def outer(x, depth=0):
            return inner(x, depth)

        def inner(x, depth):
            return outer(x, 1) if depth == 0 else x.clamp(max=limit)

        return outer

    assert [limit_of(capture(model(limit))) for limit in (6, 8, 6)] == [6, 8, 6]
    assert (counts("traces"), counts("hits"), TRACED in caplog.text) == (2, 1, False)


def test_a_native_method_that_an_override_calls_needs_no_trace(caplog):
    class Registry(dict):
        def get(self, key):
            return super().get(key)

    registry = Registry(limit=6)
    assert limit_of(capture(lambda x: x.clamp(max=registry.get("limit")))) == 6
    assert TRACED not in caplog.text


def test_a_tensor_in_what_cannot_be_described_is_never_stale(caplog):
    innermost = [torch.tensor(6.0)]
    nested = chain(innermost)

    def model(x):
        held = nested
        while type(held) is list:
            held = held[0]
        return torch.minimum(x, held)

    graphs = capture(model)
    assert limit_of(graphs) == 6
    innermost[0] = torch.tensor(8.0)
    assert limit_of(graphs) == 8
    assert "register that tensor as a buffer" in caplog.text


def test_a_fault_in_recording_reads_is_not_the_models(counts, caplog):
    def model(limit):
        get = eval(f"lambda: {limit}", {"__name__": Raising()})  # a call asks for its module's name
        return lambda x: x.clamp(max=get())

    assert [limit_of(capture(model(limit))) for limit in (6, 8, 6)] == [6, 8, 6]
    assert (counts("hits"), caplog.text.count(TRACED)) == (1, 1)
