"""Names and labels follow their axes through operations."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import tensor_engine as te
from tests.labels.examples import CUBE, KINDS, assert_like, cube


@pytest.mark.parametrize("kind", KINDS)
def test_labels_and_annotations_keep_their_types(engine, kind):
    index = KINDS[kind]
    frame = pd.DataFrame({name: values for name, values in KINDS.items() if values.nlevels == 1}).set_axis(index)
    t = te.asarray(np.arange(4), engine=engine).with_labels({"x": index}, annotations={"x": frame})
    for each in (t, pickle.loads(pickle.dumps(t)), t[::-1].flip(), te.concatenate([t[:1], t[[1, 2, 3]]])):
        pd.testing.assert_index_equal(each.labels["x"], index)
        pd.testing.assert_frame_equal(each.annotations["x"], frame)


def test_a_tensor_without_names(engine):
    t = te.asarray(np.eye(2), engine=engine)
    assert (t.dims, t.T.dims, dict(t.labels), dict(t.annotations)) == (("dim_0", "dim_1"),) * 2 + ({}, {})
    assert t.sum("dim_1").dims == ("dim_0",) and "dims" not in repr(t)
    half = t.with_labels({"dim_0": ["a", "b"]})
    assert half.T.dims == ("dim_1", "dim_0") and list(half.T.labels) == ["dim_0"] and half[None].dims[0] == "dim_2"
    with pytest.raises(KeyError, match="'dim_1' has no labels"):
        half.labels["dim_1"]


def test_what_the_caller_changes_later_does_no_harm(engine):
    values, frame = np.array([1, 2]), pd.DataFrame({"n": [3, 4]})
    t = te.asarray([5, 6], engine=engine).with_labels({"x": values}, annotations={"x": frame})
    order = np.array([1, 0])
    turned = t[order]
    values[:], frame.iloc[0, 0], order[:] = 0, 0, 0
    index, frame = t.labels["x"], t.annotations["x"]
    index.name, frame.iloc[0, 0] = "other", 0
    assert (turned.labels["x"].tolist(), t.labels["x"].name, t.annotations["x"].n.tolist()) == ([2, 1], None, [3, 4])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"labels": {"x": [1]}}, ValueError, "'x' has 2 positions, but 1 labels"),
        ({"labels": {"z": [1, 2]}}, KeyError, "no axis 'z'.*'x', 'y'"),
        ({"labels": {"x": "ab"}}, TypeError, "must be a list"),
        ({"labels": {"x": {1, 2}}}, TypeError, "must be a list"),
        ({"labels": {"x": [1, "a"]}}, TypeError, "int and str"),
        ({"labels": [[1, 2], [3, 4]]}, TypeError, "dict by axis name"),
        ({"dims": ["a", "a"]}, ValueError, "different name"),
        ({"dims": ["a", 1]}, TypeError, "strings"),
        ({"annotations": {"x": {"n": [1, 2, 3]}}}, ValueError, "3 rows"),
        ({"annotations": {"x": {"n": [[1], [2]]}}}, TypeError, "annotation 'n' of 'x'"),
        ({"annotations": {"x": pd.DataFrame({"n": [1, 2]}, ["b", "a"])}}, ValueError, "indexed 'b'.*reindex"),
    ],
)
def test_bad_labels(engine, options, error, message):
    t = te.asarray(np.eye(2), engine=engine).with_labels({"x": ["a", "b"]}, dims=["x", "y"])
    with pytest.raises(error, match=message):
        t.with_labels(**options)


def items(size):
    bound = st.none() | st.integers(-size - 1, size + 1)
    return st.integers(-size, size - 1) | st.builds(slice, bound, bound, st.sampled_from([None, 2, -1, -2]))


@given(key=st.tuples(*map(items, CUBE.shape)), picked=st.lists(st.integers(-4, 3), max_size=6), again=items(2))
def test_indexing_as_in_xarray(key, picked, again):
    t = cube()
    if not all(isinstance(item, int) for item in key):
        assert_like(t[key], CUBE[key])
    assert_like(t[::-1][:, picked], CUBE[::-1][:, picked])
    assert_like(t[:, [3, 0]][:, again], CUBE[:, [3, 0]][:, again])
    assert_like(t[:, ::-2][:, again], CUBE[:, ::-2][:, again])


def test_index_arrays_and_masks(tiny):
    t = cube(tiny)
    assert_like(t[np.ix_([2, 0], [1], [0, 0, 4])], CUBE[[2, 0], [1], [0, 0, 4]])
    assert_like(t[:, t.sum(("user", "day")) > 20], CUBE[:, CUBE.sum(("user", "day")).values > 20])
    assert t[[0, 1], [1, 2]].dims == ("dim_0", "day")
    long = np.random.default_rng(0).integers(0, 3, 2000)
    assert t[long].labels["user"].tolist() == CUBE.user.values[long].tolist()
    with pytest.raises(ValueError, match="reindex"):
        t[pd.Series([True, False, True], CUBE.user.values[::-1])]


def test_names_go_where_numbers_do(engine):
    t = cube(engine)
    for name in ("sum", "mean", "var", "max", "argmin", "any"):
        assert_like(getattr(t, name)("item"), getattr(CUBE, name)("item"))
    assert_like(np.sum(t, axis=("day", 0)), CUBE.sum(("day", "user")))
    assert_like(t.transpose("day", "user", 1), CUBE.transpose("day", "user", "item"))
    assert_like(np.swapaxes(t, "day", "user"), CUBE.T)
    assert_like(t.moveaxis("day", 0), CUBE.transpose("day", ...))
    assert_like(t.flip("day"), CUBE[..., ::-1])
    assert_like(t[:1].squeeze("user").expand_dims("new"), CUBE[0].expand_dims("new"))
    assert_like(te.stack([t, t], "copy"), xr.concat([CUBE, CUBE], "copy"))
    assert_like(te.concatenate([t, t[:, :2]], "item"), xr.concat([CUBE, CUBE[:, :2]], "item"))
    assert t.norm(axis="day").dims == ("user", "item") and t.diagonal(1, "item", "day").dims == ("user", "item")
    assert np.array_equal(te.gather(t, [[4, 1]], axes=["day", "user"]).collect()[0], CUBE[1, :, 4])
    table = te.sorted_values({"a": t, "b": t.T}, {"day": [4], "item": [0], "user": [1]}).to_table().collect()
    assert table.to_pylist() == [{"user": 1, "item": 0, "day": 4, "a": CUBE[1, 0, 4], "b": CUBE[1, 0, 4]}]
    kept = t.sum("item", keepdims=True)
    assert kept.dims == t.dims and list(kept.labels) == ["user", "day"]
    with pytest.raises(ValueError, match="no axis 'gene'"):
        t.sum("gene")


def test_a_reshape_drops_the_labels_of_the_axes_it_changes(engine):
    t = cube(engine)
    assert t.reshape(12, 5).dims == ("dim_0", "day") and list(t.reshape(3, 2, 10).labels) == ["user"]
    assert list(t.reshape(4, 3, 5).labels) == ["day"] and list(t.tile((1, 2, 1)).labels) == ["user", "day"]
    assert list(t[:1].broadcast_to((2, 7, 4, 5)).labels) == ["item", "day"]


def test_elementwise_operations_and_contractions(engine):
    t = cube(engine)
    plain = te.asarray(CUBE.values, engine=engine)
    assert_like(np.sqrt(plain * t), np.sqrt(CUBE * CUBE))
    assert_like(t[:1] + t, CUBE + CUBE.values[:1])
    assert_like(t.map_stored(np.add, t.sum("user") * 0).astype("f4").prune().persist(), CUBE)
    assert_like(te.einsum("uid,uid->du", t, plain), (CUBE * CUBE).sum("item").T)
    assert_like(te.tensordot(t, t.sum(("user", "day")), "item"), xr.dot(CUBE, CUBE.sum(("user", "day"))))
    assert list((t[:1] * np.ones((3, 1, 1))).labels) == ["item", "day"]
    square = t[..., 0] @ t[..., 0].T
    assert square.dims == ("user", "user_1") and square.labels["user_1"].equals(t.labels["user"])
    assert te.persist(t + t, t)[0].dims == te.split(t, 0.5, seed=0)[1].dims == np.zeros_like(t).dims == t.dims


def test_labels_that_differ_point_to_align(engine):
    t = cube(engine)
    other, weights = t.flip("item"), pd.Series(1.0, t.labels["day"])
    for call in (np.add, np.matmul, lambda a, b: te.stack([a, b]), lambda a, b: a.map_stored(np.add, b)):
        with pytest.raises(ValueError, match="'item'.*position 0.*te.align"):
            call(t.swapaxes(1, 2) if call is np.matmul else t, other)
    with pytest.raises(ValueError, match="reindex"):
        t * weights[::-1]
    with pytest.raises(ValueError, match="te.align"):
        t + t[:, :2]
    assert (t * weights).dims == t.dims
    dates = [day.to_pydatetime() for day in t.labels["day"]]
    assert isinstance(dates[0], datetime.datetime)
    assert (
        t + t.with_labels({"day": pd.Index(dates, object), "user": pd.Categorical(CUBE.user.values)})
    ).dims == t.dims


def test_to_xarray(engine):
    t = cube(engine).with_labels(annotations={"user": {"n": [1, 2, 3]}, "item": {"n": list("abcd")}})
    array = t.to_xarray()
    assert isinstance(array.data, te.SparseTensor) and array.item_n.values.tolist() == list("abcd")
    found = (array.sel(user="bo") + array.isel(item=[3, 2, 1, 0])).sum("day")
    expected = (CUBE.sel(user="bo") + CUBE.isel(item=[3, 2, 1, 0])).sum("day")
    assert found.dims == expected.dims and np.array_equal(found.data.todense(), expected.values)
    assert "user [string labels; annotations n]" in repr(t)
    dense = t.to_xarray(dense=True)
    assert dense.identical(array.copy(data=CUBE.values)) and type(dense.data) is np.ndarray


def test_annotations_are_added_replaced_and_removed(engine):
    t = cube(engine).with_labels(annotations={"user": {"age": [1, 2, 3], "old": 0, "town": list("pqr")}})
    t = t.with_labels(annotations={"user": {"leiden": [0, 0, 1], "age": list("xyz"), "old": None}})
    t = t.with_labels(annotations={"user": pd.DataFrame({"n": [7, 8, 9]})})
    expected = {"age": list("xyz"), "town": list("pqr"), "leiden": [0, 0, 1], "n": [7, 8, 9]}
    assert list(t.annotations["user"].to_dict("list").items()) == list(expected.items())
    assert "user" not in t.with_labels(annotations={"user": dict.fromkeys(expected)}).annotations
    assert "user" not in t.with_labels(annotations={"user": None}).annotations
    with pytest.raises(KeyError, match="no annotation 'old'"):
        t.with_labels(annotations={"user": {"old": None}})


IDS = [2**53 + 1, None, 2**53]


@pytest.mark.parametrize(
    "ids",
    [
        IDS,
        tuple(IDS),
        [2**53 + 1, np.nan, 2**53],
        np.ma.masked_equal([2**53 + 1, 0, 2**53], 0),
        pa.array(IDS),
        pa.chunked_array([IDS]),
        pl.Series(IDS),
    ],
    ids=type,
)
def test_large_ids_stay_apart_beside_a_missing_one(engine, ids):
    t = te.asarray([1, 2, 3], engine=engine).with_labels({"x": ids}, annotations={"x": {"id": ids}})
    assert t.sel(x=2**53) == 3 and t.sel(x=[2**53 + 1, None]).todense().tolist() == [1, 2]
    assert t.labels["x"].tolist() == t.annotations["x"].id.tolist() == [2**53 + 1, pd.NA, 2**53]
    assert t.groupby("x", ids).sum().todense().tolist() == [3, 1]


def test_large_ids_stay_apart_in_levels_and_tables(engine):
    levels = pd.MultiIndex([[2**53, 2**53 + 1], ["a"]], [[1, -1, 0], [0, 0, 0]], names=["id", "kind"])
    t = te.asarray([1, 2, 3], engine=engine).with_labels({"x": levels}, annotations={"x": pa.table({"n": IDS})})
    assert t.sel(id=2**53).todense().tolist() == t.sel(n=2**53).todense().tolist() == [3]
    with pytest.raises(TypeError, match="one type"):
        t.with_labels({"x": [2**53 + 1, 0.5, 2**53]})


def test_a_misordered_pandas_operand_is_told_to_reindex(engine):
    t = te.asarray([[1, 0], [2, 3]], engine=engine).with_labels({"user": ["a", "b"], "item": ["x", "y"]})
    series = pd.Series([10, 1], ["y", "x"])
    frame = pd.DataFrame([[10, 1], [10, 1]], ["a", "b"], ["y", "x"])
    for call in lambda: t * series, lambda: t @ series, lambda: t * frame, lambda: t.sel(item=series > 1):
        with pytest.raises(ValueError, match=r"on 'item' differ.*reindex\(t\.labels\['item'\]\)") as caught:
            call()
        assert "te.align" not in str(caught.value)
    for operand in series.reindex(t.labels["item"]), frame.reindex(columns=t.labels["item"]):
        assert (t * operand).todense().tolist() == [[1, 0], [2, 30]]


def test_a_reduction_that_lacks_keepdims_is_told_so(engine):
    t = te.asarray([[1, 3], [0, 2]], engine=engine).with_labels({"cell": ["a", "b"], "gene": ["x", "y"]})
    with pytest.raises(ValueError, match="keepdims=True"):
        t / t.sum("gene")
    assert (t / t.sum("gene", keepdims=True)).todense().tolist() == [[0.25, 0.75], [0, 1]]
