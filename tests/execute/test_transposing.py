"""Transposes that are sorted through buckets, against NumPy."""

import itertools
import sys
from dataclasses import replace

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.model import GroupBuckets
from tests.peaks import printed
from tests.plan.plans import counting


def random_cells(shape, dtype):
    random = np.random.default_rng(0)
    return (random.integers(1, 100, shape) * (random.random(shape) < 0.6)).astype(dtype)


def assert_has_cells(t, cells):
    coords, values = map(np.concatenate, zip(*t.blocks(), strict=True))
    np.testing.assert_array_equal(coords, np.argwhere(cells))
    np.testing.assert_array_equal(values, cells[cells != 0], strict=True)


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_every_order_of_the_axes_through_several_merge_passes(tiny, monkeypatch, dtype):
    cells, drains = random_cells((900, 3, 4), dtype), counting(monkeypatch, GroupBuckets, "drain")
    t = te.asarray(cells, engine=tiny).persist()
    for axes in list(itertools.permutations(range(3)))[1:]:
        drains.clear()
        assert_has_cells(t.transpose(axes), cells.transpose(axes))
        assert (len(drains) > 5) == (axes[0] != 0)


def test_a_transpose_that_shares_its_pass(engine, monkeypatch):
    cells, drains = random_cells((3000, 40), "f4"), counting(monkeypatch, GroupBuckets, "drain")
    t = te.asarray(cells, engine=engine).persist()
    turned, sums = te.persist(t.T, t.sum(axis=0))
    assert_has_cells(turned, cells.T)
    assert drains and sums.todense().tolist() == cells.sum(axis=0).tolist()


@pytest.mark.parametrize("dtype", ["?", "f4", "i8"])
@pytest.mark.parametrize("run_length", [9000, 10**6])
def test_entries_go_from_tiles_into_the_buckets_as_long_as_there_is_room(engine, monkeypatch, dtype, run_length):
    cells = random_cells((20_000, 30), dtype)
    t, adds = te.asarray(cells, engine=engine).persist(), counting(monkeypatch, GroupBuckets, "add")
    maker = Sorter.run_maker
    monkeypatch.setattr(Sorter, "run_maker", lambda sorter: with_capacity(maker(sorter), run_length))
    assert_has_cells(t.T, cells.T)
    assert bool(adds) == (run_length < t.nnz)


def with_capacity(maker, capacity):
    return replace(maker, capacity=capacity, buckets=replace(maker.buckets, capacity=capacity))


def test_a_transpose_on_worker_processes(on_cluster):
    cells = random_cells((20_000, 30), "f4")
    assert_has_cells(te.asarray(cells, engine=on_cluster).persist().T, cells.T)


CODE = """
    import sys, numpy as np, tensor_engine as te

    def rows(random):
        for first in range(0, 20_000, 1000):
            row, column = np.nonzero(random.random((1000, 4000)) < 0.15)
            yield np.stack([first + row, column], axis=1), random.random(len(row), np.float32)

    te.from_blocks(rows(np.random.default_rng(0)), (2**21, 4000), store=sys.argv[1] + "/t")
    t = te.open(sys.argv[1] + "/t", engine=te.Engine(memory="64MiB", scratch=sys.argv[1]))
    for _ in range(2):
        peak = watch()
        t.T.save(sys.argv[1] + "/turned", overwrite=True)
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_transpose_stays_within_the_budget(scratch):
    assert max(printed(CODE, scratch)) <= 1.1 * 64
