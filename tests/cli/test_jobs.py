import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr

from tensor_engine import cli
from tensor_engine.cli import demo
from tests.sources.stores import in_netcdf, in_zarr, numbered
from tests.support import assert_same, distinct, random_points

DATA, POINTS = numbered((20, 30), "f4") / 7, random_points(0, (20, 30), 500)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("points.npy", POINTS)
    np.save("none.npy", POINTS[:0])
    np.save("other.npy", -DATA)
    pd.DataFrame({"x": POINTS[:, 1], "y": POINTS[:, 0], "note": "a"}).to_parquet("points.parquet")
    in_zarr(DATA, (7, 7), "source.zarr")
    in_zarr(numbered((20, 30), "i2"), (7, 7), "packed.zarr", attributes={"scale_factor": 0.5})


def run(line):
    assert cli.run(line.split()) == 0


def read(path):
    if path.endswith("zarr"):
        return zarr.open(path)["coords"][:], zarr.open(path)["values"][:]
    table = pd.read_csv(path) if path.endswith("csv") else pd.read_parquet(path)
    return table[["dim_0", "dim_1"]].to_numpy("i8"), table["value"].to_numpy("f4")


@pytest.mark.parametrize("output", ["out.parquet", "out.zarr", "out.csv"])
def test_join_writes_each_format_and_replaces_it_only_when_told(capsys, output):
    run(f"join source.zarr points.parquet --columns y,x --memory 16MiB --workers 1 --scratch spill -o {output}")
    assert cli.run(f"join source.zarr none.npy -o {output}".split()) == 1
    assert "already exists" in capsys.readouterr().err
    coords, values = read(output)
    assert_same(coords, distinct(POINTS))
    assert_same(values, DATA[tuple(coords.T)])
    run(f"join source.zarr none.npy -o {output} --overwrite")
    assert read(output)[0].shape == (0, 2)


@pytest.mark.parametrize("output", ["out.parquet", "out.zarr", "out.csv"])
def test_the_output_of_sort_is_input_again(output):
    run(f"sort points.npy --shape 20x30 -o {output}")
    run(f"gather source.zarr {output} -o values.zarr")
    assert_same(zarr.open("values.zarr")[:], DATA[tuple(distinct(POINTS).T)])


def test_csv_goes_to_standard_output(capsys):
    np.save("two.npy", [[1, 0], [0, 1]])
    run("gather packed.zarr two.npy --decode")
    run("join a=packed.zarr two.npy --no-decode")
    assert capsys.readouterr() == ("value\n15\n0.5\ndim_0,dim_1,a\n0,1,1\n1,0,30\n", "")


def test_several_sources_and_whole_rows():
    run("gather source.zarr b=other.npy points.parquet --columns x --axes 1 -o out.parquet")
    table = pq.read_table("out.parquet")
    assert_same(np.stack(table["source"].to_numpy()), DATA.T[POINTS[:, 1]])
    assert_same(np.stack(table["b"].to_numpy()), -DATA.T[POINTS[:, 1]])


def test_progress_goes_to_standard_error(capsys):
    run("join source.zarr points.npy --progress")
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == len(distinct(POINTS)) + 1 and "sort" in err and "join" in err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("sort points.npy --shape 20,5 -o out.zarr", "outside an axis of size 5"),
        ("sort points.npy --shape 20,5 -o out.parquet", "outside an axis of size 5"),
        ("sort points.npy --shape 20,5", "outside an axis of size 5"),
        ("sort points.npy --shape twenty", "--shape"),
        ("sort points.npy", "--shape"),
        ("sort absent.npy --shape 20,30", "absent.npy"),
        ("sort points.parquet --shape 20,30", "--columns"),
        ("sort points.npy --shape 20,30 --memory 1MiB", "16MiB"),
        ("sort points.npy --shape 20,30 -o out.txt", ".parquet, .zarr or .csv"),
        ("sort points.npy --shape 20,30 -o absent/out.csv", "absent"),
        ("join source.zarr points.npy --axes 0,2", "axes"),
        ("join source.zarr source.zarr points.npy", "is taken"),
        ("gather source.zarr points.npy -o source.zarr --overwrite", "input"),
        ("join dim_0=source.zarr points.npy -o out.csv", "dim_0"),
    ],
)
def test_an_error_is_one_line_and_leaves_no_output(capsys, tmp_path, line, message):
    before = sorted(tmp_path.rglob("*"))
    assert cli.run(line.split()) != 0
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and message in err
    assert sorted(tmp_path.rglob("*")) == before


def test_a_closed_pipe_ends_quietly(tmp_path):
    np.save("many.npy", np.arange(3_000_000)[::-1])
    line = "-m tensor_engine sort many.npy --shape 9000000000 --memory 16MiB --scratch spill"
    with subprocess.Popen([sys.executable, *line.split()], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"dim_0\n"
        process.stdout.close()
        assert process.stderr.read() == b""
    assert not list((tmp_path / "spill").iterdir())


def test_the_demo_checks_its_answer(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(demo, "_SHAPE", (40, 150, 130))
    monkeypatch.setattr(demo, "_POINTS", 200_000)
    run("demo --scratch spill")
    assert "Correct" in capsys.readouterr().out and not list((tmp_path / "spill").iterdir())
    make = demo._make_data
    monkeypatch.setattr(demo, "_make_data", lambda *paths: np.roll(make(*paths), 1))
    assert cli.run(["demo", "--scratch", "spill"]) == 1


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize("source", ["air.nc/t", "air.nc"])
def test_gather_from_netcdf_at_points_from_pandas_matches_xarray(capsys, format, source):
    variable = in_netcdf("air.nc", format)
    points = pd.DataFrame(random_points(0, (7, 5, 7), 400), columns=["lon", "time", "lat"]).query("lat != 3")
    points.to_parquet("places.parquet")
    run(f"gather {source} places.parquet --decode -o out.parquet")
    expected = variable.isel({dim: xr.DataArray(points[dim].to_numpy()) for dim in variable.dims}).values
    assert np.isnan(expected).any() and capsys.readouterr() == ("", "")
    assert_same(pd.read_parquet("out.parquet")["value"].to_numpy(), expected)


def test_marks_are_decoded_and_sources_are_aligned(capsys):
    dataset = xr.Dataset({"u": (("y", "x"), [[1, np.nan], [3, 4]]), "when": (("x", "y"), [[0, 1], [2, 3]])})
    dataset["when"].attrs["units"] = "days since 2026-01-01"
    dataset.to_netcdf("a.nc", encoding={"u": {"_FillValue": -999}})
    np.save("one.npy", [[0, 1]])
    run("gather a.nc/u one.npy")
    run("gather a.nc/u one.npy --no-decode")
    assert capsys.readouterr() == ("value\nnan\nvalue\n-999\n", "")
    run("gather a.nc/u a.nc/when one.npy --decode")
    assert capsys.readouterr() == ("u,when\nnan,2026-01-03 00:00:00.000000000\n", "")


def test_names_and_text_stay_text_in_a_spreadsheet():
    names = ["=1+1", "+a", "-b", "@c", "\td", "\re", "f;=1"]
    for name in names:
        np.save(f"{name}.npy", np.array(["=2", "a-b"]))
    np.save("two.npy", [0, 1])
    assert cli.run(["gather", "-o", "out.csv", "--", *(f"{name}.npy" for name in names), "two.npy"]) == 0
    with open("out.csv", newline="") as file:
        assert list(csv.reader(file)) == [[*(f"'{name}" for name in names[:-1]), "f;=1"], ["'=2"] * 7, ["a-b"] * 7]
    assert b'"f;=1"' in Path("out.csv").read_bytes()


def test_a_table_with_other_columns_is_not_replaced(capsys):
    before = Path("points.parquet").read_bytes()
    assert cli.run(["gather", "a=source.zarr", "points.npy", "-o", "points.parquet", "--overwrite"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("tensor-engine: error: Replacing") and "the column note" in line
    assert Path("points.parquet").read_bytes() == before
    for _ in range(2):
        run("gather a=source.zarr points.npy -o out.parquet --overwrite")
