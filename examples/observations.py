"""Compare scattered observations with a gridded model, and draw a map of the model's mean error.

    python observations.py [GRID TABLE VARIABLE]

GRID is zarr, netCDF or a pattern of such files, with VARIABLE on time, lat and lon. TABLE is Parquet or CSV, with those
three columns and `observed`. Without arguments, both are generated.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr

import tensor_engine as te


def generated(count=200_000):
    """Ten days of temperatures, from a model that is too warm around 30 N, 60 W."""
    random, days = np.random.default_rng(0), pd.date_range("2026-01-01", periods=11)
    grid = xr.Dataset(coords={"time": days, "lat": np.arange(90, -91, -2.0), "lon": np.arange(0, 360, 2.0)})
    error = 3 * np.exp(-((grid.lat - 30) ** 2 + (grid.lon - 300) ** 2) / 600)
    grid["temperature"] = grid.time.dt.day / 2 + 30 * np.cos(np.radians(grid.lat)) + error
    grid.chunk(time=2).to_zarr("model.zarr", mode="w", consolidated=False)
    day, lat, lon = random.uniform(0, 10, count), random.normal(15, 22, count), random.uniform(-180, 180, count)
    observed = (1 + day) / 2 + 30 * np.cos(np.radians(lat)) + random.normal(0, 1, count)
    time = days[0] + pd.to_timedelta(day, "D")
    pd.DataFrame({"time": time, "lat": lat, "lon": lon, "observed": observed}).to_parquet("observed.parquet")
    return "model.zarr", "observed.parquet", "temperature"


grid, table, name = sys.argv[1:] or generated()
with te.Engine(memory="1GiB") as engine:
    # Each row gets the model's value at its own time and place. Rows beyond the grid are dropped.
    options = {"method": "linear", "period": {"lon": 360}, "outside": "drop"}
    rows = te.sample(grid, table, variables=[name], **options, engine=engine).to_dask()
    rows = rows.assign(error=rows[name] - rows.observed, lon=(rows.lon + 180) % 360 - 180)

    # One reading gives both maps. Rows without an error are left out, and a box without any rows is NaN.
    bins = {"lat": np.arange(-90, 91, 4), "lon": np.arange(-180, 181, 4)}
    values = {"mean error": ("error", "mean"), "observations": ("error", "count")}
    gaps = {"skipna": True, "dtype": float, "fill_value": np.nan}
    maps = te.from_table(rows, ["lat", "lon"], values, bins=bins, **gaps, engine=engine)
    error, count = (each.to_xarray(dense=True).rename(key) for key, each in maps.items())

figure, (left, right) = plt.subplots(1, 2, figsize=(12, 3.5), layout="constrained")
error.plot(ax=left, center=0)
count.plot(ax=right)
figure.savefig("observations.png")
