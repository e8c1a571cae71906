"""A batch over the largest bucket."""

import pytest
import torch
from support.encoder import one_layer_bert
from support.models import sentences
from torch import nn
from torch.testing import assert_close

from graph_backend import GraphError, capture

TABLE = torch.randn(64, 3)


def rows(size):
    return torch.randn(size, 3)


@torch.no_grad()
def test_bert_takes_keywords_and_any_batch(counts):
    for _ in range(2):
        model = one_layer_bert()
        graphs = capture(model, lambda n: sentences(n, 6), [1, 4], compiler="fx")
    for size in (1, 3, 5, 8, 11):
        inputs = sentences(size, 6)
        assert_close(graphs(**inputs), model(**inputs))
    assert (counts("compiles"), counts("eager_calls")) == (2, 0)
    with pytest.raises(GraphError, match="max_length"):
        graphs(**sentences(2, 5))


@pytest.mark.parametrize(
    "model",
    [
        nn.Linear(3, 2),
        lambda x: (x.t() * 2, TABLE + 1, None),
        lambda x: x.mul_(2) + 1,
        lambda x: x[torch.arange(x.shape[0]), x.new_ones(x.shape[0]).long()],
        lambda x: x.cumsum(1),
        lambda x: x * 2 if x.shape[0] > 2 else x * 3,  # the rest must not take the other branch
    ],
)
@torch.no_grad()
def test_independent_rows_are_split(model, counts):
    graphs = capture(model, rows, [1, 2, 4], compiler="fx")
    for size in (5, 6, 8, 15):
        ours = rows(size)
        theirs = ours.clone()
        assert_close((graphs(ours), ours), (model(theirs), theirs))
    assert (counts("compiles"), counts("eager_calls")) == (3, 0)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.softmax(0),
        lambda x: x.cumsum(0),
        lambda x: x.tril(),
        lambda x: x + x[0],
        lambda x: x - x[-1:],
        lambda x: x + torch.arange(x.shape[0])[:, None],
        lambda x: torch.arange(x.shape[0]),
        lambda x: x + TABLE[: x.shape[0]],
        lambda x: x + TABLE[torch.arange(x.shape[0])],
        lambda x: x @ x.t(),
        lambda x: x * x.shape[0],
        lambda x: x + torch.rand_like(x),
        lambda x: x * 2 if x.shape[0] > 4 else x,
        lambda x: nn.functional.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True),
        Remembering(),
    ],
)
def test_other_batches_are_refused(model):
    graphs = capture(model, rows, [4], compiler="fx")
    with pytest.raises(GraphError, match="is not split"):
        graphs(rows(6))
