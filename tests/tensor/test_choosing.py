import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tests.support import entries_of, random_points
from tests.tensor import models


@settings(max_examples=settings.default.max_examples // 5)
@given(st.integers(0, 2**32 - 1))
def test_a_split_deals_each_entry_once(tiny, seed):
    random = np.random.default_rng(seed)
    tensor, _ = models.random_tensor(random, tiny, models.random_shape(random, 8), special=False)
    train, test = map(entries_of, te.split(tensor.T, models.pick(random, [0, 0.3, 1]), seed=seed))
    assert not train.keys() & test.keys() and train | test == entries_of(tensor.T)


def test_a_split_depends_only_on_the_seed_and_the_coordinates(tiny, on_cluster):
    points = random_points(0, (70, 80, 3), 2500)

    def held_out(shape, engine, fraction=0.25, seed=7):
        return entries_of(te.split(te.from_coords(points, 1, shape, engine=engine), fraction, seed=seed)[1]).keys()

    expected, count = held_out((70, 80, 3), tiny), len(np.unique(points, axis=0))
    assert expected == held_out((70, 80, 3), on_cluster) == held_out((2**40, 2**40, 9), tiny)
    assert abs(len(expected) / count - 0.25) < 0.03 and held_out((70, 80, 3), tiny, 0.1) < expected
    assert abs(len(expected & held_out((70, 80, 3), tiny, seed=8)) / count - 0.25**2) < 0.02


def test_a_seed_keeps_its_split_between_releases():
    _, test = te.split(te.asarray(np.ones((4, 5))), 0.3, seed=0)
    assert np.flatnonzero(test.todense()).tolist() == [
        3,
        4,
        5,
        6,
        9,
        13,
        14,
        15,
    ]


def test_both_halves_of_a_split_take_one_pass_and_no_sort(engine, capsys):
    train, test = te.split(te.asarray(np.ones((30, 30)), engine=engine), 0.5, seed=0)
    test.explain()
    assert "passes: 1, sorts: 0" in capsys.readouterr().out
    assert sum(half.nnz for half in te.persist(train, test)) == 900


@pytest.mark.parametrize("fraction", [-0.1, 20, np.nan, "0.5", None])
def test_a_fraction_lies_between_0_and_1(fraction):
    with pytest.raises(ValueError, match="from 0 to 1"):
        te.split(te.asarray([1]), fraction, seed=0)


def ranked(entries, k, axis, largest):
    """The points of each fibre's best entries, best first."""
    fibres = {}
    for point, value in entries.items():
        rank = (value != value, 0 if value != value else -value if largest else +value, point[axis])
        fibres.setdefault(point[:axis] + point[axis + 1 :], []).append((rank, point))
    return {fibre: [point for _, point in sorted(found)[:k]] for fibre, found in fibres.items()}


@settings(max_examples=settings.default.max_examples // 2)
@given(st.integers(0, 2**32 - 1), st.booleans())
def test_top_k_matches_a_sort(tiny, seed, largest):
    random = np.random.default_rng(seed)
    shape = models.pick(random, [(2, 900), (60, 30), (9, 9), models.random_shape(random, 7)])
    tensor, _ = models.random_tensor(random, tiny, shape, models.pick(random, ["bool", "int8", "int64", "float32"]))
    axis, k, entries = int(random.integers(len(shape))), models.pick(random, [0, 1, 3, 3, 40]), entries_of(tensor)
    seen, _ = models.random_tensor(random, tiny, shape)
    exclude = models.pick(random, [None, seen, "diagonal" if len(shape) == 2 else None])
    left_out = entries_of(seen) if exclude is seen else {(i, i) for i in range(60)} if exclude else ()
    entries = {point: value for point, value in entries.items() if point not in left_out}
    best = te.topk(tensor, k, axis=axis, largest=largest, exclude=exclude)
    points = [point for fibre in ranked(entries, k, axis, largest).values() for point in fibre]
    np.testing.assert_equal(entries_of(best), {point: entries[point] for point in points})
    if tensor.size:
        models.check(best.flatten()[3:-5], best.todense().ravel()[3:-5])
    if len(shape) == 2:
        indices, values = np.full((shape[0], k), -1), np.full((shape[0], k), tensor.fill_value)
        for (row,), points in ranked(entries, k, 1, largest).items():
            indices[row, : len(points)], values[row, : len(points)] = (
                [j for _, j in points],
                [*map(entries.get, points)],
            )
        np.testing.assert_equal(te.argtopk(tensor, k, largest=largest, exclude=exclude), (indices, values))


@settings(max_examples=settings.default.max_examples // 4)
@given(st.integers(0, 2**32 - 1), st.booleans())
def test_top_k_of_a_product_is_that_of_its_entries(tiny, engine, seed, largest):
    random = np.random.default_rng(seed)
    dtype, options = "float32", {"largest": largest, "exclude": "diagonal"}
    own = models.pick(random, [tiny, engine])
    left, right = (models.random_tensor(random, own, shape, dtype, 0)[0] for shape in [(40, 9), (9, 30)])
    k, product = models.pick(random, [1, 4]), left @ right
    best, expected = (te.topk(each, k, **options) for each in (product, product.persist()))
    np.testing.assert_equal(entries_of(best), entries_of(expected))
    models.check(best.flatten()[35:-5], expected.todense().ravel()[35:-5])


def test_a_product_is_never_written_for_a_top_k(engine, capsys):
    ratings = te.random((300, 200), 0.1, seed=0, dtype="float32", engine=engine)
    te.topk(ratings.T @ ratings, 5, exclude="diagonal").explain()
    assert "multiply row by row, and keep the best 6" in (plan := capsys.readouterr().out) and "sorts: 1" in plan
    te.topk(ratings @ ratings.T.persist(), 5, exclude=ratings[:, :1]).explain()
    assert "sorts: 0" in capsys.readouterr().out


def test_top_k_of_a_huge_shape_by_name_on_a_cluster(on_cluster):
    points = [[2**61, 5], [2**61, 2**62 - 1], [2**61, 7], [3, 3]]
    tensor = te.from_coords(points, [1.0, 3, 2, 0], (2**62, 2**62), engine=on_cluster).with_labels(dims=["a", "b"])
    best = te.topk(tensor, 1, axis="b")
    assert entries_of(best) == {(3, 3): 0, (2**61, 2**62 - 1): 3} and best.dims == ("a", "b")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda t: te.topk(t, -1), ValueError, "negative"),
        (lambda t: te.topk(t * 1j, 1), TypeError, "no order"),
        (lambda t: te.topk(t, 1, exclude="self"), ValueError, "diagonal"),
        (lambda t: te.topk(t, 1, exclude=np.ones((2, 3))), TypeError, "sparse tensor"),
        (lambda t: te.topk(t, 1, exclude=t.T), ValueError, "broadcast"),
        (lambda t: te.argtopk(t[0], 1), ValueError, "matrix"),
    ],
)
def test_bad_arguments_of_a_top_k(call, error, message):
    with pytest.raises(error, match=message):
        call(te.asarray(np.ones((2, 3))))
