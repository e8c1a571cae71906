"""Dynamic graphs on the mock NPU."""

import pytest
import torch
from mock_cann import graph_engine
from support.models import save_tiny, sentences, stock_tokens, tiny_bert, token_prompts
from torch.testing import assert_close

from graph_backend import ModelRunner, capture

both_compilers = pytest.mark.parametrize("compiler", ["torchair", "npugraph_ex"])


def on_npu(batch, length):
    return sentences(batch, length, "npu")


def assert_berts_results(function, shapes):
    for shape in shapes:
        inputs = sentences(*shape)
        got = function(**{name: tensor.to("npu") for name, tensor in inputs.items()})
        expected = tiny_bert()(**inputs).last_hidden_state
        assert_close(got.last_hidden_state.cpu(), expected, rtol=0, atol=5e-3)


@both_compilers
@torch.no_grad()
def test_one_stored_graph_serves_bert_at_every_shape(compiler, counts, captures, caplog):
    for _ in range(2):
        graph_engine.events.clear()
        graphs = capture(tiny_bert().to("npu"), on_npu, compiler=compiler, max_length=64)
    assert_berts_results(graphs, [(1, 2), (1, 9), (5, 16), (11, 3), (3, 64)])
    assert [counts(name) for name in ("compiles", "hits", "eager_calls")] == [1, 1, 0]
    assert (graph_engine.events["compiled"], captures) == (0, [])
    assert "WARNING" not in caplog.text
    assert bool(graph_engine.events["reused"]) == (compiler == "torchair")


@both_compilers
@torch.no_grad()
def test_torch_compile(compiler, counts):
    options = {"compiler": compiler}
    model = tiny_bert().to("npu")
    model.set_attn_implementation("eager")  # torch-npu's own makes Dynamo fix every size
    fast = torch.compile(model, backend="ascend_graph", dynamic=True, options=options)
    assert_berts_results(fast, [(2, 9), (5, 16), (11, 3)])
    assert (counts("compiles"), counts("eager_calls")) == (1, 0)


@both_compilers
def test_prompts_are_packed_and_cut_on_the_vendors_attention(compiler, tmp_path, counts, caplog):
    model = save_tiny(tmp_path / "model", head_dim=64, max_position_embeddings=256)
    prompts = token_prompts(1, 150, 17, 33)
    for _ in range(2):
        served = ModelRunner(
            model,
            additional_config={"enable_graph_mode": True},
            compiler=compiler,
            dtype="float16",
            batch_sizes=[4],
            max_num_batched_tokens=64,
        )
    before = graph_engine.events.copy()
    results = served.generate(prompts, 4)
    assert [result.token_ids for result in results] == stock_tokens(model, prompts, 4)
    assert served._engine.serving.prefill_counts == {"graph": 4, "eager": 0}
    assert [counts(name) for name in ("compiles", "hits", "eager_calls")] == [2, 2, 0]
    assert graph_engine.events == before
    assert "reference kernel" not in caplog.text
