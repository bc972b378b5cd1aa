"""A lazy result has the values that its inputs had at the call, or computing it raises."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import tensor_engine as te
from tensor_engine.sources import guarding
from tests.support import assert_same

CHANGED = "was changed after the call"
LONG = 2**17 + 1  # So many float64 are just over 1 MiB.


@pytest.fixture
def t(engine):
    return te.from_coords([[0, 0], [1, 5]], [2.0, 3.0], (2, LONG), engine=engine)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


FORMS = {
    "array": lambda array: array,
    "read-only view": read_only,
    "strided view": lambda array: array[::-1][::-1][None].T.T,
    "masked": np.ma.MaskedArray,
    "Series": lambda array: pd.Series(array, copy=False),
    "DataArray": lambda array: xr.DataArray(array),
    "DenseTensor": te.open_dense,
    "Arrow": pa.array,
}


@pytest.mark.parametrize("form", FORMS)
def test_a_large_operand_that_changes_is_an_error(t, form):
    weights = np.ones(LONG)
    lazy = t.map_stored(np.multiply, FORMS[form](weights))
    assert lazy.sum() == 5 and weights.flags.writeable
    weights[5] = 7
    with pytest.raises(ValueError, match=CHANGED):
        lazy.sum()


@pytest.mark.parametrize("form", FORMS)
def test_a_small_operand_keeps_its_values(t, form):
    weights = np.ones(6)
    lazy = t[:, :6].map_stored(np.multiply, FORMS[form](weights))
    weights[5] = 7
    assert lazy.sum() == 5


@pytest.mark.parametrize(
    "operation",
    [
        lambda t, w: t * w,
        lambda t, w: ((t * w)[1:, :9].T + 1).reshape(-1),
        lambda t, w: np.where(t > 0, w, 0),
        lambda t, w: te.einsum("ij,j->ij", t, w),
        lambda t, w: te.stack([t, t])[:, :, None, :] @ w,
    ],
)
def test_every_lazy_operation_watches_its_operand(t, operation, tmp_path):
    weights = np.ones(LONG)
    lazy, kept, of_copy = operation(t, weights), operation(t, weights).persist(), operation(t, weights.copy())
    weights[5] = 7
    with pytest.raises(ValueError, match=CHANGED):
        lazy.save(tmp_path / "t")
    assert kept.sum() == of_copy.sum() == operation(t, np.ones(LONG)).sum()


def test_a_file_that_is_mapped_for_writing_is_watched(t, tmp_path):
    weights = np.memmap(tmp_path / "weights", float, "w+", shape=LONG)
    lazy = t * weights
    weights[5] = 7
    with pytest.raises(ValueError, match=CHANGED):
        lazy.sum()


def test_a_product_that_is_computed_at_once_takes_no_checksum(t, monkeypatch):
    monkeypatch.setattr(guarding, "_checksum", None)
    assert_same(t @ np.ones(LONG), np.array([2.0, 3.0]))


def test_a_pickled_tensor_is_not_taken_for_changed(t, tmp_path):
    lazy = t.save(tmp_path / "t") * np.broadcast_to(np.ones(LONG), (2, LONG))
    assert pickle.loads(pickle.dumps(lazy)).sum() == 5


def test_a_watched_operand_and_function_work_on_a_cluster(on_cluster):
    t, weights = te.from_coords([[1, 5]], [3.0], (2, LONG), engine=on_cluster), np.ones(LONG)
    lazy = (t * weights).map_stored(lambda values: 2 * values)
    assert lazy.sum() == 6
    weights[5] = 7
    with pytest.raises(ValueError, match=CHANGED):
        lazy.sum()


def test_index_arrays_and_masks_are_read_at_the_call(t):
    ascending, mixed, mask = np.arange(LONG), np.arange(LONG)[::-1].copy(), np.ones(LONG, bool)
    results = [t[:, ascending], t[:, mixed], t[:, mask], t.take(mixed, 1), t.sel({1: ascending})]
    ascending[:], mixed[:], mask[:] = 1, 1, False
    assert [each.sum() for each in results] == [5] * 5


def test_the_variables_of_a_mapped_function_are_watched(t):
    table, calls = np.arange(8.0), []
    looked_up = t.map_stored(lambda x: calls.append(1) or table[x.astype(int)])
    assert looked_up.sum() == looked_up.sum() == 5
    table[2] = 9
    with pytest.raises(ValueError, match=f"uses as table {CHANGED}"):
        looked_up.sum()
    scaled = [t.map_stored(lambda x: x * scale) for scale in (1, 2)]  # noqa: B023
    with pytest.raises(ValueError, match=f"uses as scale {CHANGED}"):
        scaled[0].sum()
    assert [t.map_stored(lambda x, scale: x * scale, scale).sum() for scale in (1, 2)] == [5, 10]


COORDINATES = {
    "array": lambda column: column[:, None],
    "tuple": lambda column: (column,),
    "blocks": lambda column: [column[:1, None], column[1:, None]],
    "masked": lambda column: np.ma.MaskedArray(column[:, None]),
    "dict": lambda column: {"x": column},
    "pandas": lambda column: pd.DataFrame({"x": column}, copy=False),
    "Arrow": lambda column: pa.table({"x": column}),
}


@pytest.mark.parametrize("form", COORDINATES)
def test_the_coordinates_of_a_stream_are_watched(engine, form):
    column = np.array([3, 1, 2])
    given = COORDINATES[form](column)
    streams = [te.sorted_coords(given, (9,), engine=engine), te.gather(np.arange(9), given, engine=engine).to_table()]
    assert te.gather(np.arange(9), given, engine=engine).collect().tolist() == [3, 1, 2]
    column[1] = 8
    for stream in streams:
        with pytest.raises(ValueError, match=f"coordinates {CHANGED}"):
            stream.collect()


def test_a_stream_keeps_the_columns_that_a_frame_had(engine):
    frame, grid = pd.DataFrame({"x": [3, 1], "note": [0, 0]}), xr.DataArray(np.arange(5), {"x": range(5)}, name="v")
    points, rows = te.sorted_coords(frame, (9,), columns="x", engine=engine), te.sample(grid, frame, engine=engine)
    frame["x"], frame["more"] = [4, 4], 1
    assert points.collect().tolist() == [[1], [3]] and rows.collect()["v"].to_pylist() == [3, 1]


@pytest.mark.parametrize("size", [9, 1000])
@pytest.mark.parametrize("options", [{}, {"window": 2}, {"axes": [1, 0]}])
def test_the_source_of_a_stream_is_watched(engine, size, options):
    source = np.zeros((size, size))
    stream = te.gather(source, [[1, 2], [4, 3]], engine=engine, **options)
    source[(5, 4) if "window" in options else (3, 4) if options else (4, 3)] = 1
    with pytest.raises(ValueError, match=f"source of shape .* {CHANGED}"):
        stream.collect()


def test_a_few_points_do_not_read_all_of_a_large_source(engine, monkeypatch):
    source, sizes, cells = np.ones((1000, 1000)), [], guarding.cells_checksum
    monkeypatch.setattr(guarding, "cells_checksum", lambda array: sizes.append(array.size) or cells(array))
    assert te.gather(source, np.array([[1, 2], [4, 3]]), engine=engine).collect().tolist() == [1, 1]
    assert max(sizes) == 4


def test_a_source_that_changes_during_a_loop_is_an_error(engine):
    source = np.zeros(9)
    with pytest.raises(ValueError, match=CHANGED):
        for _ in te.gather(source, [1, 1, 2], engine=engine):
            source[1] += 1


@pytest.mark.parametrize("make", [dict, pa.table, pl.DataFrame, lambda columns: pd.DataFrame(columns, copy=False)])
def test_the_table_and_the_grid_of_a_sample_are_watched(engine, make):
    column, cells = np.array([3, 1]), np.arange(5)
    for changed, name in (column, "table of points"), (cells, "variable 'v'"):
        rows = te.sample(xr.DataArray(cells, {"x": range(5)}, name="v"), make({"x": column}), engine=engine)
        changed[0] = 2
        with pytest.raises(ValueError, match=f"{name} {CHANGED}"):
            rows.collect()
