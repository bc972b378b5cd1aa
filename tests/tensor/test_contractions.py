import h5py
import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tests.support import assert_same, entries_of, random_points
from tests.tensor import models

seeds = st.integers(0, 2**32 - 1)


def operand(random, engine, shape, kind):
    """It and its cells."""
    dtype = models.pick(random, models.DTYPES)
    if kind == "sparse" and shape:
        return models.random_tensor(random, engine, shape, dtype, fill=0, special=False)
    cells = models.random_values(random, shape, dtype, special=False)
    if kind == "zarr" and cells.size and shape:
        return zarr.create_array({}, data=cells, chunks=tuple(-(-size // 2) for size in shape)), cells
    return np.asfortranarray(cells) if shape and random.random() < 0.3 else cells, cells


def check_einsum(seed, engine, longest):
    random = np.random.default_rng(seed)
    sizes = dict(zip("abcd", models.random_shape(random, longest, 4), strict=True))
    terms = ["".join(random.choice(list("abcd"), random.integers(i == 0, 4))) for i in range(random.integers(1, 5))]
    used = sorted(set("".join(terms)))
    equation = ",".join(terms) + "->" + "".join(random.permutation(used)[: random.integers(min(3, len(used)) + 1)])
    pairs = []
    for number, term in enumerate(terms):
        own = {label: 1 if random.random() < 0.1 else size for label, size in sizes.items()}
        kind = models.pick(random, ["sparse", "sparse", "numpy", "zarr"]) if number else "sparse"
        pairs.append(operand(random, engine, tuple(own[label] for label in term), kind))
    operands, arrays = zip(*pairs, strict=True)
    models.check(np.einsum(equation, *operands), np.asarray(np.einsum(equation, *arrays)), f"{equation} {operands}")


@given(seeds)
@settings(max_examples=3 * settings().max_examples)
def test_einsum_matches_numpy(engine, seed):
    check_einsum(seed, engine, 4)


@given(seeds)
@settings(max_examples=settings().max_examples // 2)
def test_einsum_matches_numpy_when_it_spills(tiny, seed):
    check_einsum(seed, tiny, 14)


@pytest.mark.parametrize("seed", range(4))
def test_einsum_runs_on_a_cluster(on_cluster, seed):
    check_einsum(seed, on_cluster, 6)


@pytest.mark.parametrize("kinds", [("sparse", "sparse"), ("sparse", "numpy"), ("numpy", "sparse")])
@pytest.mark.parametrize(
    "shapes",
    [((4,), (4,)), ((3, 4), (4,)), ((4,), (2, 4, 5)), ((3, 4), (4, 5)), ((2, 1, 3, 4), (5, 4, 2)), ((3, 0), (0, 2))],
)
def test_matmul_and_dot(engine, kinds, shapes):
    random = np.random.default_rng(5)
    (a, x), (b, y) = (operand(random, engine, shape, kind) for shape, kind in zip(shapes, kinds, strict=True))
    models.check(a @ b, np.asarray(x @ y))
    models.check(np.dot(a, b), np.asarray(np.dot(x, y)))


@pytest.mark.parametrize("axes", [0, 1, ([0, 2], [2, 0]), (-1, 0)])
def test_tensordot(engine, axes):
    x = np.random.default_rng(0).integers(0, 3, (2, 3, 4))
    t = te.asarray(x, engine=engine)
    models.check(np.tensordot(t, t.T, axes), np.tensordot(x, x.T, axes))
    models.check(np.tensordot(t, x.T, axes), np.tensordot(x, x.T, axes))


@pytest.mark.parametrize("arguments", [("ij,jk",), ("...j,jk",), ("ba,ac",), ("i...,...k->k...",)])
def test_implicit_outputs_and_ellipses(engine, arguments):
    x = np.arange(9).reshape(3, 3) % 4
    t = te.asarray(x, engine=engine)
    models.check(np.einsum(*arguments, t, t), np.einsum(*arguments, x, x))
    models.check(np.einsum(t, [0, 1], t, [2, 1], [2, 0]), x @ x.T)


def test_a_huge_tensor_times_a_vector_stays_sparse(engine):
    t = te.from_coords([[5, 999_999, 1]], [3], (10**6, 10**6, 2), engine=engine)
    assert entries_of(np.tensordot(t, [2, 2], 1)) == {(5, 999_999): 6}
    assert entries_of(t @ np.array([[1, 1], [2, 4]])) == {(5, 999_999, 0): 6, (5, 999_999, 1): 12}


def test_results_that_are_dense_by_nature_are_arrays(engine):
    t = te.asarray(np.eye(3), engine=engine)
    assert [type(t @ other) for other in (np.ones((3, 2)), np.ones(3), t)] == [np.ndarray, np.ndarray, te.SparseTensor]


@pytest.mark.parametrize("on_the_left", [False, True])
@pytest.mark.parametrize("kind", ["numpy", "zarr", "h5py"])
def test_out_is_written_whole(tiny, tmp_path, kind, on_the_left):
    random = np.random.default_rng(1)
    x, dense = random.integers(1, 9, (300, 40)) * (random.random((300, 1)) < 0.1), random.integers(0, 5, (40, 17))
    t, source = te.asarray(x, engine=tiny), zarr.create_array({}, data=dense, chunks=(16, 4))
    expected = (x @ dense).T if on_the_left else x @ dense
    stale = np.full(expected.shape, -1)
    with h5py.File(tmp_path / "out.h5", "w") as file:
        out = {"numpy": stale, "zarr": zarr.create_array({}, data=stale), "h5py": file.create_dataset("x", data=stale)}[
            kind
        ]
        assert te.einsum("ij,jk->" + ("ki" if on_the_left else "ik"), t, source, out=out) is out
        assert_same(out[...], expected)


def test_an_outer_product_with_an_array_on_disk(tiny):
    dense = zarr.create_array({}, data=np.arange(400.0), chunks=(50,))
    assert_same(np.tensordot(te.asarray([0, 2], engine=tiny), dense, 0), np.outer([0, 2], dense[:]))


def test_a_heavy_key_is_paired_in_batches(tiny):
    column = te.from_coords((np.arange(300), np.zeros(300, int)), np.arange(300), (300, 5), engine=tiny)
    assert_same((column @ column.T).todense(), np.outer(np.arange(300), np.arange(300)))


def test_sums_are_in_double_precision(engine):
    t = te.asarray(np.array([[2**24, 1, 1, -(2**24)]], "float32"), engine=engine)
    assert_same(t @ np.ones(4, "float32"), np.array([2], "float32"))
    assert_same((t @ te.asarray(np.ones(4, "float32"))).todense(), np.array([2], "float32"))


def test_many_factors_never_meet_each_other(engine):
    shape = (3000, 4000, 5000)
    t = te.from_coords(random_points(0, shape, 50), 1.5, shape, engine=engine)
    factors = [np.random.default_rng(size).random((size, 3)) for size in shape]
    np.testing.assert_allclose(np.einsum("ijk,jr,kr->ir", t, *factors[1:]), te.mttkrp(t, factors, 0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: (t + 1) @ t.T, "fill value of zero"),
        (lambda t: t @ t, "cannot be multiplied"),
        (lambda t: np.tensordot(t, t, 1), "do not match"),
        (lambda t: np.einsum("ij,ij", t, t.T), "has size 3"),
        (lambda t: np.einsum("ijk", t), "axes|subscript"),
        (lambda t: np.einsum("ij->ii", t), "repeats|more than once"),
        (lambda t: te.matmul(t, np.ones(3), out=np.ones(3)), r"shape \(2,\)"),
    ],
)
def test_bad_contractions_are_refused(engine, call, message):
    with pytest.raises(ValueError, match=message):
        call(te.asarray(np.ones((2, 3)), engine=engine))


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_a_wide_accumulator_takes_each_block_in_the_order_of_its_rows(dtype):
    random = np.random.default_rng(0)
    cells = (random.integers(1, 9, (60, 5000)) * (random.random((60, 5000)) < np.arange(5000) % 7 / 12)).astype(dtype)
    dense = random.integers(-9, 9, (60, 37)).astype(dtype)
    np.testing.assert_array_equal(te.asarray(cells).T @ dense, cells.T @ dense)


@pytest.mark.parametrize("width", [7, 8, 15, 16, 33, 64, 70, 5, 53, 105])
def test_dense_rows_of_any_width_on_either_side(scratch, width):
    """The sums of the transpose are too many for the cache, and the first column has more entries than one stretch."""
    random = np.random.default_rng(width)
    cells = random.integers(1, 9, (100, 20_000)) * (random.random((100, 20_000)) < 0.2).astype(np.float32)
    cells[:, 0] = 1
    left, right = (random.integers(-9, 9, (rows, width)).astype(np.float32) for rows in cells.shape)
    with te.Engine(memory="256MiB", scratch=scratch, workers=2) as engine:
        t = te.from_coords(np.argwhere(cells), cells[cells != 0], cells.shape, engine=engine)
        np.testing.assert_array_equal(t @ right, cells @ right, strict=True)
        np.testing.assert_array_equal(t.T @ left, cells.T @ left, strict=True)
