"""A real MiniLM, captured inside the real sentence-transformers."""

from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch

import graph_backend

# It needs newer libraries than the oldest environment has.
sentence_transformers = pytest.importorskip("sentence_transformers")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def make_inputs(n, length):
    ids = torch.randint(100, (n, length))
    masks = {"attention_mask": torch.ones_like(ids), "token_type_ids": torch.zeros_like(ids)}
    return {"input_ids": ids, **masks, "return_dict": True}


def test_four_threads_get_eagers_embeddings_from_native_graphs(tmp_path):
    model = sentence_transformers.SentenceTransformer(MINILM, device="cpu")
    batches = [["A cat sat. " * (n + 1)] + ["Graphs load fast."] * n for n in range(12)]
    expected = [model.encode(batch) for batch in batches]

    graphs = graph_backend.capture(model[0].auto_model, make_inputs, [1], tmp_path, max_length=512)
    model[0].auto_model = graphs
    assert model[0].auto_model is graphs
    calls, before = [], graph_backend.stats()
    forward, graphs.forward = graphs.forward, lambda **given: calls.append(1) or forward(**given)
    with ThreadPoolExecutor(4) as pool:
        for got, wanted in zip(pool.map(model.encode, batches), expected, strict=True):
            numpy.testing.assert_allclose(got, wanted, atol=1e-5)
    assert (len(calls), graph_backend.stats()) == (len(batches), before)

    model.save(str(tmp_path / "saved"))
    again = sentence_transformers.SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    numpy.testing.assert_allclose(again.encode(batches[1]), expected[1], atol=1e-5)
