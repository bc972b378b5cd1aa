"""The three jobs from end to end."""

import gzip

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tests.model.test_space import SHAPES
from tests.sources.stores import in_zarr, numbered
from tests.support import assert_same, distinct, files_under, random_points


@settings(max_examples=25)
@given(SHAPES, st.lists(st.integers(0, 1500), max_size=4))
def test_sorted_coords_match_numpy(tiny, shape, lengths):
    blocks = [random_points(length % 3, shape, length) for length in lengths]
    expected = distinct(np.vstack([random_points(0, shape, 0), *blocks]))
    stream = te.sorted_coords(iter(blocks), shape, engine=tiny)
    found = list(stream)
    assert all(len(block) and block.flags.writeable for block in found)
    assert_same(np.vstack([expected[:0], *found]), expected)
    assert (stream.stats.entries_in, stream.stats.entries_out) == (sum(lengths), len(expected))


def test_more_than_2_to_the_64_cells(engine):
    found = te.sorted_coords([(2**20, 0, 0), (0, 0, 0)], (2**22,) * 3, engine=engine).collect()
    assert found.tolist() == [[0, 0, 0], [2**20, 0, 0]]


def test_input_that_fits_never_touches_the_disk(tmp_path):
    with te.Engine(memory="64MiB", scratch=tmp_path / "never made") as engine:
        stream = te.sorted_values(in_zarr(numbered((99, 99)), (9, 9)), random_points(0, (99, 99), 10**5), engine=engine)
        stream.collect()
    assert stream.stats.bytes_spilled == 0 and not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("error:Sending large graph")
@pytest.mark.parametrize("scheduler", ["synchronous", "threads", "client"])
def test_every_scheduler_gives_the_same_answer(request, scratch, tmp_path, scheduler):
    data, points = numbered((100, 90, 110), "f4"), random_points(0, (100, 90, 110), 1_200_000)
    source = in_zarr(data, (100, 16, 16), tmp_path)
    scheduler = request.getfixturevalue("client") if scheduler == "client" else scheduler
    with te.Engine(memory="16MiB", scratch=scratch, scheduler=scheduler) as engine:
        assert_same(te.gather(source, points, engine=engine).collect(), data[tuple(points.T)])
        stream = te.sorted_values(source, points, engine=engine)
        coords, values = stream.collect()
        assert not files_under(scratch)
    assert_same(values, np.unique(data[tuple(points.T)]))
    assert_same(data[tuple(coords.T)], values)
    assert stream.stats.runs > 2 and stream.stats.chunks_read == 42


def shuffled_copies(points, copies):
    random = np.random.default_rng(0)
    return (random.permutation(points) for _ in range(copies))


def test_the_points_of_a_real_tensor_come_back_as_in_its_file(engine, samples):
    points = np.loadtxt(samples / "tns/splatt/med4.tns", np.int64, usecols=range(4)) - 1
    stream = te.sorted_coords(shuffled_copies(points, 30), points.max(axis=0) + 1, engine=engine)
    assert_same(stream.collect(), points)
    assert stream.stats.bytes_spilled


def test_a_real_matrix_gives_back_its_entries(tiny, samples):
    with gzip.open(samples / "mtx/10x_v3/matrix.mtx.gz") as file:
        table = np.loadtxt(file, np.int64, comments="%")
    points, counts = table[1:, :2] - 1, table[1:, 2].astype("i2")
    dense = np.zeros(table[0, :2], "i2")
    dense[tuple(points.T)] = counts
    stream = te.sorted_values(in_zarr(dense, (64, 64)), shuffled_copies(points, 2), engine=tiny)
    coords, values = stream.collect()
    order = np.lexsort(points.T[::-1])
    assert_same(coords, points[order])
    assert_same(values, counts[order])
    assert stream.stats.bytes_spilled and stream.stats.chunks_read == len(distinct(points // 64))


@pytest.mark.parametrize("where", ["tiny", "on_cluster"])
@pytest.mark.parametrize("count", [0, 3000])
def test_to_dask_reads_scratch_until_the_engine_closes(request, scratch, where, count):
    engine, data = request.getfixturevalue(where), numbered((50, 60, 2))
    points = random_points(0, (50, 60), count)
    only = te.sorted_coords(points, (50, 60), engine=engine).to_dask()
    coords, values = te.sorted_values({"a": data}, points, axes=(0, 1), engine=engine).to_dask()
    scheduler = request.getfixturevalue("client") if where == "on_cluster" else "sync"
    found = da.compute(only, coords, values["a"], scheduler=scheduler)
    for actual, expected in zip(found, [distinct(points)] * 2 + [data[tuple(distinct(points).T)]], strict=True):
        assert_same(actual, expected)
    assert bool(files_under(scratch)) == bool(count)
    engine.close()
    assert not files_under(scratch)


@pytest.mark.parametrize("store", [np.asarray, lambda data: in_zarr(data, (7, 7))])
def test_gather_keeps_the_chunks_of_a_dask_input(tiny, store):
    data, points = numbered((50, 60)), random_points(0, (50, 60), 2000)
    lazy = da.from_array(points, ((700, 0, 1, 1299), 2))
    frame = dd.from_pandas(pd.DataFrame(points), npartitions=4)
    for coords, chunks in [(lazy, lazy.chunks[0]), (tuple(lazy.T), lazy.chunks[0]), (frame, (500,) * 4)]:
        values = te.gather(store(data), coords, engine=tiny).to_dask()
        assert values.chunks == (chunks,)
        assert_same(values.compute(), data[tuple(points.T)])


def test_progress_reaches_the_end_of_each_phase(scratch):
    latest = {}
    with te.Engine(scratch=scratch, progress=lambda phase, *state: latest.update({phase: state})) as engine:
        te.sorted_values(np.ones(9), [3, 1, 2], engine=engine).collect()
    assert latest == {"sort": (3, 3), "join": (3, 3)}
