"""Curvilinear grids, meshes and stations, against brute force on the sphere."""

import re
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import tensor_engine as te
from tensor_engine.grids.sphere import SphereIndex
from tests.peaks import printed
from tests.plan.plans import run_as_explained


def vectors(lat, lon):
    lat, lon = np.radians(lat), np.radians(lon)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)


def degrees(points):
    x, y, z = np.moveaxis(points, -1, 0)
    return {"lat": np.degrees(np.arctan2(z, np.hypot(x, y))), "lon": np.degrees(np.arctan2(y, x))}


def brute_force(nodes, points):
    """The nearest node to each point, and its distance in km."""
    chords = np.nan_to_num(np.linalg.norm(points[:, None] - nodes.reshape(-1, 3), axis=2), nan=2)
    return chords.argmin(axis=1), 2 * 6371.0088 * np.arcsin(chords.min(axis=1) / 2)


def patch(lat, lon, shear=0.3, stretch=1):
    """A turned and bent grid of 14 by 17 cells around a place."""
    rows, columns = np.mgrid[-6.5:7, -8:9] / 50
    up = vectors(lat, lon)
    first = np.cross(up, [0.3, 0.8, 0.1])
    first /= np.linalg.norm(first)
    offsets = (stretch * rows + columns**2)[..., None] * first
    nodes = up + offsets + (columns + shear * rows)[..., None] * np.cross(up, first)
    return nodes / np.linalg.norm(nodes, axis=2, keepdims=True)


def globe(lons):
    return vectors(*np.meshgrid(np.linspace(-90, 90, 19), lons, indexing="ij"))


def grid_of(nodes, cells=None):
    dims = ("y", "x") if nodes.ndim == 3 else ("cell",)
    cells = np.arange(nodes[..., 0].size, dtype=float).reshape(nodes.shape[:-1]) if cells is None else cells
    return xr.Dataset({"v": (dims, cells)}, {name: (dims, each) for name, each in degrees(nodes).items()})


def blend(cells, rows, columns):
    """The bilinear blend at fractional positions. It goes on straight past the edges."""
    row, column = (
        np.floor(each).astype(int).clip(0, size - 2) for each, size in zip((rows, columns), cells.shape, strict=False)
    )
    t, s = ((each - whole).reshape(-1, *[1] * (cells.ndim - 2)) for each, whole in ((rows, row), (columns, column)))
    above = (1 - s) * cells[row, column] + s * cells[row, column + 1]
    return (1 - t) * above + t * ((1 - s) * cells[row + 1, column] + s * cells[row + 1, column + 1])


def scattered(nodes, count=1500, margin=0.0):
    random = np.random.default_rng(0)
    places = [random.uniform(-margin, size - 1 + margin, count) for size in nodes.shape[:2]]
    points = blend(nodes, *places)
    return points / np.linalg.norm(points, axis=1, keepdims=True), *places


def values(source, points, **options):
    return te.sample(source, degrees(points), outside="fill", **options).collect()["v"].to_numpy()


GRIDS = {
    "dateline": patch(10, 180),
    "north pole": patch(89, 30),
    "south pole": patch(-90, 0)[::-1],
    "corner of the cube": patch(35.26, 45),
    "sheared": patch(50, 0, shear=1.5, stretch=0.6),
    "global": globe(np.arange(0, 361, 15.0)),
    "global with a halo": globe(np.arange(-15, 361, 15.0)).swapaxes(0, 1),
}


@pytest.mark.parametrize("name", GRIDS)
def test_nearest_is_that_of_brute_force(engine, name):
    nodes, points = GRIDS[name], scattered(GRIDS[name])[0]
    found = values(grid_of(nodes), points, engine=engine)
    assert not np.isnan(found).any()
    np.testing.assert_allclose(
        *(nodes.reshape(-1, 3)[each] for each in (found.astype(int), brute_force(nodes, points)[0])), atol=1e-12
    )


@pytest.mark.parametrize("name", GRIDS)
def test_linear_is_bilinear_in_the_quadrilateral(engine, name):
    nodes, (points, rows, columns) = GRIDS[name], scattered(GRIDS[name])
    cells = np.sin(40 * nodes @ [1, 2, 3])  # It is rough, and the same at nodes that repeat.
    source = grid_of(nodes, cells).chunk(5)
    np.testing.assert_allclose(
        values(source, points, method="linear", engine=engine), blend(cells, rows, columns), atol=1e-6
    )
    np.testing.assert_allclose(values(source, nodes.reshape(-1, 3), method="linear"), cells.ravel(), atol=1e-6)


def test_a_global_grid_is_joined_at_its_seam():
    closed = GRIDS["global"]
    cells, (points, rows, columns) = np.sin(40 * closed @ [1, 2, 3]), scattered(closed)
    source = grid_of(closed[:, :-1], cells[:, :-1])
    np.testing.assert_allclose(values(source, points, method="linear"), blend(cells, rows, columns), atol=1e-6)
    np.testing.assert_allclose(values(source, points), cells.ravel()[brute_force(closed, points)[0]], atol=1e-9)


@pytest.mark.parametrize(("method", "reach"), [("nearest", 0.5), ("linear", 0)])
@pytest.mark.parametrize("name", ["dateline", "north pole"])
def test_points_beyond_the_edge_are_outside(name, method, reach):
    points, rows, columns = scattered(GRIDS[name], margin=3)
    beyond = np.maximum(abs(rows - 6.5) - 6.5, abs(columns - 8) - 8) - reach
    is_outside = np.isnan(values(grid_of(GRIDS[name]), points, method=method))
    assert is_outside[beyond > 0.06].all() and not is_outside[beyond < -0.06].any()
    assert np.isnan(values(grid_of(GRIDS[name]), -points, method=method)).all()


@pytest.mark.parametrize("km", [30, 500, 30_000])
@pytest.mark.parametrize("shape", [(14, 17, 3), (-1, 3)])
def test_a_tolerance_is_a_distance(shape, km):
    nodes, points = GRIDS["dateline"].reshape(shape), scattered(GRIDS["dateline"], margin=30)[0]
    nearest, distances = brute_force(nodes, points)
    found = values(grid_of(nodes), points, tolerance={"distance": km})
    np.testing.assert_equal(found, np.where(distances <= km, nearest, np.nan))


@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_holes_and_breaks_are_outside(method):
    nodes = GRIDS["dateline"].copy()
    nodes[4:9, 5:10] = np.nan
    points, rows, columns = scattered(GRIDS["dateline"])
    inward = np.minimum(3 - abs(rows - 6), 3 - abs(columns - 7))
    is_outside = np.isnan(values(grid_of(nodes), points, method=method))
    assert is_outside[inward > 0.9].all() and not is_outside[inward < 0].any()
    split = vectors(*np.meshgrid(np.arange(5.0), np.r_[0:11, 60:70], indexing="ij"))
    found = values(grid_of(split), vectors(np.array([2, 2, 2]), np.array([9, 30, 61])), method=method)
    assert np.isnan(found).tolist() == [False, True, False]


@pytest.mark.parametrize("placeholder", [0, -1])
@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_the_blocks_of_land_that_nemo_leaves_out_are_holes(method, placeholder):
    source = grid_of(vectors(*np.meshgrid(np.arange(-3.0, 14), np.arange(-3.0, 14), indexing="ij")))
    source = source.assign_coords(lat=source.lat.round(), lon=source.lon.round())
    points = vectors(*np.random.default_rng(0).uniform(-8, 18, (2, 2000)))

    def with_land(value):
        blocks = source.copy(deep=True)
        for name in "lat", "lon":
            blocks[name].values[8:15, 6:10] = blocks[name].values[8:15, 11:15] = value
        return values(blocks, points, method=method)

    np.testing.assert_equal(with_land(placeholder), with_land(np.nan))
    assert values(source, vectors(*np.full((2, 1), placeholder)), method=method) == [18 * (3 + placeholder)]


def test_a_point_on_a_node_takes_nothing_from_the_land_beside_it():
    cells = np.where(np.indices((14, 17)).sum(axis=0) % 2, np.nan, 1)
    found = values(grid_of(GRIDS["dateline"], cells), GRIDS["dateline"].reshape(-1, 3), method="linear")
    np.testing.assert_equal(found, cells.ravel())


@pytest.mark.parametrize("count", [1, 2, 50, 3000])
@pytest.mark.parametrize("spread", [(1, 1, 1), (1e-4, 1e-4, 1e-4), (1, 0, 0), "clustered"])
def test_the_buckets_agree_with_the_tree(count, spread):
    random = np.random.default_rng(count)
    scales = 10 ** random.uniform(-6, 1, (count + 2000, 1)) if spread == "clustered" else spread
    places = np.array([0.5, 0.5, 0.1]) + random.normal(size=(count + 2000, 3)) * scales
    places /= np.linalg.norm(places, axis=1, keepdims=True)
    index = SphereIndex(places[:count].copy())
    for reach in 2.1, 0.01:
        found, expected = index.nearest(places, reach), index.neighbours(places, 1, reach)
        np.testing.assert_equal(found[0], expected[0])
        np.testing.assert_allclose(found[1], expected[1], atol=1e-15)


@pytest.mark.parametrize("attributes", [{"units": "radians"}, {}])
@pytest.mark.parametrize("convert", [np.radians, np.asarray])
def test_a_mesh_in_radians_or_converted_from_them(tmp_path, convert, attributes):
    random = np.random.default_rng(0)
    nodes, points = (vectors(random.uniform(-e, e, 400), 180 + random.uniform(-e, e, 400)) for e in (20, 17))
    source = grid_of(nodes)
    for name in "lat", "lon":
        source[f"{name}Cell"] = ("cell", convert(source[name].values), attributes)
    source.drop_vars(["lat", "lon"]).to_netcdf(path := tmp_path / "a.nc")
    on = {"latCell": "lat", "lonCell": "lon"}
    np.testing.assert_equal(values(path, points, on=on), brute_force(nodes, points)[0])
    assert np.isnan(values(path, vectors(np.array([40, 0]), np.array([180, 0])), on=on)).all()


def test_a_mesh_on_a_cluster_reads_each_chunk_once(tmp_path, on_cluster):
    nodes, points = GRIDS["dateline"].reshape(-1, 3), scattered(GRIDS["dateline"])[0]
    grid_of(nodes).to_zarr(tmp_path, zarr_format=2, encoding={"v": {"chunks": (34,)}})
    stream = te.sample(tmp_path, degrees(points), engine=on_cluster)
    np.testing.assert_equal(stream.collect()["v"].to_numpy(), brute_force(nodes, points)[0])
    assert stream.stats.chunks_read == 7


def test_metres_are_not_taken_as_degrees():
    source = xr.Dataset({"v": ("node", [1, 2])}, {name: ("node", [0, 50], {"units": "meters"}) for name in "xy"})
    with pytest.raises(te.CoordinateError, match="'y' holds lengths in m"):
        te.sample(source, {"lat": [0], "lon": [0]}, on={"y": "lat", "x": "lon"})


def test_a_latitude_beyond_the_pole_is_named():
    with pytest.raises(te.CoordinateError, match="from -90 to 90.*swapped"):
        te.sample(grid_of(GRIDS["dateline"]), {"lat": [180], "lon": [10]}).collect()


def test_scattered_nodes_leave_no_holes():
    nodes, points = (
        each / np.linalg.norm(each, axis=1, keepdims=True)
        for each in np.random.default_rng(0).normal(size=(2, 30_000, 3))
    )
    assert not np.isnan(values(grid_of(nodes), points)).any()


def test_a_lone_station_does_not_cover_the_globe():
    source = grid_of(vectors(np.array([51.5, 48.9, -33.9]), np.array([0, 2.4, 151.2])))
    found = values(source, vectors(np.array([51, -34, -30, 91]), np.array([0, 151, 20, 0])))
    np.testing.assert_equal(found, [0, 2, np.nan, np.nan])
    assert values(source.isel(cell=[0]), vectors(np.array([51.5]), np.array([360]))) == [0]
    with pytest.raises(te.CoordinateError, match="Row 1: lat is 0 and lon is 0.*tolerance={'distance'"):
        te.sample(source, {"lat": [51, 0], "lon": [0, 0]}).collect()
    table = te.sample(source, {"lat": [None, 128.5, np.inf], "lon": [0, 180, 0]}, outside="fill").collect()
    assert table["v"].null_count == 3


@pytest.mark.parametrize("method", ["nearest", "linear"])
def test_each_chunk_is_read_once_under_any_budget_and_on_a_cluster(tiny, on_cluster, tmp_path, method):
    nodes, times = GRIDS["north pole"][:12, :12], xr.date_range("2001-02-27", periods=4, calendar="noleap")
    cells, (points, rows, columns) = np.random.default_rng(0).random((12, 12, 4)), scattered(nodes)
    source = grid_of(nodes).assign(v=(("time", "x", "y"), cells.T)).assign_coords(time=times)
    source.assign(lon=source.lon.T).to_zarr(tmp_path, zarr_format=2, encoding={"v": {"chunks": (2, 6, 4)}})
    steps = np.arange(len(points)) % 4
    frame = pd.DataFrame({"time": times[steps], **degrees(points)})
    expected = (
        blend(cells, rows, columns) if method == "linear" else cells.reshape(-1, 4)[brute_force(nodes, points)[0]]
    )
    for engine in (tiny, on_cluster):
        stream = te.sample(tmp_path, frame, method={"lat": method}, engine=engine)
        np.testing.assert_allclose(run_as_explained(stream)[0]["v"], expected[np.arange(len(steps)), steps], atol=1e-6)
        assert stream.stats.chunks_read == 12 and stream.stats.bytes_spilled


def test_a_staggered_grid_as_wrf_writes_it(tmp_path):
    nodes, points = GRIDS["dateline"], scattered(GRIDS["dateline"][:, 1:-1])[0]
    source = xr.Dataset()
    for name, suffix, dim, own in ("v", "", "x", (nodes[:, 1:] + nodes[:, :-1]) / 2), ("u", "_U", "x_stag", nodes):
        part = grid_of(own).rename(v=name, lat="XLAT" + suffix, lon="XLONG" + suffix, x=dim).reset_coords()
        source = source.merge(part.expand_dims(Time=2))
    source.to_netcdf(path := tmp_path / "a.nc")
    with pytest.raises(te.CoordinateError, match="'XLAT_U': 'lat'"):
        te.sample(path, degrees(points), on={"XLAT": "lat", "XLONG": "lon"})
    on = {"XLAT": "lat", "XLONG": "lon", "XLAT_U": "lat", "XLONG_U": "lon"}
    table = te.sample(path, {**degrees(points), "Time": np.ones(len(points), int)}, on=on).collect()
    assert table.column_names == ["lat", "lon", "Time", "v", "u"]
    np.testing.assert_equal(table["u"].to_numpy(), brute_force(nodes, points)[0])
    source["XLAT"] = source.XLAT + xr.DataArray([0, 1], dims="Time")
    with pytest.raises(te.CoordinateError, match="a grid that moves"):
        te.sample(source, degrees(points), on=on)


def test_files_must_have_the_same_curved_grid(tmp_path):
    source = grid_of(GRIDS["dateline"])
    for step, part in enumerate([source, source + 1000, source.assign_coords(lat=source.lat + 1)]):
        part.expand_dims(step=[step]).to_netcdf(tmp_path / f"{step}.nc")
    points = {**degrees(GRIDS["dateline"][0, 3:5]), "step": [0, 1]}
    assert te.sample(tmp_path / "[01].nc", points).collect()["v"].to_pylist() == [3, 1004]
    with pytest.raises(te.FormatError, match="'lat' differs between .*0.nc and .*2.nc"):
        te.sample(tmp_path / "*.nc", points)


def test_a_variable_is_found_on_the_coordinates_that_it_names():
    source = grid_of(GRIDS["dateline"])
    source = source.assign_coords(ulat=source.lat + 1, ulon=source.lon).assign(u=source.v)
    source["v"].attrs["coordinates"], source["u"].attrs["coordinates"] = "lon lat", "ulon ulat"
    with pytest.raises(te.CoordinateError, match="'u' lies at"):
        te.sample(source, {"lat": [10], "lon": [180]})
    table = te.sample(
        source, {"lat": [10.3, 11.3], "lon": [180, 180]}, on={"ulat": "lat", "ulon": "lon", "lat": "lat", "lon": "lon"}
    ).collect()
    assert table["u"][1] == table["v"][0] != table["u"][0]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((-1, 3), {"method": "linear"}, "They take 'nearest'"),
        ((14, 17, 3), {"method": {"lat": "linear", "lon": "nearest"}}, "matched as one"),
        ((14, 17, 3), {"tolerance": 0.1}, "'distance': 25"),
        ((14, 17, 3), {"tolerance": {"lat": 0.1}}, "'distance': 25"),
        ((14, 17, 3), {"tolerance": {"distance": -1}}, "not negative"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(ValueError, match=message):
        te.sample(grid_of(GRIDS["dateline"].reshape(shape)), {"lat": [0], "lon": [0]}, **options)


def test_a_sampling_of_a_curved_grid_can_be_resumed(scratch, capsys):
    with te.Engine(scratch=scratch, resume=True) as engine:
        for shape in (14, 17, 3), (-1, 3):
            source = grid_of(GRIDS["dateline"].reshape(shape)).expand_dims(
                time=xr.date_range("2001", periods=2, calendar="noleap")
            )
            stream = te.sample(
                source, {"lat": [10, 0], "lon": [180, 0], "time": ["2001-01-01"] * 2}, outside="drop", engine=engine
            )
            before = te.runtime.Fingerprints()(stream._rows)
            stream.explain()
            assert len(stream.collect()) == 1 and te.runtime.Fingerprints()(stream._rows) == before
    assert capsys.readouterr().out.count("resume: stages 1, 2 can be kept") == 2


SAMPLING = """
    import sys, numpy as np, tensor_engine as te
    random = np.random.default_rng(0)
    points = {"lat": random.uniform(-5, 65, 100_000), "lon": random.uniform(-5, 65, 100_000)}
    for name in ("small", "large"):
        peak = watch()
        with te.Engine(memory=int(sys.argv[2]) * 2**20, scratch=sys.argv[1], workers=2) as engine:
            for _ in te.sample(f"{sys.argv[1]}/{name}.zarr", points, method="linear", outside="fill", engine=engine):
                pass
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_budget_that_the_error_names_is_enough(tmp_path, engine):
    for name, size in ("small", 50), ("large", 800):
        source = grid_of(vectors(*np.meshgrid(*[np.linspace(0, 60, size)] * 2, indexing="ij")))
        source.to_zarr(tmp_path / f"{name}.zarr", zarr_format=2)
    with pytest.raises(te.BudgetError, match="coordinates of the grid.* takes 5.* MiB") as caught:
        te.sample(tmp_path / "large.zarr", {"lat": [0], "lon": [0]}, engine=engine)
    enough = int(re.findall(r"memory='(\d+)MiB'", str(caught.value))[0])
    peaks = printed(SAMPLING, tmp_path, enough)
    assert max(peaks) <= 1.1 * enough, peaks
