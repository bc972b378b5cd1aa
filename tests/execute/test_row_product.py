"""Sparse products that go row by row."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tests.plan.plans import explained, run_as_explained
from tests.support import entries_of


def skewed(random, shape, count, dtype):
    """A matrix with a heavy row and a heavy column, and values that may cancel."""
    coords = np.stack([random.permutation(size)[random.zipf(1.3, count) % size] for size in shape])
    return scipy.sparse.coo_array((random.integers(-2, 4, count).astype(dtype), tuple(coords)), shape).tocsr()


def stretched(matrix, steps, engine):
    """The same entries, `steps` apart."""
    entries, shape = matrix.tocoo(), [size * step for size, step in zip(matrix.shape, steps, strict=True)]
    return te.from_coords(np.stack(entries.coords, axis=1) * np.array(steps), entries.data, shape, engine=engine)


@settings(max_examples=settings().max_examples // 2)
@given(
    st.integers(0, 2**32),
    st.sampled_from(["i4", "f4", "c16"]),
    st.sampled_from([(1, 1, 1), (1, 2**40, 1), (1, 1, 2**40), (2**20, 3, 2**20)]),
    st.sampled_from([40, 900]),
)
def test_products_match_scipy(tiny, seed, dtype, steps, count):
    random = np.random.default_rng(seed)
    left, right = skewed(random, (30, 70), 150, dtype), skewed(random, (70, 600), count, dtype)
    product = stretched(left, steps[:2], tiny) @ stretched(right, steps[1:], tiny)
    assert "row by row" in explained(product)
    (coords, values), _ = run_as_explained(product.blocks())
    left.data, right.data, expected = np.ones(left.nnz), np.ones(right.nnz), (left @ right).toarray()
    np.testing.assert_array_equal(coords // np.array(steps[::2]), np.argwhere((left @ right).toarray()))
    np.testing.assert_array_equal(values, expected[tuple((coords // np.array(steps[::2])).T)])


@pytest.mark.parametrize("where", ["tiny", "on_cluster"])
def test_a_side_that_does_not_fit_goes_in_panels(request, where):
    engine, count = request.getfixturevalue(where), {"tiny": 6000, "on_cluster": 3_000_000}[where]
    matrix = skewed(np.random.default_rng(0), (count // 6, 40), count, "f8")
    t = te.asarray(matrix, engine=engine)
    assert "panels" in explained(t.T @ t)
    np.testing.assert_array_equal((t.T @ t).todense(), (matrix.T @ matrix).toarray())


def test_a_product_is_an_ordered_scan(engine):
    matrix = skewed(np.random.default_rng(1), (200, 5000), 20_000, "f8")
    t, cells = te.asarray(matrix, engine=engine), matrix.toarray()
    product, expected = t[:, :200] @ t, cells[:, :200] @ cells
    assert run_as_explained(product.blocks())[1] == run_as_explained((product + t).max(axis=1).blocks())[1] == 0
    np.testing.assert_array_equal((product + t).todense(), expected + cells)
    np.testing.assert_array_equal(product.reshape(-1)[4321:77_777].todense(), expected.ravel()[4321:77_777])
    np.testing.assert_array_equal((t[:, :200] @ product).todense(), cells[:, :200] @ expected)


def test_the_last_cell_of_the_longest_keys(engine):
    size = 2**32
    left = te.from_coords([[0, 0], [size - 1, 1]], [2, 3], (size, 2), engine=engine)
    assert entries_of(left @ left.T) == {(0, 0): 4, (size - 1, size - 1): 9}
