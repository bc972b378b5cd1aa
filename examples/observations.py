"""Compare scattered observations with gridded models, and draw a map of each model's mean error.

Without arguments, observations and two models are generated: one on a regular grid and one on a curvilinear grid.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr

import tensor_engine as te


def generate(count=300_000):
    """Write ten days of temperatures. The global model has a warm patch, and the regional one is cold in the north."""
    random, days = np.random.default_rng(0), pd.date_range("2026-01-01", periods=11)

    def truth(day, lat):
        return day / 2 + 30 * np.cos(np.radians(lat))

    world = xr.Dataset(coords={"time": days, "lat": np.arange(90, -91, -2.0), "lon": np.arange(0, 360, 2.0)})
    patch = 3 * np.exp(-((world.lat - 30) ** 2 + (world.lon - 300) ** 2) / 600)
    world["temperature"] = truth(world.time.dt.day, world.lat) + patch
    world.chunk(time=2).to_zarr("global.zarr", mode="w", consolidated=False)

    radius, angle = xr.DataArray(np.linspace(150, 75, 60), dims="y"), xr.DataArray(np.linspace(-0.7, 0.7, 90), dims="x")
    places = {"lat": 130 - radius * np.cos(angle), "lon": radius * np.sin(angle) - 20}
    region = xr.Dataset(coords={"time": days, **places})
    region["temperature"] = truth(region.time.dt.day, region.lat) - (region.lat - 10) / 25
    region.chunk(time=2).to_zarr("regional.zarr", mode="w", consolidated=False)

    day, lat, lon = random.uniform(0, 10, count), 170 * random.beta(4, 3, count) - 85, random.uniform(-180, 180, count)
    rows = {"time": days[0] + pd.to_timedelta(day, "D"), "lat": lat, "lon": lon}
    pd.DataFrame(rows).assign(observed=random.normal(truth(day + 1, lat), 0.7)).to_parquet("observed.parquet")
    return ["observed.parquet", "global.zarr", "regional.zarr"]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("table", nargs="?", help="Parquet or CSV, with the columns time, lat, lon and observed")
parser.add_argument("grids", nargs="*", help="zarr or netCDF, with the coordinates time, lat and lon")
parser.add_argument("--variable", default="temperature", help="the variable of the grids that was observed")
args = parser.parse_args()
if not args.table:
    args = parser.parse_args(generate())

# --8<-- [start:sample]
engine = te.Engine(memory="1GiB")
options = {"variables": [args.variable], "method": "linear", "period": {"lon": 360}, "outside": "drop"}
sampled = {Path(grid).stem: te.sample(grid, args.table, **options, engine=engine).to_dask() for grid in args.grids}
# --8<-- [end:sample]

# --8<-- [start:bin]
boxes = {"bins": {"lat": np.arange(-90, 91, 3), "lon": np.arange(-180, 181, 3)}, "period": {"lon": 360}}
means = {"duplicates": "mean", "skipna": True, "fill_value": np.nan}
maps = {}
for model, rows in sampled.items():
    errors = rows.assign(error=rows[args.variable] - rows.observed)
    maps[model] = te.from_table(errors, ["lat", "lon"], "error", **boxes, **means, engine=engine)
# --8<-- [end:bin]

# --8<-- [start:draw]
error = xr.Dataset({model: each.to_xarray(dense=True) for model, each in maps.items()}).to_dataarray("model")
panels = error.plot(col="model", center=0, size=3.2, aspect=1.9, cbar_kwargs={"label": "model minus observed"})
# --8<-- [end:draw]
for ax in panels.axs.flat:
    ax.set(facecolor="lightgrey")
plt.savefig("observations.png", bbox_inches="tight")
