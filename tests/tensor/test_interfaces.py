"""Tensors in NumPy, dask, xarray and the main job."""

import numpy as np
import pytest
import sparse
import xarray as xr
import zarr

import tensor_engine as te
from tensor_engine.formats import registry
from tests.support import assert_same, distinct, random_points
from tests.tensor import models

CELLS = np.random.default_rng(0).integers(-1, 3, (12, 30, 20)) * 1.0


@pytest.fixture
def t(tiny):
    return te.asarray(CELLS, fill_value=1, engine=tiny)


@pytest.mark.parametrize("call", [np.asarray, np.sort, np.cumprod, np.linalg.inv, np.argsort, lambda t: np.ones(3)[t]])
def test_nothing_is_made_dense_by_accident(t, call):
    with pytest.raises(TypeError):
        call(t)


@pytest.mark.parametrize("key", [12, (0, 0, 0, 0), (..., ...), 1.5, [0.5], [12], np.ones(3, bool), ([0, 1], [0, 1, 2])])
def test_bad_indices(t, key):
    with pytest.raises(IndexError):
        t[key]


def test_small_protocols(t):
    assert (len(t), np.size(t), np.ndim(t), np.result_type(t, 1)) == (12, 7200, 3, np.float64)
    assert bool(t[:1, 0, 0]) == bool(CELLS[0, 0, 0])
    models.check(next(iter(t)), CELLS[0])
    models.check(t[np.ix_([3, 1], [0, 5, 5])], CELLS[np.ix_([3, 1], [0, 5, 5])])
    with pytest.raises(ValueError, match="any"):
        bool(t)
    with pytest.raises(ValueError, match="fill value"):
        np.concatenate([t, t + np.nan])


def test_to_dask_is_cut_by_entry_count(t):
    skewed = np.concatenate([np.ones_like(t, shape=(10**6, 30, 20)), t])
    array = skewed.to_dask()
    assert isinstance(array._meta, sparse.COO) and array.chunks[0][0] >= 10**6 and 4 < array.npartitions <= 13
    assert_same(array[10**6 :].compute().todense(), CELLS)
    assert_same(te.asarray(array)[10**6 :].todense(), CELLS)


def test_to_dask_on_a_cluster(on_cluster, client):
    cells = np.tile(CELLS, (1, 30, 1))
    array = te.asarray(cells, engine=on_cluster).T.to_dask()
    assert array.npartitions > 1
    assert_same(client.compute(array).result().todense(), cells.T)


@pytest.mark.parametrize(
    "use",
    [
        lambda a: a.isel(x=3, z=slice(None, None, -2)),
        lambda a: a.isel(x=[3, 1], y=[0, 2, 2]),
        lambda a: a.sel(x="c").transpose("z", "y"),
        lambda a: a.isel(x=0, y=1, z=2),
        lambda a: a.sum("y"),
        lambda a: a.mean(["x", "z"]),
        lambda a: a.max("z"),
        lambda a: a.std("x"),
        lambda a: a.min(),
        lambda a: a.count("x"),
        lambda a: a.argmax("y"),
        lambda a: (a > 0).any("x"),
        lambda a: np.exp(a) * a.sum("x"),
    ],
)
def test_xarray(engine, use):
    ours, theirs = (
        use(xr.DataArray(data, dims=("x", "y", "z"), coords={"x": list("abcdefghijkl")}))
        for data in (te.asarray(CELLS, engine=engine), CELLS)
    )
    assert ours.dims == theirs.dims and repr(ours) and ours._repr_html_()
    assert isinstance(ours.data, te.SparseTensor) or not ours.dims
    np.testing.assert_allclose(ours.data.todense() if ours.dims else ours.data, theirs.data)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0), (1,)])
def test_a_tensor_is_a_source(t, tiny, axes):
    cells = CELLS[:3, :, :4] if len(axes) == 1 else CELLS
    source = t[:3, :, :4] if len(axes) == 1 else t
    moved = np.moveaxis(cells, axes, range(len(axes)))
    points = random_points(1, moved.shape[: len(axes)], 3000)
    assert_same(te.gather(source, points, axes=axes).collect(), moved[tuple(points.T)])
    mixed = {"dense": zarr.create_array({}, data=-cells, chunks=(5, 5, 5)), "sparse": source}
    coords, values = te.sorted_values(mixed, points, axes=axes, engine=tiny).collect()
    assert_same(coords, distinct(points))
    assert_same(values["sparse"], moved[tuple(coords.T)])
    assert_same(values["dense"], -values["sparse"])


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.isclose(x, 2 * x, atol=np.arange(20) % 2 / 2 + 1),
        lambda x: np.isclose(x, 0, atol=x * x, equal_nan=True),
        lambda x: np.nan_to_num(np.where(x == 2, np.nan, x), nan=np.arange(20.0)),
        lambda x: np.dot(x.astype("int8"), 100),
        lambda x: np.dot(0.1, x.astype("float32")),
        lambda x: np.zeros_like(x, order="C"),
        lambda x: x[xr.DataArray(2)],
    ],
)
def test_less_common_arguments_mean_what_they_do_in_numpy(t, call):
    models.check(call(t), call(CELLS))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda t: np.einsum("ijk->i", t, order="F"), "np.einsum takes no order="),
        (lambda t: np.concatenate([t, t], casting="no"), "np.concatenate takes no casting="),
        (lambda t: np.stack([t, t], casting="no"), "np.stack takes no casting="),
        (lambda t: np.clip(t, 0, 1, dtype="f4"), "np.clip takes no dtype="),
        (lambda t: np.matmul(t, t.T, dtype="f4"), "np.matmul takes no dtype="),
        (lambda t: np.where(t, 1), "both x and y"),
        (lambda t: np.full_like(t, np.arange(20)), "one number"),
        (lambda t: np.tensordot(t, t, 4), "4 axes to contract"),
    ],
)
def test_a_refused_argument_is_named(t, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(t)


@pytest.mark.parametrize(
    ("call", "error", "advice"),
    [
        (lambda t, folder: t[t.sum(axis=1)], TypeError, "todense"),
        (lambda t, folder: np.sort(t), TypeError, "np.sort does not take"),
        (lambda t, folder: te.concatenate([]), ValueError, "no tensors"),
        (lambda t, folder: te.stack([]), ValueError, "no tensors"),
        (lambda t, folder: t.save(folder / "t").append(t, 1), TypeError, "blocks"),
    ],
)
def test_a_new_users_mistakes_get_advice(t, tmp_path, call, error, advice):
    with pytest.raises(error, match=advice):
        call(t, tmp_path)


def test_another_operand_may_implement_a_function(t):
    class Other:
        def __array_function__(self, function, types, arguments, options):
            return function.__name__

    assert np.kron(t, Other()) == "kron"


@pytest.mark.parametrize("suffix", [s for each in registry.writable() for s in each.suffixes if "zarr" not in s])
def test_a_store_under_the_name_of_a_file_format_warns(tmp_path, suffix):
    with pytest.warns(UserWarning, match="te.write") as caught:
        te.from_coords([1], [1], 2, store=tmp_path / f"t{suffix}")
    assert caught[0].filename == __file__


def test_saving_under_the_name_of_a_file_format_warns(t, tmp_path):
    with pytest.warns(UserWarning, match="te.write"):
        t.save(tmp_path / "t.h5ad")
