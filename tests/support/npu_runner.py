"""The runner on the mock NPU."""

import re

import pytest
from mock_cann import graph_engine

from graph_backend import ModelRunner
from support.models import stock_tokens, token_prompts

PROMPTS = token_prompts(5, 30, 14)
both_compilers = pytest.mark.parametrize("compiler", ["torchair", "npugraph_ex"])


def runner(model, group=None, **options):
    config = {"torchair_graph_config": {"enabled": True, **(group or {})}}
    defaults = {"dtype": "float16", "batch_sizes": [4], "block_size": 16, "max_model_len": 64}
    return ModelRunner(model, additional_config=config, **defaults | options)


def assert_stock_tokens(served, model, count=6):
    results = served.generate(PROMPTS, count)
    assert [result.token_ids for result in results] == stock_tokens(model, PROMPTS, count)


def decode_graph():
    """With its options. The last to be loaded that has an output head and no dynamic input."""

    def is_static(graph):
        inputs = (op.output_desc[0] for op in graph.op if op.type == "Data")
        has_head = any(op.type == "MatMul" for op in graph.op)
        return has_head and all(-1 not in each.shape.dim for each in inputs)

    return next(each for each in reversed(graph_engine.loaded) if is_static(each[0]))


def fallbacks(caplog):
    """The operators that a message says to use their reference kernel."""
    return re.findall(r"slower reference kernel for (\w+)", caplog.text)
