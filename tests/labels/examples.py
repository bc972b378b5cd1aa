"""Labelled data that several test modules share."""

import datetime

import numpy as np
import pandas as pd
import xarray as xr

import tensor_engine as te

CUBE = xr.DataArray(
    np.random.default_rng(0).integers(1, 9, (3, 4, 5)) * (np.random.default_rng(1).random((3, 4, 5)) < 0.4),
    {"user": ["cy", "ann", "bo"], "item": [30, 10, 20, 40], "day": pd.date_range("2026-01-30", periods=5)},
)

#: Four labels of each kind, with a missing one where the type allows it.
KINDS = {
    "text": pd.Index(["b", None, "é\n=1", "b"], name="named"),
    "text with nan": pd.Index(["b", np.nan, "", "a"]),
    "string": pd.Index(["b", None, "c", "a"], "string"),
    "arrow": pd.Index([1, None, 3, 4], "int16[pyarrow]"),
    "int": pd.Index([3, -1, 2**62, 0]),
    "uint": pd.Index([3, 2**64 - 1, 1, 0], "uint64"),
    "nullable": pd.Index([3, None, 1, 0], "Int32"),
    "bool": pd.Index([True, False, True, True]),
    "boolean": pd.Index([True, None, True, False], "boolean"),
    "float": pd.Index([0.5, np.nan, -np.inf, 2], "float32"),
    "time": pd.DatetimeIndex(["2026-01-02", None, "1600-01-01", "2026-01-01"], dtype="M8[s]"),
    "zone": pd.DatetimeIndex(["2026-01-02", None, "2026-07-01 12:00", "2026-01-01"], tz="Europe/Berlin"),
    "date": pd.Index([datetime.date(2026, 1, day) for day in (4, 2, 3)] + [None]),
    "duration": pd.to_timedelta([1, None, 3, 2], "h"),
    "period": pd.PeriodIndex(["2026-01", None, "2025-03", "2026-02"], freq="M"),
    "interval": pd.IntervalIndex.from_tuples([(0, 1.5), None, (2, 3), (3, 4)], "left"),
    "time interval": pd.interval_range(pd.Timestamp("2026-01-01", tz="UTC"), periods=4),
    "category": pd.CategoricalIndex(["lo", None, "hi", "lo"], ["lo", "mid", "hi"], ordered=True),
    "cut": pd.CategoricalIndex(pd.cut([1, 9, 3, 1], [0, 2, 4])),
    "levels": pd.MultiIndex.from_arrays([list("abab"), [1, 1, 2, 2]], names=["letter", None]),
}


def labelled(array, engine=None, **options):
    tensor = te.asarray(array.values, engine=engine, **options)
    return tensor.with_labels(dict(array.indexes), dims=array.dims)


def cube(engine=None):
    return labelled(CUBE, engine)


def assert_like(tensor, array):
    """The same names, labels and cells as a DataArray."""
    assert tensor.dims == array.dims
    assert {dim: list(index) for dim, index in tensor.labels.items()} == {
        dim: list(array.indexes[dim]) for dim in array.dims if dim in array.indexes
    }
    assert tensor.shape == array.shape
    np.testing.assert_allclose(tensor.todense(), array.values, 1e-6, 1e-12)
