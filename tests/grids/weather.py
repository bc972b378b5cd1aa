"""A small weather grid, observations on it, and what xarray makes of the two."""

import numpy as np
import pandas as pd
import xarray as xr


def weather(days=6, seed=0):
    random, dims = np.random.default_rng(seed), ("time", "lat", "lon")
    coords = {
        "time": pd.date_range("2024-02-26", periods=days),
        "lat": np.linspace(60, -60, 9, dtype="f4"),
        "lon": np.arange(0, 360, 30.0),
    }
    variables = {
        "heat": (dims, random.normal(280, 9, (days, 9, 12)).astype("f4")),
        "rain": (dims, random.random((days, 9, 12))),
        "height": (dims[1:], random.integers(0, 900, (9, 12), "i2")),
    }
    return xr.Dataset(variables, coords)


def observations(count=300, days=6):
    random = np.random.default_rng(1)
    return pd.DataFrame(
        {
            "station": pd.Categorical(random.choice(["z", "=a", "m"], count), ["z", "m", "=a"]),
            "time": pd.Timestamp("2024-02-26") + pd.to_timedelta(random.integers(0, 24 * (days - 1), count), "h"),
            "lat": random.uniform(-60, 60, count),
            "lon": random.uniform(0, 330, count),
            "note": [None if i % 3 else f'row "{i}",\né' for i in range(count)],
        }
    )


def by_xarray(dataset, frame, method="nearest"):
    places = {dim: xr.DataArray(np.asarray(frame[dim]), dims="row") for dim in dataset.dims if dim in frame}
    return (
        dataset.interp(places)
        if method == "linear"
        else dataset.sel(places, method=None if method == "exact" else method)
    )


def assert_sampled(table, expected):
    for name, variable in expected.data_vars.items():
        values = variable.expand_dims(row=len(table)) if "row" not in variable.dims else variable
        np.testing.assert_allclose(np.array(table[name].to_pylist(), float), values.transpose("row", ...), 1e-6, 1e-9)
