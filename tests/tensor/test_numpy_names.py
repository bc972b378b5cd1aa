import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tests.support import entries_of
from tests.tensor import models
from tests.tensor.models import pick


def calls(random, cells):
    """Each takes a tensor or its cells, and another."""
    axis, k = int(random.integers(-cells.ndim, cells.ndim)), int(random.integers(-3, 4))
    size, maybe = cells.shape[axis], pick(random, [axis, axis, None])
    indices, counts = random.integers(-size, max(1, size), (2, 2 * bool(size))), random.integers(3, size=size)
    widths = random.integers(7, size=(cells.ndim, 2)) * (random.random((cells.ndim, 1)) < 0.5)
    mode, end = pick(random, ["edge", "wrap", "reflect", "symmetric"]), cells.take([0] * bool(size), axis)
    return {
        "take": lambda x, y: np.take(x, indices, axis),
        "take flat": lambda x, y: x.take([0, 7, -1][: x.size], mode=["wrap", "clip"][k % 2]),
        "roll": lambda x, y: np.roll(x, k, maybe),
        "roll twice": lambda x, y: np.roll(x, (k, 5), (0, axis)),
        "repeat": lambda x, y: np.repeat(x, abs(k), maybe),
        "repeat each": lambda x, y: x.repeat(counts, axis),
        "pad": lambda x, y: np.pad(x, widths, constant_values=(0, 1)),
        "pad by mode": lambda x, y: np.pad(x, widths * bool(x.size), mode),
        "diff": lambda x, y: np.diff(x, abs(k), axis),
        "diff with ends": lambda x, y: np.diff(x, 1, axis, prepend=1, append=end),
        "unstack": lambda x, y: np.unstack(x, axis=axis),
        "flatten": lambda x, y: x.copy().flatten("CF"[k % 2]),
        "nonzero": lambda x, y: (*np.nonzero(x), *np.where(x), np.argwhere(x)),
        "unique": lambda x, y: (np.sort(np.unique_values(x)), *np.unique_counts(x)),
        "kron": lambda x, y: np.kron(x, y),
        "outer": lambda x, y: np.outer(y, x),
        "vecdot": lambda x, y: np.vecdot(x, np.flip(x), axis=axis),
        "tril": lambda x, y: np.tril(x, k),
        "triu": lambda x, y: np.triu(x, k),
        "dot": lambda x, y: x.dot(x[None].mT),
        "dense operands": lambda x, y: (
            np.vecdot(cells, x, axis=axis),
            np.kron(cells[..., :2], x),
            np.outer(x, [1, 0]),
        ),
        "einsum": lambda x, y: np.einsum("...i,...i->...", x, x, dtype=np.result_type(x.dtype, np.int16)),
    }


NAMES = list(calls(np.random.default_rng(0), np.ones(1)))


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=settings.default.max_examples // 10)
@given(st.integers(0, 2**32 - 1))
def test_as_in_numpy(tiny, name, seed):
    random = np.random.default_rng([seed, NAMES.index(name)])
    options = {"fill": 0, "special": False} if NAMES.index(name) >= NAMES.index("tril") else {}
    tensor, cells = models.random_tensor(random, tiny, models.random_shape(random, 4, random.integers(1, 4)), **options)
    other, other_cells = models.random_tensor(random, tiny, models.random_shape(random, 3, random.integers(1, 3)))
    call = calls(random, cells)[name]
    with models.quietly():
        actual, expected = call(tensor, other), call(cells, other_cells)
    for pair in zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]:
        models.check(*pair)


def test_labels_follow_their_cells():
    t = te.asarray([[1, 0, 2], [0, 3, 0]]).with_labels({"cell": ["a", "b"], "gene": ["x", "y", "z"]})
    results = {
        "zx": te.take(t, [2, 0], "gene"),
        "zxy": te.roll(t, 1, "gene"),
        "xxyyzz": te.repeat(t, 2, "gene"),
        "xzz": np.repeat(t, [1, 0, 2], "gene"),
        "yz": np.diff(t, axis="gene"),
        "": te.pad(t, {"gene": 1}),
    }
    same = [te.tril(t), t.copy(), t.mT, te.diff(t, prepend=0), te.pad(t, {"cell": 1}), te.outer(t[:, 0], t[0])]
    same += [te.vecdot(t, t, axis="cell"), te.unstack(t, axis="cell")[1], *te.split(t, 0.5, seed=0)]
    for genes, result in [*results.items(), *(("xyz", each) for each in same)]:
        assert "gene" in result.dims and "".join(result.labels.get("gene", "")) == genes
    assert te.outer(t[0], t[1, ::-1]).shape == (3, 3) and not te.kron(t, t).labels


@pytest.mark.parametrize("arguments", [(3,), (3, 5, 1), (5, 2, -2, bool), (2, 2, 2), (0,), (1, 1, 0, "int8")])
def test_eye(tiny, arguments):
    models.check(te.eye(*arguments, engine=tiny), np.eye(*arguments))


def test_constants_and_eye_cost_nothing_until_read():
    for name, arguments in ("zeros", ()), ("ones", ("int8",)), ("full", (np.nan,)), ("full", (2.5, int)):
        models.check(getattr(te, name)((2, 3), *arguments), getattr(np, name)((2, 3), *arguments))
    assert te.eye(10**9)[10**9 - 2 :].sum() == 2


@pytest.mark.parametrize("shape", [(210, 200), (40_000,), (3, 10**5, 10**5), (2**40, 2**40)])
def test_random_is_even_exact_and_repeatable(engine, shape):
    coords, values = te.random(shape, nnz=40_000, seed=1, engine=engine).blocks().collect()
    np.testing.assert_equal(te.random(shape, nnz=40_000, seed=1).blocks().collect(), (coords, values))
    assert len(values) == 40_000 and 0 < values.min() < values.max() <= 1
    np.testing.assert_allclose((coords + 0.5).mean(axis=0) / shape, 0.5, atol=0.01)


def test_options_of_random():
    tensor = te.random((10, 10), 0.29, data_rvs=lambda count: np.full(count, 7, "int8"), fill_value=1)
    assert (tensor.density, tensor.dtype, tensor.fill_value, tensor.nbytes) == (0.29, "int8", 1, 29 * 17)
    assert entries_of(te.random((4, 0), 0.5)) == {} and te.random(9, 0, dtype="float32").dtype == "float32"
    for options in {"density": 2}, {"nnz": 10}, {"density": 0.5, "nnz": 1}:
        with pytest.raises(ValueError):
            te.random((3, 3), **options)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csr_matrix, scipy.sparse.coo_array])
def test_scipy_on_either_side(kind):
    cells = np.array([[1.0, 0], [2, 3]])
    tensor, matrix = te.asarray(cells), kind(cells)
    assert (tensor.tocsr().format, tensor.tocsc().format) == ("csr", "csc") and not (tensor.tocsc() != matrix).nnz
    models.check(tensor @ matrix, cells @ cells)
    for operation in matrix.__matmul__, matrix.__mul__:
        with pytest.raises(TypeError, match=r"te\.asarray\(matrix\) @ t"):
            operation(tensor)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda t: np.tril(t + 1), ValueError),
        (lambda t: np.pad(t, 1, "mean"), ValueError),
        (lambda t: np.pad(t, -1), ValueError),
        (lambda t: np.pad(t, 1.5), TypeError),
        (lambda t: np.repeat(t, [1, 2, 3], 0), ValueError),
        (lambda t: np.repeat(t, -1), ValueError),
        (lambda t: np.take(t, 9), IndexError),
        (lambda t: np.diff(t, -1), ValueError),
        (lambda t: np.where(t, 1), ValueError),
        (lambda t: np.vecdot(t, t[:, :1]), ValueError),
        (lambda t: np.einsum("ij->i", t, dtype=int), TypeError),
        (lambda t: t[0].mT, ValueError),
        (lambda t: te.full(2, [1, 2]), ValueError),
    ],
)
def test_bad_arguments(call, error):
    with pytest.raises(error):
        call(te.asarray(np.ones((2, 3))))
