from hypothesis import given
from hypothesis import strategies as st

from graph_backend.graphs.buckets import smallest_bucket
from graph_backend.settings import load


@given(st.integers(1, 5000))
def test_default_buckets_are_the_powers_of_two_and_the_maximum(most):
    powers = [2**exponent for exponent in range(13) if 2**exponent < most]
    assert load({"max_num_seqs": most}).buckets() == (*powers, most)


@given(st.sets(st.integers(1, 64), min_size=1), st.integers(1, 64))
def test_listed_buckets_end_at_the_maximum(sizes, most):
    buckets = load({"batch_sizes": sizes, "max_num_seqs": most}).buckets()
    assert list(buckets) == sorted({size for size in sizes if size <= most} | {most})


@given(st.sets(st.integers(1, 64), min_size=1), st.integers(1, 70))
def test_the_smallest_bucket_that_fits_is_chosen(sizes, rows):
    chosen = smallest_bucket(rows, {size: range(1, size) for size in sizes})
    if rows > max(sizes):
        assert chosen is None
    else:
        assert chosen in sizes
        assert chosen >= rows
        assert not sizes & set(range(rows, chosen))
