"""A padded batch gives eager's result or is refused, whatever the dtype and the examples."""

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import FAMILIES, TINY
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import graph_backend
from graph_backend import GraphError
from graph_backend.compilers.fx import FxCompiler

TABLE = torch.arange(160.0).view(40, 4) / 9
ONE_LAYER = TINY | {"num_hidden_layers": 1}


@torch.library.custom_op("padding_tests::opaque", mutates_args=())
def opaque(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x - x.mean(dim, keepdim=True)


opaque.register_fake(lambda x, dim: torch.empty_like(x))


@torch.library.custom_op("padding_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    return x * len(x)


counted.register_fake(torch.empty_like)


def last_row_changed(x):
    y = x.clone()
    y[-1].clamp_(max=9)
    return y


def causal(x, fill):
    n = x.shape[0]
    return (x @ x.T + torch.full((n, n), fill, dtype=x.dtype).triu(1)).softmax(-1) @ x


def into_a_fixed_buffer(x):
    buffer = x.new_zeros(16, 4)
    buffer[: x.shape[0]] = x
    return x + buffer.sum(0)


def attend(x, **how):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3, **how)[0, 0]


# Each takes [n, 4] to [n, 4].
RIGHT = {
    "pointwise": lambda x: x.tanh() * 2,
    "along a row": lambda x: x.softmax(1).flip(1).cumsum(1) - x.mean(1, keepdim=True),
    "flattened": lambda x: x.reshape(-1, 2).flip(1).view(-1, 4),
    "flattened across": lambda x: x.T.reshape(-1).sin().view(4, -1).T,
    "by its length": lambda x: x.reshape(len(x), 2, 2).flatten(1),
    "positions": lambda x: x + TABLE[2 : x.shape[0] + 2].to(x.dtype),
    "running sum": lambda x: x.cumsum(0),
    "first row": lambda x: x - x[0],
    "doubled": lambda x: torch.sub(*torch.cat([x, x * 3]).tanh().chunk(2)),
    "differences": lambda x: torch.cat([x[:1], x[1:] - x[:-1]]),
    "own element": lambda x: x + x[torch.arange(x.shape[0]), x.argmax(1)][:, None],
    "causal attention": lambda x: attend(x, is_causal=True),
    "a causal mask": lambda x: causal(x, float("-inf")),
    "filled by a mask": lambda x: x.index_put([x > 1], torch.ones((), dtype=x.dtype)),
    "opaque": lambda x: opaque(x, 1),
}
WRONG = {
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1, 0),
    "mean": lambda x: x - x.mean(0),
    "softmax": lambda x: x.softmax(0),
    "hidden sum": lambda x: x + (x.sum(0) - 50).relu(),
    "hidden softmax": lambda x: x + (x.softmax(0) - 2 * x).clamp(min=1),
    "count": lambda x: x / x.shape[0],
    "hidden count": lambda x: x.clamp(max=x.shape[0] + 2),
    "hidden length": lambda x: x.clamp(max=len(x) + 2),
    "counted ones": lambda x: x.clamp(max=torch.ones(x.shape[0]).sum() + 2),
    "last positions": lambda x: x + TABLE[-x.shape[0] :].to(x.dtype),
    "last position": lambda x: x + x.cumsum(0)[-1],
    "from the end": lambda x: x + x.repeat(3, 1)[-3],
    "scrambled": lambda x: x.reshape(4, -1).T,
    "fixed buffer": into_a_fixed_buffer,
    "gram": lambda x: x @ (x.T @ x),
    "attention": attend,
    "a leaky mask": lambda x: causal(x, -12.0),
    "batch norm": lambda x: F.batch_norm(x, None, None, training=True),
    "hidden opaque count": lambda x: counted(x).clamp(min=50),
    "last row changed": last_row_changed,
    "opaque across": lambda x: opaque(x, 0),
}
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def capture(model, make_inputs, sizes=(8,)):
    return graph_backend.capture(model, make_inputs, sizes, compiler="fx")


def on_zeros(model, dtype=torch.float32, size=8):
    return capture(model, lambda n: torch.zeros(n, 4, dtype=dtype), [size])


def far_from_the_examples(rows, dtype=torch.float32):
    return (torch.randn(rows, 4, generator=torch.Generator().manual_seed(rows)) * 30).to(dtype)


def assert_refused(graphs, *arguments):
    with pytest.raises(GraphError, match="cannot be padded"):
        graphs(*arguments)


@dtypes
@pytest.mark.parametrize("name", [*RIGHT, "last row"])
def test_what_pads_rightly_is_served_from_the_graph(name, dtype, counts):
    model = RIGHT.get(name, lambda x: x - x[-1])
    graphs = on_zeros(model, dtype)
    for rows in range(2, 8):
        x = far_from_the_examples(rows, dtype)
        assert_close(graphs(x), model(x), rtol=0.01, atol=1e-3)
    assert counts("eager_calls") == 0
    assert_close(graphs(x[:1]), model(x[:1]), rtol=0.01, atol=1e-3)


@dtypes
@pytest.mark.parametrize("name", WRONG)
def test_what_does_not_is_refused(name, dtype):
    graphs = on_zeros(WRONG[name], dtype)
    for rows in range(2, 8):
        assert_refused(graphs, far_from_the_examples(rows, dtype))


@settings(max_examples=40)
@given(st.lists(st.sampled_from([*RIGHT, *WRONG]), min_size=2, max_size=3))
def test_any_chain_gives_eagers_result_or_a_refusal(names):
    steps = [(RIGHT | WRONG)[name] for name in names]

    def model(x):
        for step in steps:
            x = step(x)
        return x

    graphs = on_zeros(model, torch.float64, size=5)
    for rows in range(1, 5):
        x = far_from_the_examples(rows, torch.float64)
        try:
            got = graphs(x)
        except GraphError:
            assert not all(name in RIGHT for name in names)
        else:
            assert_close(got, model(x))


def test_a_mask_by_blocks_is_served_at_whole_blocks_only(counts):
    def model(x):
        block = torch.arange(x.shape[0]) // 4
        return attend(x, attn_mask=block <= block[:, None])

    graphs = on_zeros(model, size=70)
    for rows in (4, 36, 68):
        x = far_from_the_examples(rows) / 30
        assert_close(graphs(x), model(x))
    assert counts("eager_calls") == 0
    for rows in (1, 37, 69):
        assert_refused(graphs, far_from_the_examples(rows))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.stack([row.clamp(max=len(x) + 2) for row in x]),
        lambda x: x[x[:, 0].sign().long().clamp(max=0) * 2],
    ],
    ids=["a loop over the rows", "indices that may be negative"],
)
def test_what_cannot_be_decided_runs_eagerly_with_one_message(model, caplog):
    graphs = on_zeros(model, size=4)
    for rows in (2, 3):
        x = far_from_the_examples(rows)
        assert_close(graphs(x), model(x))
    assert caplog.text.count("runs eagerly at some batch sizes") == 1


def test_examples_of_equal_tokens():
    embedding = nn.Embedding(10, 4)
    graphs = capture(lambda ids: embedding(ids).flip(0), lambda n: torch.zeros(n).long(), [4])
    assert_refused(graphs, torch.tensor([1, 2, 3]))


def test_an_encoder_layer_in_bfloat16():
    layer = nn.TransformerEncoderLayer(32, 2, 64, dtype=torch.bfloat16).eval()
    graphs = capture(layer, lambda n: torch.randn(n, 32).bfloat16())
    assert_refused(graphs, torch.randn(3, 32).bfloat16())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_length_as_the_batch_pads_in_a_decoder_and_not_in_an_encoder(attention, counts):
    def tokens(length):
        # Its own mask hides what padding would add, but a user's need not.
        return torch.zeros(1, length).long(), (torch.arange(length) < 1).long()[None]

    def captured(family):
        config = transformers.AutoConfig.for_model(family, use_cache=False, **ONE_LAYER)
        model = transformers.AutoModel.from_config(config, attn_implementation=attention).eval()
        return model, capture(lambda ids, mask: model(ids, attention_mask=mask)[0], tokens)

    ids, mask = torch.randint(100, (1, 5)), torch.ones(1, 5).long()
    assert_refused(captured("bert")[1], ids, mask)
    model, graphs = captured("llama")
    assert_close(graphs(ids, mask), model(ids)[0], rtol=1e-4, atol=1e-4)
    assert counts("eager_calls") == 0


def test_a_real_encoder_in_bfloat16():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16, num_hidden_layers=2)
    graphs = capture(model, lambda n: torch.randint(1000, 9000, (1, n)), [16, 32])
    assert_refused(graphs, torch.randint(1000, 9000, (1, 10)))


@torch.no_grad()
def test_experts_whose_tokens_are_sorted():
    config = transformers.Qwen3MoeConfig(use_cache=False, **ONE_LAYER, **FAMILIES["qwen3_moe"])
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    graphs = capture(model, lambda n: torch.randint(100, (n, 5)), [4])
    ids = torch.randint(100, (3, 5))
    assert_close(graphs(ids)[0], model(ids)[0], rtol=0.05, atol=0.05)


def test_a_model_that_takes_no_symbolic_size_is_traced_at_each(counts):
    def model(x):
        return x + dict.fromkeys(range(9), 1)[x.shape[0]]

    x = torch.randn(3, 4)
    assert_close(capture(model, lambda n: torch.randn(n, 4), [4])(x), x + 1)
    assert counts("eager_calls") == 0


def test_a_float32_graph_that_is_wrong_only_when_padded_is_not_padded(monkeypatch):
    load = FxCompiler.load

    def faulty(self, files):
        piece = load(self, files)
        return lambda x: [y + torch.equal(x[-1], x[-2]) for y in piece(x)]

    monkeypatch.setattr(FxCompiler, "load", faulty)
    graphs = capture(torch.sin, lambda n: torch.randn(n, 4), [4])
    with pytest.raises(GraphError, match="cannot be padded"):
        graphs(torch.randn(3, 4))


def test_rows_that_are_written_to_a_models_state():
    class Memory(nn.Module):
        def __init__(self, by_position):
            super().__init__()
            self.by_position = by_position
            self.register_buffer("kept", torch.zeros(16, 4))

        def forward(self, x, at):
            self.kept[torch.arange(x.shape[0]) if self.by_position else at] = x
            return x + 1

    def inputs(n):
        return torch.zeros(n, 4), torch.arange(n)

    x, at = far_from_the_examples(3), torch.tensor([9, 2, 5])
    assert_refused(capture(Memory(by_position=True), inputs), x, at)
    capture(model := Memory(by_position=False), inputs)(x, at)
    assert_close(model.kept, torch.zeros(16, 4).index_copy(0, at, x))
