"""groupby and coarsen, against xarray and pandas."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tests.labels.examples import CUBE, KINDS, assert_like, cube, labelled

NAMES = ["sum", "mean", "var", "std", "min", "max", "count_nonzero"]


def reduced(name, cells, axis, ddof):
    if name in ("var", "std") and cells.shape[axis] <= ddof:
        return np.full(cells.sum(axis).shape, np.nan)
    return getattr(np, name)(cells, axis=axis, **({"ddof": ddof} if name in ("var", "std") else {}))


@settings(max_examples=25)
@given(data=st.data(), axis=st.integers(0, 2), fill=st.sampled_from([0, 0, 2, np.nan]), ddof=st.integers(0, 1))
def test_groups_as_in_numpy(engine, data, axis, fill, ddof):
    cells = np.where(CUBE == 0, fill, CUBE)
    size = cells.shape[axis]
    by = data.draw(st.lists(st.sampled_from(["b", "a", "c", None]), min_size=size, max_size=size))
    groups, names = sorted(set(by) - {None}), data.draw(st.lists(st.sampled_from(NAMES), min_size=1, max_size=3))
    grouped = te.asarray(cells, fill_value=fill, engine=engine).groupby(axis, by)
    assert grouped.sizes.to_dict() == {group: by.count(group) for group in groups}
    for name, result in grouped.agg(names, ddof=ddof).items():
        assert list(result.labels[f"dim_{axis}"]) == groups and result.shape[axis] == len(groups)
        for place, group in enumerate(groups):
            expected = reduced(name, cells.compress(np.array(by) == group, axis), axis, ddof)
            np.testing.assert_allclose(result.todense().take(place, axis), expected, atol=1e-12, strict=True)


@pytest.mark.parametrize("dim", ["row", "column"])
def test_a_result_that_does_not_fit_is_sorted(tiny, capsys, dim):
    random = np.random.default_rng(0)
    array = xr.DataArray(random.poisson(0.1, (200, 200)), dims=["row", "column"])
    by = random.integers(0, 70, 200)
    result = labelled(array, tiny).groupby(dim, by).var()
    assert_like(result, array.groupby(xr.DataArray(by, dims=dim, name="g")).var().rename(g=dim))
    result.explain()
    assert "sort and combine" in capsys.readouterr().out


def test_several_reductions_read_once(engine, tmp_path):
    t, phases = cube(engine).save(tmp_path / "t"), []
    with te.Engine(progress=lambda phase, done, total: phases.append((phase, done))) as watched:
        t.groupby("day", [1, 1, 2, 2, 2]).agg(["sum", "var", "count_nonzero"], engine=watched)
    assert phases.count(("accumulate", 0)) == 1


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "levels"])
def test_groups_of_each_kind_as_in_pandas(engine, kind):
    series = pd.Series([1, 20, 300, 4000])
    expected = series.groupby(KINDS[kind], observed=True).sum()
    result = te.asarray(series.to_numpy(), engine=engine).groupby(0, KINDS[kind]).sum()
    assert (list(result.labels["dim_0"]), result.todense().tolist()) == (list(expected.index), expected.tolist())


def test_by_annotations_and_labels(engine):
    frame = pd.DataFrame({"kind": pd.Categorical(list("TBTTB"), list("TNB")), "batch": [2, 1, 1, 2, 1]})
    t = cube(engine).with_labels(annotations={"day": frame})
    expected = CUBE.sum("item").to_pandas().T.reset_index(drop=True).groupby([frame.kind, frame.batch], observed=True)
    result = t.sum("item").groupby("day", ["kind", "batch"]).mean()
    pd.testing.assert_index_equal(result.labels["day"], expected.mean().index)
    np.testing.assert_allclose(result.todense().T, expected.mean())
    assert result.sel(kind="T").shape == (3, 2) and result.sel(day=("B", 1)).dims == ("user",)
    assert list(t.groupby("day", "kind").max().labels["day"]) == ["T", "B"]
    assert t.groupby("day", [frame.kind, frame.batch]).sizes.equals(t.groupby("day", frame).sizes)
    twice = te.concatenate([t, t], "user").groupby("user", "user").sum()
    assert_like(twice, 2 * CUBE.sortby("user"))
    for by, error in [
        ("kin", KeyError),
        (["kind", "bat"], KeyError),
        ([1], ValueError),
        (frame.kind[::-1].copy(), None),
    ]:
        with pytest.raises(error or ValueError, match="kind|differs"):
            t.groupby("day", by if error else by.set_axis(t.labels["day"][::-1]))


@pytest.mark.parametrize("boundary", ["trim", "pad"])
@pytest.mark.parametrize("fill", [0, 3])
def test_coarsen_as_in_xarray(engine, boundary, fill):
    array, windows = CUBE.where(CUBE != 0, fill), {"item": 3, "day": 2}
    found = labelled(array, engine, fill_value=fill).coarsen(windows, boundary=boundary).agg(NAMES[:6])
    for name, result in found.items():
        assert_like(result, getattr(array.coarsen(windows, boundary=boundary), name)())


def test_the_labels_of_windows(engine):
    t = cube(engine).with_labels({"item": pd.interval_range(0, 4)}).coarsen(user=3, item=2).count_nonzero()
    assert (list(t.labels["user"]), list(t.labels["item"])) == (["cy"], [pd.Interval(0, 2), pd.Interval(2, 4)])
    huge = te.from_coords([[2**60, 5]], [7], (2**61 + 1, 2**40), engine=engine)
    assert huge.coarsen({0: 4, 1: 4}, boundary="pad").mean().blocks().collect()[1].tolist() == [7 / 16]
    with pytest.raises(ValueError, match="do not divide the 5 positions of 'day'.*trim"):
        cube(engine).coarsen({"day": 2})
