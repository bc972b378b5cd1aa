"""Products in other semirings and under masks, and the masks that the planner finds."""

import numpy as np
import pytest
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.execute.accumulate import UnmergedAccumulator
from tensor_engine.runtime import Task
from tests.plan.plans import counting, explained, run_as_explained
from tests.support import entries_of
from tests.tensor.models import check, pick, quietly, random_values

#: For each semiring: its sum, its product, and the type of the operands in most tests, as each type is compiled apart.
SEMIRINGS = {
    "plus_times": (np.add, np.multiply, "f8"),
    "min_plus": (np.minimum, np.add, "f8"),
    "max_times": (np.maximum, np.multiply, "f4"),
    "max_min": (np.maximum, np.minimum, "i2"),
    "min_second": (np.minimum, lambda a, b: np.broadcast_arrays(a, b)[1], "u8"),
    "or_and": (np.logical_or, np.logical_and, "f8"),
    "plus_pair": (np.add, lambda a, b: np.ones(np.broadcast(a, b).shape, np.int64), "f8"),
}


def operand(random, engine, shape, dtype, density=None, is_dense=False):
    """Return an operand, its cells, and which of those take part. A tensor may be a transposed one."""
    values = random_values(random, shape, dtype)
    if is_dense:
        return values, values, np.ones(shape, bool)
    stored = random.random(shape) < (density or pick(random, [0.02, 0.3, 1]))
    if random.random() < 0.3:
        return te.from_coords(np.nonzero(stored.T), values.T[stored.T], shape[::-1], engine=engine).T, values, stored
    return te.from_coords(np.nonzero(stored), values[stored], shape, engine=engine), values, stored


def model(semiring, left, right, wanted=True):
    """Return the cells of a product, and which of them are stored."""
    (plus, times, _), (_, a, in_a), (_, b, in_b) = SEMIRINGS[semiring], left, right
    new = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    a, in_a = (x[None] if x.ndim == 1 else x for x in (a, in_a))
    b, in_b = (x[:, None] if x.ndim == 1 else x for x in (b, in_b))
    with quietly():
        products, paired = times(a[..., None], b[..., None, :, :]), in_a[..., None] & in_b[..., None, :, :]
        kind = products.dtype.kind
        ends = (np.iinfo(products.dtype).min, np.iinfo(products.dtype).max) if kind in "iu" else (-np.inf, np.inf)
        identity = products.dtype.type({np.maximum: ends[0], np.minimum: ends[1]}.get(plus, 0))
        cells = plus.reduce(products, -2, where=paired, initial=identity).squeeze(new)
    stored = paired.any(-2).squeeze(new) & wanted
    return np.where(stored, cells, identity), stored


def assert_product(actual, cells, stored):
    check(actual, cells)
    if isinstance(actual, te.SparseTensor):
        np.testing.assert_array_equal(run_as_explained(actual.blocks())[0][0], np.argwhere(stored))


@pytest.mark.parametrize("semiring", SEMIRINGS)
@settings(max_examples=settings().max_examples // 3)
@given(st.integers(0, 2**32))
def test_products_match_a_dense_model(tiny, semiring, seed):
    random, dtype = np.random.default_rng(seed), SEMIRINGS[semiring][2]
    n, k, m = (pick(random, [1, 4, 9, 16]) for _ in range(3))
    shapes = pick(
        random, [*[[(n, k), (k, m)]] * 4, [(k,), (k, m)], [(n, k), (k,)], [(k,), (k,)], [(2, n, k), (1, k, m)]]
    )
    shape = np.matmul(*map(np.zeros, shapes)).shape
    has_mask = bool(shape) and random.random() < 0.6
    kinds = pick(random, [(0, 0), (0, 0), (0, 1), (1, 0), *[(1, 1)] * has_mask])
    left, right = (operand(random, tiny, own, dtype, is_dense=kind) for own, kind in zip(shapes, kinds, strict=True))
    mask, _, wanted = (
        operand(random, tiny, pick(random, [shape, shape, shape[-1:]]), "f8") if has_mask else (None, 0, True)
    )
    assert_product(te.matmul(left[0], right[0], semiring=semiring, mask=mask), *model(semiring, left, right, wanted))


@pytest.mark.parametrize(
    ("sizes", "densities", "plan"),
    [
        ((6, 300, 20), (0.3, 0.4, 0.5), "panels"),
        ((2, 60, 100), (0.5, 0.5, 0.9), "panels"),  # A row of the mask is longer than a batch.
        ((8, 3, 400), (1, 0.9, 0.01), "within a mask"),  # The mask's columns are searched for.
        ((3, 20, 12_000), (0.5, 0.001, 0.01), "within a mask"),  # The columns are renumbered.
    ],
)
def test_each_way_of_going_row_by_row(tiny, sizes, densities, plan):
    random, (n, k, m), semiring = np.random.default_rng(1), sizes, "min_plus"
    left, right, mask = map(
        lambda shape, density: operand(random, tiny, shape, "f8", density), [(n, k), (k, m), (n, m)], densities
    )
    a, b, c = (each[0].persist() for each in (left, right, mask))
    product, (cells, stored) = te.matmul(a, b, semiring=semiring, mask=c), model(semiring, left, right, mask[2])
    assert plan in explained(product)
    assert_product(product, cells, stored)
    assert_product(product.reshape(-1)[17:-23], cells.ravel()[17:-23], stored.ravel()[17:-23])
    assert_product(product.T, cells.T, stored.T)
    assert_product(te.matmul(a, b, semiring=semiring), *model(semiring, left, right))


@pytest.mark.parametrize("semiring", ["plus_times", "min_plus"])
def test_keys_of_several_words_are_paired(tiny, semiring):
    random, step = np.random.default_rng(2), 2**40
    given = [operand(random, tiny, (8, 8), "f8", 0.4) for _ in range(3)]
    a, b, c = (te.from_coords(np.argwhere(s) * step, v[s], (8 * step,) * 2, engine=tiny) for _, v, s in given)
    product, (cells, stored) = te.matmul(a, b, semiring=semiring, mask=c), model(semiring, *given[:2], given[2][2])
    assert "multiply pairs" in explained(product)
    coords, values = product.blocks().collect()
    np.testing.assert_array_equal(coords, np.argwhere(stored) * step)
    np.testing.assert_array_equal(values, cells[stored])


@pytest.mark.parametrize("semiring", ["plus_times", "min_plus"])
@pytest.mark.parametrize("sizes", [(700, 9), (9, 700), (700, 600)])
def test_dense_operands_that_cannot_be_held(tiny, semiring, sizes):
    random, (n, m) = np.random.default_rng(3), sizes
    left, right = (operand(random, tiny, shape, "f8", is_dense=True) for shape in [(n, 4), (4, m)])
    mask = operand(random, tiny, sizes, "f8", 300 / n / m)
    a, b = (
        zarr.create_array({}, data=each[0], chunks=tuple(min(s, 100) for s in each[0].shape)) for each in (left, right)
    )
    product = te.matmul(a, b, semiring=semiring, mask=mask[0])
    assert "look up" in explained(product)
    assert_product(product, *model(semiring, left, right, mask[2]))
    turned = zarr.create_array({}, data=right[0].T, chunks=(100, 4))
    check(te.matmul(mask[0], turned, semiring=semiring), model(semiring, mask, (None, right[1].T, right[2].T))[0])


def test_types_and_fill_values(engine):
    def square(dtype, semiring):
        t = te.asarray(np.array([[0, 1], [1, 0]], dtype), engine=engine)
        return (product := te.matmul(t, t, semiring=semiring)).dtype, product.fill_value, product[0, 0]

    assert square("f2", "min_plus") == ("f2", np.inf, 2)
    assert square("?", "min_plus") == ("i8", 2**63 - 1, 2)
    assert square("c8", "or_and") == ("?", False, True)
    assert square("c8", "plus_pair") == ("i8", 0, 1)
    empty = te.matmul(te.zeros((2, 0), engine=engine), np.zeros((0, 1)), semiring="max_min")
    assert empty.tolist() == [[-np.inf]] * 2


def test_narrow_integers_are_widened(engine):
    a = te.asarray(np.int8([[100]]), engine=engine)
    assert te.matmul(a, a, semiring="min_plus").todense().tolist() == [[200]]
    assert te.matmul(a, np.int8([127]), semiring="min_plus").tolist() == [227]
    assert te.matmul(a, a, semiring="max_times").todense().tolist() == [[10_000]]


@pytest.mark.parametrize("form", ["sparse", "vector", "matrix"])
def test_integer_lengths_that_do_not_fit_raise(engine, form):
    def least(left, right):
        b = np.array(right) if form == "vector" else np.array([right, right]).T
        b = te.asarray(b, engine=engine) if form == "sparse" else b
        return te.matmul(te.asarray([left], engine=engine), b, semiring="min_plus").min()

    top, half = 2**63 - 1, 2**62
    assert least([half, 1], [half + 5, 2]) == 3
    assert least([-3, 5], [top, top]) == top
    for left, right in ([half], [half + 5]), ([half], [half - 1]), ([-half, 1], [-half - 5, 1]):
        with pytest.raises(OverflowError, match="astype"):
            least(left, right)


def test_the_advice_for_an_ordinary_product_of_lengths(engine):
    for dtype in int, float:
        t = te.asarray(np.array([[0, 2], [3, 0]], dtype), engine=engine)
        with pytest.raises(ValueError, match="stands for no value.*changes the unstored cells to 0.*semiring="):
            te.matmul(t, t, semiring="min_plus") @ t


def test_products_can_be_chained_written_and_ranked(engine):
    a = te.asarray([[0, 1.0, 5], [0, 0, 2], [4, 0, 0]], engine=engine)
    twice = te.matmul(a, a, semiring="min_plus")
    assert entries_of(te.matmul(twice, a, semiring="min_plus").diagonal()) == {(0,): 7, (1,): 7, (2,): 7}
    np.testing.assert_array_equal(te.matmul(a, a, semiring="min_plus", out=np.zeros((3, 3))), twice.todense())
    assert entries_of(te.topk(twice, 1)) == {(0, 0): 9, (1, 0): 6, (2, 2): 9}
    assert entries_of(te.topk(te.matmul(a, a, mask=a), 1)) == {(0, 2): 2}


def test_a_mask_of_booleans_counts_where_it_is_true(engine):
    t = te.asarray([[1, 5], [0, 7]], engine=engine)
    assert entries_of(te.matmul(t, t, mask=t > 1)) == {(0, 1): 40, (1, 1): 49}
    assert entries_of(te.matmul(t, t, mask=t * 0)) == entries_of(t @ t)
    with pytest.raises(ValueError, match=r"unstored cells are True.*te\.where\(mask, product, 0\)"):
        te.matmul(t, t, mask=t < 2)
    assert te.where(t < 2, t @ t, 0).todense().tolist() == [[1, 0], [0, 0]]


def test_a_mask_gives_its_labels_and_must_agree_with_the_operands(engine):
    rated = te.asarray([[1, 0], [0, 1]], engine=engine).with_labels({"user": ["a", "b"], "item": ["x", "y"]})
    assert te.matmul(np.ones((2, 3)), np.ones((3, 2)), mask=rated).labels["item"].tolist() == ["x", "y"]
    with pytest.raises(ValueError, match="labels on 'user' and 'item' differ"):
        te.matmul(rated, rated.T, mask=rated)


def test_bad_arguments(engine):
    t = te.eye(3, engine=engine)
    with pytest.raises(ValueError, match="semiring must be one of 'plus_times', 'min_plus'"):
        te.matmul(t, t, semiring="tropical")
    with pytest.raises(TypeError, match="Complex numbers have no order"):
        te.matmul(t * 1j, t, semiring="max_times")
    with pytest.raises(TypeError, match="mask must be a sparse tensor"):
        te.matmul(t, t, mask=np.eye(3))
    for a, mask in (t, t[:2]), (t[0], t), (t[0], t[0, :2]):
        with pytest.raises(ValueError, match="does not broadcast"):
            te.matmul(a, t, mask=mask)
    with pytest.raises(ValueError, match="fill value of zero"):
        te.matmul(t + 1, t, mask=t)


@settings(max_examples=settings().max_examples // 2)
@given(st.integers(0, 2**32), st.sampled_from(["f4", "f8", "i8"]), st.sampled_from([5, 18]))
def test_a_mask_that_the_planner_finds_changes_no_cell(tiny, seed, dtype, size):
    random = np.random.default_rng(seed)
    a, b, c = (operand(random, tiny, (size, size), dtype, pick(random, [0.1, 0.6]))[0] for _ in range(3))
    if dtype != "i8" and random.random() < 0.2:  # Finite operands whose product overflows.
        a, b = (each * np.dtype(dtype).type(2.0 ** (np.finfo(dtype).maxexp // 2 + 2)) for each in (a, b))
    product = (a @ b).T if random.random() < 0.3 else a @ b
    result = product * c if random.random() < 0.5 else c * product
    assert "within a mask" in explained(result) or size == 5
    with quietly():
        check(result, product.todense() * c.todense())


def test_a_long_row_of_a_mask_with_several_summed_axes(tiny):
    random = np.random.default_rng(7)
    a, b, c = (random.integers(0, 2, shape) * 1.0 for shape in [(2, 4, 5), (5, 4, 200), (2, 200)])
    x, y, z = (te.asarray(each, engine=tiny) for each in (a, b, c))
    result = te.einsum("ijk,kjl->il", x, y) * z
    assert "within a mask, in up to" in explained(result)
    check(result, np.einsum("ijk,kjl->il", a, b) * c)


def test_the_planner_finds_no_mask_where_other_cells_count(engine):
    t = te.asarray(np.eye(4) + np.eye(4, k=1), engine=engine)
    for result in (t @ t) * (t + 1), (t @ t) * t + t @ t, (t @ t) + t, te.matmul(t, t, semiring="min_plus") * t:
        assert "mask" not in explained(result)
    assert np.isnan((te.asarray([[np.inf]], engine=engine) @ t[:1] * te.zeros((1, 4)))[0, 0])


@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_a_hub_is_not_multiplied_out(engine, dtype):
    """Without the mask, each of these would make 9e8 entries."""
    n = 30_000
    spokes = np.stack([np.zeros(n - 1, int), np.arange(1, n)], axis=1)
    half = te.from_coords(np.vstack([spokes, [[1, 2], [2, 3]]]), np.dtype(dtype).type(1), (n, n), engine=engine)
    a = (half + half.T).persist()
    assert ((a @ a) * a).sum() == te.einsum("ij,jk,ki->", a, a, a) == 12


def test_a_short_vector_reads_only_its_rows(engine):
    a, x = te.eye(200_000, k=1, engine=engine).persist(), te.from_coords([[5], [7]], 2.0, (200_000,), engine=engine)
    assert "multiply pairs" in explained(step := te.matmul(x, a, semiring="min_plus"))
    assert entries_of(step) == {(6,): 3, (8,): 3}


@pytest.mark.parametrize(
    ("subscripts", "dense"),
    [
        ("ij,jk,ki->i", ""),
        ("ik,ij,jk->ik", ""),
        ("bij,bjk,bik->b", ""),
        ("ij,jk,kl,li->j", ""),
        ("ir,jr,ij->ij", "01"),
        ("ji,ri,rj,j->i", "123"),
    ],
)
def test_einsum_finds_masks(tiny, subscripts, dense):
    random, sizes = np.random.default_rng(4), dict(zip("bijklr", (2, 9, 10, 11, 12, 3), strict=True))
    arrays = [
        random.integers(-2, 3, [sizes[label] for label in term]) * 1.0 for term in subscripts.split("->")[0].split(",")
    ]
    result = te.einsum(
        subscripts, *(x if str(i) in dense else te.asarray(x, engine=tiny) for i, x in enumerate(arrays))
    )
    check(result, np.einsum(subscripts, *arrays))
    assert isinstance(result, np.ndarray) or "mask" in explained(result)


def test_on_a_cluster(on_cluster):
    random = np.random.default_rng(5)
    a, b, mask = (operand(random, on_cluster, (30, 30), "f8", 0.3) for _ in range(3))
    p, q = (operand(random, on_cluster, (30, 30), "f8", is_dense=True) for _ in range(2))
    for left, right in (a, b), (a, q), (p, q):
        product = te.matmul(left[0], right[0], semiring="min_plus", mask=mask[0])
        check(product, model("min_plus", left, right, mask[2])[0])
    check(te.matmul(p[0], b[0], semiring="min_plus"), model("min_plus", p, b)[0])


@pytest.mark.parametrize("semiring", ["plus_times", "min_plus"])
@pytest.mark.parametrize("room", [True, False])
def test_a_vector_takes_the_accumulators_of_tasks_unmerged(engine, monkeypatch, semiring, room):
    random = np.random.default_rng(6)
    a, x = operand(random, engine, (700, 600), "f8", 0.5)[0].persist(), random_values(random, 700, "f8")
    a = te.concatenate([a, te.zeros((700, 3), engine=engine)], axis=1).persist()
    merged = te.matmul(x, a, semiring=semiring, out=np.empty(603))
    if not room:
        monkeypatch.setattr(Task, "hold", lambda *arguments: None)
    calls = counting(monkeypatch, UnmergedAccumulator, "finish")
    np.testing.assert_array_equal(te.matmul(x, a, semiring=semiring), merged)
    assert len(calls) > 1
