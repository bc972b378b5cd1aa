"""Tile programs give what the same steps give on arrays, and they are used where the manual says so."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.execute.tiles import TileRunner
from tensor_engine.model import Block, Tile, vectorized
from tensor_engine.runtime import Task
from tensor_engine.store import Packed
from tensor_engine.store.blocks import writer
from tests.plan.plans import counting

TYPES = ["?", "i1", "u2", "i4", "i8", "u8", "f4", "f8"]
BINARY = [np.add, np.subtract, np.multiply, np.divide, np.floor_divide, np.remainder, np.maximum, np.fmin, np.less]
BINARY += [np.equal, np.logical_and, np.hypot, np.bitwise_or]
UNARY = [np.sqrt, np.negative, np.absolute, np.isnan, np.sign, np.tanh, vectorized(np.log1p), vectorized(np.exp)]
CONSTANTS = [0, 2, -3, 300, 2**70, 0.1, np.nan, True, np.float32(0.1), np.int64(-2), np.array(1.5)]
STEPS = st.one_of(
    st.sampled_from(UNARY).map(lambda function: lambda x, first: function(x)),
    st.sampled_from(BINARY).map(lambda function: function),
    st.builds(lambda f, c: lambda x, first: f(c, x), st.sampled_from(BINARY), st.sampled_from(CONSTANTS)),
    st.builds(lambda f, c: lambda x, first: f(x, c), st.sampled_from(BINARY), st.sampled_from(CONSTANTS)),
    st.sampled_from([2, 2.0, 3, 0.5, -1, 1.5]).map(lambda c: lambda x, first: operator.pow(x, c)),
    st.sampled_from(TYPES).map(lambda dtype: lambda x, first: x.astype(dtype)),
    st.sampled_from(CONSTANTS[:4]).map(lambda c: lambda x, first: np.where(first > 1, x, c)),
    st.sampled_from([(0, 5), (None, 2.5), (-1, None)]).map(lambda bounds: lambda x, first: np.clip(x, *bounds)),
)


@settings(max_examples=150)
@given(st.sampled_from(TYPES), st.lists(STEPS, min_size=1, max_size=4), st.sampled_from([1, 17, 9000]), st.booleans())
def test_traced_steps_give_the_bits_that_numpy_gives(dtype, steps, length, drops):
    def apply(block):
        values = block.values
        for step in steps:
            values = step(values, block.values)
        return Block(block.keys, values).where(block.values != 2) if drops else Block(block.keys, values)

    with np.errstate(all="ignore"):
        numbers = np.random.default_rng(length).choice([0, 1, 2, -1, 7.5, 100, 1e30, np.inf, np.nan], length)
        block = Block(np.arange(length, dtype="u4"), numbers.astype(dtype))
        try:
            expected = apply(block)
        except (TypeError, OverflowError, ValueError):
            return  # Such a step is refused when it is added to a tensor.
    runner = TileRunner.traced(Task(2**25, None), block, lambda runner, tiles: runner.output(apply(tiles), None))
    found = [each for _, each in (*runner.run(block), *runner.finish())] if runner else [expected]
    for position, array in enumerate(expected.arrays):
        joined = np.concatenate([array[:0], *(each.arrays[position] for each in found)])
        np.testing.assert_array_equal(joined, array, strict=True)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Matrices whose blocks have a whole frame and a short one, with rows from empty to longer than a block."""
    folder, random, made = tmp_path_factory.mktemp("tiles"), np.random.default_rng(0), {}
    is_stored = random.random((150, 7000)) < random.choice([0, 0.0005, 0.05, 0.9], (150, 1), p=[0.1, 0.5, 0.35, 0.05])
    counts = random.geometric(0.6, is_stored.shape) * is_stored
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writer, "BLOCK_ENTRIES", 5000)
        for dtype in "u2", "i8", "f4", "f8":
            made[dtype] = (counts * (1.1 if dtype == "f8" else 1)).astype(dtype)
            te.asarray(made[dtype]).save(folder / dtype)
    return folder, made


def normalized(t):
    totals = t.sum(axis=1, keepdims=True)
    return np.log1p(t.map_stored(np.divide, totals) if isinstance(t, te.SparseTensor) else t / np.maximum(totals, 1e-9))


JOBS = {
    "column sums": lambda t: t.sum(axis=0),
    "row sums": lambda t: t.sum(axis=1),
    "the sum": lambda t: t.sum(),
    "column counts": lambda t: (t > 1).sum(axis=0),
    "row means with a fill value": lambda t: (t + 2).mean(axis=1),
    "column maxima": lambda t: t.max(axis=0),
    "row minima": lambda t: (3.0 - t).min(axis=1),
    "column variances": lambda t: normalized(t).var(axis=0),
    "row variances of large values": lambda t: (t.astype("f8") + 1e9).var(axis=1),
    "column variances of large values": lambda t: (t.astype("f8") + 1e9).var(axis=0),
    "chosen columns": lambda t: (t * 2)[:, np.arange(7000) % 7 < 2].sum(axis=1, dtype="f8"),
    "the variance": lambda t: t.var(),
    "a vector on the right": lambda t: t @ np.linspace(1, 2, 7000),
    "a vector on the left": lambda t: np.linspace(1, 2, 150) @ t,
    "a weight for each column": lambda t: (t * np.arange(7000.0)).sum(axis=1),
}


@pytest.mark.parametrize("dtype", ["u2", "i8", "f4", "f8"])
@pytest.mark.parametrize("job", JOBS)
def test_a_scan_unpacks_stored_blocks_in_its_program(stores, scratch, monkeypatch, job, dtype):
    run, fed = TileRunner.run, []
    monkeypatch.setattr(TileRunner, "run", lambda self, entries: fed.append(type(entries)) or run(self, entries))
    with te.Engine(memory="256MiB", scratch=scratch, workers=2) as engine:
        t = te.open(stores[0] / dtype, engine=engine)
        found = JOBS[job](t)
        found = found.todense() if isinstance(found, te.SparseTensor) else found
        assert any(issubclass(each, Packed) for each in fed)
        np.testing.assert_allclose(found, JOBS[job](stores[1][dtype]), rtol=2e-5 if dtype == "f4" else 1e-6)
        monkeypatch.setattr(TileRunner, "traced", lambda *arguments: None)
        general = JOBS[job](t)
        general = general.todense() if isinstance(general, te.SparseTensor) else general
    np.testing.assert_allclose(found, general, rtol=2e-7, strict=True)


@given(st.integers(0, 149), st.integers(0, 150))
@settings(max_examples=25)
def test_a_range_of_rows_takes_only_its_own_entries(stores, start, stop):
    t, cells = te.open(stores[0] / "i8")[start:stop], stores[1]["i8"][start:stop]
    for axis, found in enumerate(te.persist(t.sum(axis=0), t.sum(axis=1))):
        np.testing.assert_array_equal(found.todense(), cells.sum(axis=axis))


def test_a_function_that_tiles_do_not_know_runs_between_two_programs(stores):
    t, cells = te.open(stores[0] / "f4"), stores[1]["f4"]
    rounded, doubled = te.persist(np.sqrt(t).round(1).sum(axis=0), t.map_stored(lambda x: 2 * x).sum(axis=0))
    np.testing.assert_allclose(rounded.todense(), np.sqrt(cells).round(1).sum(axis=0), rtol=1e-5)
    np.testing.assert_array_equal(doubled.todense(), 2 * cells.sum(axis=0))


def test_a_long_list_of_steps_uses_its_tiles_again(stores):
    t, cells = te.open(stores[0] / "f8"), stores[1]["f8"]
    for _ in range(40):
        t, cells = t * 1.01 + t, cells * 1.01 + cells
    np.testing.assert_array_equal(t.todense(), cells)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("has_missing", [False, True])
def test_groups_are_numbered_in_the_program_that_reads_them(scratch, monkeypatch, axis, has_missing):
    random = np.random.default_rng(0)
    cells, groups = random.poisson(0.5, (300, 300)).astype("f4"), random.integers(0, 4, 300).astype(float)
    groups[groups == 3] = np.nan if has_missing else 0
    with te.Engine(memory="256MiB", scratch=scratch, workers=2) as engine:
        te.asarray(cells, engine=engine).save(scratch / "t")
        runs = counting(monkeypatch, Tile, "select") if has_missing else counting(monkeypatch, TileRunner, "read")
        found = te.open(scratch / "t", engine=engine).groupby(axis, groups).sum().todense()
    expected = np.stack([cells.compress(groups == group, axis).sum(axis) for group in range(3)], axis)
    assert runs and found.tolist() == expected.tolist()
