"""Which batch sizes get a graph, and which graph a batch gets."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from graph_backend import GraphError, capture
from graph_backend.settings import load


@given(st.integers(1, 5000))
def test_default_buckets_are_the_powers_of_two_and_the_maximum(most):
    powers = [2**exponent for exponent in range(13) if 2**exponent < most]
    assert load({"max_num_seqs": most}).buckets() == (*powers, most)


@given(st.sets(st.integers(1, 64), min_size=1), st.integers(1, 64))
def test_listed_buckets_end_at_the_maximum(sizes, most):
    buckets = load({"batch_sizes": sizes, "max_num_seqs": most}).buckets()
    assert list(buckets) == sorted({size for size in sizes if size <= most} | {most})


@pytest.mark.parametrize("sizes", [[1, 2, 4, 8], [3, 4, 11], [5]], ids=str)
def test_the_smallest_bucket_that_fits_is_chosen(sizes):
    graphs = capture(torch.Tensor.cos, lambda n: torch.rand(n, 2), sizes, compiler="fx")
    for rows in range(1, sizes[-1] + 1):
        result = graphs(torch.rand(rows, 2))  # a view of the bucket's rows
        bucket = result.untyped_storage().nbytes() // result[0].nbytes
        assert (len(result), bucket) == (rows, min(size for size in sizes if size >= rows))
    with pytest.raises(GraphError, match="pass at least 1 row"):
        graphs(torch.rand(0, 2))
