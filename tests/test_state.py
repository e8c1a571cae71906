"""Whichever way a model holds its state, and whenever that changes, a call gives eager's result.

`capture` may raise instead. The model is `x.clamp(max=limit)`, and no example reaches the limit.
`make test-state` tries thousands of combinations.
"""

import contextlib
import os
import tempfile
import traceback
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, assume, given, seed, settings
from hypothesis import strategies as st
from support.values import (
    CHANGES,
    HOLDERS,
    PLACES,
    REPLACEMENTS,
    UNCHECKED,
    VALUES,
    program,
    started,
)
from torch._dynamo import symbolic_convert
from torch.autograd import forward_ad

import graph_backend
from graph_backend import GraphError

EVENTS = ("between calls", "between starts", "in forward", "in forward, once")
WRITES = {
    "in forward": "self.change(limit + 1)",
    "in forward, once": "if limit == 6: self.change(8)",
}
DEEPEST = 9


def with_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x + 1)))


def in_float64(function, x):
    try:
        torch.set_default_dtype(torch.float64)
        return function(x)
    finally:
        torch.set_default_dtype(torch.float32)


CALLS = {
    "plain": lambda function, x: function(x),
    "negative view": lambda function, x: function(torch.complex(x, x).conj().imag),
    "transposed": lambda function, x: function(x.T),
    "dual": with_tangent,
    "vmap": lambda function, x: torch.vmap(function)(torch.stack([x, x + 1])),
    "inference mode": lambda function, x: torch.inference_mode()(function)(x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x + 1,)),
    "another default dtype": in_float64,
}


def captured(model, cache):
    return graph_backend.capture(model, lambda n: torch.rand(n, 2), [2], cache, "fx")


def captured_at_one_shape(model, cache):
    """Its trace has no symbolic sizes, which take half of the time and do not bear on state."""
    return graph_backend.capture(model, lambda n: torch.rand(2, 2), [2], cache, "fx")


def compiled(model, cache):
    options = {"cache_dir": cache, "compiler": "fx"}
    return torch.compile(model, backend="ascend_graph", options=options)


def by_dynamo_alone(model, cache):
    return torch.compile(model, backend="eager")


@torch.no_grad()
def results(route, source, event, call="plain"):
    """Of each call in turn, until the first refusal."""
    got, x = [], torch.tensor([[99.0, 0.5], [-99.0, 99.0]])
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(GraphError):
        for limit in (6, 8) if event == "between starts" else (6,):
            if route in (compiled, by_dynamo_alone):
                torch.compiler.reset()
                symbolic_convert._import_module.cache_clear()  # or it keeps the last `library`
            with started(folder, source, limit) as model:
                function = route(model, Path(folder, "cache")) if route else model
                for index, kind in enumerate(("plain", call, "plain", call)):
                    if event == "between calls" and index == 2:
                        model.change(8)
                    got.append(repr(CALLS[kind](function, x)))
    return got


def assert_like_eager(route, value, holders, place, depth, event, call="plain"):
    source = program(value, holders, place, depth, WRITES.get(event, ""))
    expected, got = (results(each, source, event, call) for each in (None, route))
    assert len(set(expected)) > 1
    if route in (captured, captured_at_one_shape):
        assert got == expected[: len(got)]
        if event not in WRITES and not UNCHECKED & {value, place}:  # so refusing all is no way out
            assert len(got) >= (2 if event == "between calls" else len(expected))
    elif got != expected:
        # A backend is given only the graph, and cannot see what Dynamo's own guards miss.
        assert got == results(by_dynamo_alone, source, event, call)


@pytest.mark.parametrize(
    ("value", "holders", "place", "depth"),
    [
        *((value, [], "attribute", DEEPEST) for value in CHANGES),
        *(("int", [holder], "attribute", DEEPEST) for holder in REPLACEMENTS),
        *(("int", [], place, 0) for place in PLACES),
        ("large array", [], "an exempt attribute", DEEPEST),
    ],
    ids=str,
)
@pytest.mark.parametrize("event", ["between calls", "in forward"])
def test_each_kind_of_change(value, holders, place, depth, event):
    assert_like_eager(captured_at_one_shape, value, holders, place, depth, event)


@pytest.mark.parametrize("event", EVENTS)
def test_what_a_functools_cache_holds(event):
    assert_like_eager(captured, "instance's dict", ["cache", "cache"], "global", DEEPEST, event)


@pytest.mark.parametrize("holders", [["closure"], ["thread local", "cache"]], ids=str)
def test_what_no_call_can_check_is_found_behind_a_function(holders):
    assert_like_eager(captured, "module", holders, "attribute", DEEPEST, "between calls")


@torch.no_grad()
@pytest.mark.parametrize("route", ["capture", "torch.compile"])
def test_each_kind_of_call_of_native_code(route, counts):
    def model(x):
        return x * 2 + torch.ones(2).sum()

    torch.compiler.reset()
    function = torch.compile(model, backend="ascend_graph")
    if route == "capture":
        function = graph_backend.capture(model, lambda n: torch.rand(n, 2), [2])
    for call in CALLS.values():
        torch.testing.assert_close(call(function, x := torch.rand(2, 2)), call(model, x))
    assert counts("compiles") > 0
    assert counts("eager_calls") < len(CALLS) - 1


@seed(int(os.environ.get("SEED", "0")))
@settings(max_examples=int(os.environ.get("EXAMPLES", "30")), phases=[Phase.generate])
@given(
    st.sampled_from([captured, captured, captured, compiled]),
    st.sampled_from(list(VALUES)),
    st.lists(st.sampled_from(list(HOLDERS)), max_size=3),
    st.sampled_from(list(PLACES)),
    st.sampled_from([0, 1, 2, DEEPEST]),
    st.sampled_from(EVENTS),
    st.sampled_from(list(CALLS)),
)
def test_any_change_anywhere(route, value, holders, place, depth, event, call):
    try:
        assert_like_eager(route, value, holders, place, depth, event, call)
    except Exception as error:
        # Dynamo itself fails on some of this Python, before it calls any backend.
        files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
        is_ours = any("graph_backend" in file for file in files)
        assume(is_ours or not any("_dynamo" in file for file in files))
        raise
