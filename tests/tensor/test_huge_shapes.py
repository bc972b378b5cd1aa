"""Shapes that cannot be made dense, against pydata/sparse and against Python's integers."""

import numpy as np
import pytest
import sparse

import tensor_engine as te
from tests.support import entries_of


def clustered(shape, count, seed=0):
    """Points on a few indices of each axis, so that they meet in sums and products."""
    random = np.random.default_rng(seed)
    return np.stack([random.choice([0, 1, 5, size // 3, size // 2, size - 1], count) for size in shape], axis=1)


OPERATIONS = {
    "transpose": lambda x: x.transpose((2, 0, 1)),
    "reshape": lambda x: x.reshape((x.shape[0], -1)),
    "slice": lambda x: x[1:, ::-5, 5],
    "flip": lambda x: x[::-1],
    "sum": lambda x: x.sum(axis=(0, 2)),
    "max": lambda x: x.max(axis=1),
    "add": lambda x: x * 2 - x[:, ::-1],
    "broadcast": lambda x: x * x[:, :1],
    "concatenate": lambda x: np.concatenate([x, x * 3], axis=1),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_against_pydata_sparse(tiny, name):
    shape = (1_000_003, 900_001, 800_011)
    t = te.from_coords(clustered(shape, 300), np.arange(1, 301), shape, engine=tiny)
    expected = OPERATIONS[name](sparse.COO(t.to_sparse()))
    wanted = {
        tuple(point): value for point, value in zip(expected.coords.T.tolist(), expected.data.tolist(), strict=True)
    }
    assert entries_of(OPERATIONS[name](t).prune()) == {point: value for point, value in wanted.items() if value}


def renumbered(tensor, labels):
    """The dense array of the indices in use."""
    cells = np.zeros([len(each) for each in labels], tensor.dtype)
    for point, value in entries_of(tensor).items():
        cells[tuple(each.index(index) for each, index in zip(labels, point, strict=True))] = value
    return cells


@pytest.mark.parametrize("size", [2**22, 2**40, 2**63 - 1])
def test_keys_of_several_words(tiny, size):
    shape, labels = (size,) * 3, [0, 1, 5, size // 3, size // 2, size - 1]
    t = te.from_coords(clustered(shape, 400), np.arange(400) % 7, shape, engine=tiny)
    cells = renumbered(t, [labels] * 3)
    for operation in (
        lambda x: x.T + x,
        lambda x: x.sum(axis=0),
        lambda x: x.max(axis=2),
        lambda x: x * x.sum(axis=1, keepdims=True),
        lambda x: x * x[-1],
        lambda x: x.diagonal(0, 0, 2),
        lambda x: np.tensordot(x, x, ([0, 1], [2, 0])),
        lambda x: np.einsum("ijk,ilk->ijl", x, x),
        lambda x: x[[-1, 0], :, [0, 1]].sum(axis=0),
        lambda x: x.flip().flip(1).flip((0, 2)) if x is t else x,
    ):
        result = operation(t)
        np.testing.assert_array_equal(renumbered(result, [labels] * result.ndim), operation(cells))
    assert t[-1, 0, 1] == cells[-1, 0, 1]


def test_the_last_cell_flattened(engine):
    t = te.from_coords([[1045506, 523265]], [1], (1045507, 523266), engine=engine)
    assert entries_of(t.reshape(-1)) == {(547078265861,): 1}


def test_an_axis_cannot_outgrow_its_limit(engine):
    t = te.from_coords([[0, 0]], [1], (2**40, 2**40), engine=engine)
    for call in (lambda: t.reshape(-1), lambda: t.tile((2**40, 1))):
        with pytest.raises(ValueError, match=r"2\*\*63"):
            call()


TOO_LARGE = {
    "argtopk with padding": (lambda long, short: te.argtopk(short, 10**9), "k of at most 3"),
    "argtopk of many rows": (lambda long, short: te.argtopk(long, 2), "te.topk"),
    "repeat with counts": (lambda long, short: short.repeat([2**50, 1], axis=0), "positions to repeat"),
    "repeat with labels": (lambda long, short: short.repeat(2**50, axis=0), "with their labels"),
    "pad": (lambda long, short: np.pad(short, 2**50, "wrap"), "positions to pad"),
    "take": (lambda long, short: long.take(range(2**50), axis=0), "positions to take"),
    "index": (lambda long, short: long[range(2**50)], "Give a slice"),
    "sel": (lambda long, short: long.sel(dim_0=range(2**50)), "'dim_0'"),
    "labels": (lambda long, short: long.with_labels({"dim_0": range(2**50)}), "labels of 'dim_0'"),
    "annotations": (lambda long, short: long.with_labels(annotations={"dim_0": {"k": 1}}), "An annotation"),
    "keys": (lambda long, short: te.concatenate([long, long], keys=["a", "b"]).annotations[0], "slice"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_what_cannot_fit_in_memory_is_refused_at_once(engine, name):
    long = te.from_coords([[0, 0]], [1], (2**50, 3), engine=engine)
    short = te.asarray(np.ones((2, 3)), engine=engine).with_labels({"row": ["a", "b"]}, dims=["row", "column"])
    with pytest.raises(te.BudgetError, match=TOO_LARGE[name][1]):
        TOO_LARGE[name][0](long, short)


def test_the_keys_of_a_huge_axis_are_never_gone_through(engine, tmp_path):
    t = te.from_coords([[0, 0]], [1], (2**40, 3), engine=engine)
    both = te.concatenate([t, t], keys=["a", "b"])
    for call in (lambda: both.save(tmp_path / "t"), lambda: both.sel(source="a")):
        with pytest.raises(te.BudgetError, match="too long.*keys="):
            call()
    assert both[2**40 - 1 : 2**40 + 1].annotations[0].source.tolist() == ["a", "b"]
    assert both.with_labels(annotations={"dim_0": None}).save(tmp_path / "t").nnz == 2
