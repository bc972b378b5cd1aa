"""align and concatenate, against xarray and anndata."""

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.labels import converting
from tests.labels.examples import CUBE, KINDS, assert_like, cube, labelled
from tests.plan.plans import counting
from tests.support import entries_of

GENES = st.lists(st.sampled_from(["a", "b", "ab", "é", "longer than eight"]), unique=True, min_size=1)


def matrix(genes, days):
    cells = np.arange(len(genes) * len(days)).reshape(len(genes), len(days)) % 4
    return xr.DataArray(cells, {"gene": pd.Index(genes, object), "day": days})


@settings(max_examples=15)
@given(genes=st.lists(GENES, min_size=3, max_size=3), join=st.sampled_from(["outer", "inner", "left"]))
def test_align_as_in_xarray(engine, genes, join):
    arrays = [matrix(genes[0], [3, 1]), matrix(genes[1], [1.0, 2.5]).T, matrix(genes[2], [1])[:, 0].drop_vars("day")]
    found = te.align(*(labelled(array, engine) for array in arrays), join=join)
    for tensor, array in zip(found, xr.align(*arrays, join=join, fill_value=0), strict=True):
        assert_like(tensor, array)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_aligns(engine, kind):
    index = KINDS[kind].unique()
    whole = te.asarray(np.arange(1, len(index) + 1), engine=engine).with_labels({"x": index})
    first, second = te.align(whole, whole[:0:-1], join="left")
    assert first.labels["x"].dtype == index.dtype and (first - second).todense().tolist() == [1] + [0] * (
        len(index) - 1
    )


def test_what_cannot_be_aligned(engine):
    t = cube(engine)
    twice = t[[0, 1, 0]]
    assert te.align(twice, twice * 2, join="exact")[0] is twice
    assert te.align(t, t[:1, :2], exclude=["user"])[1].shape == (1, 4, 5)
    for others, options, error, message in [
        (twice, {}, ValueError, "'cy' is on 'user' more than once"),
        (t[::-1], {"join": "exact"}, ValueError, "'cy' and another 'bo'"),
        (t.with_labels({"item": list("abcd")}), {}, TypeError, "'item'.*int64 and string"),
        (t.with_labels({"day": t.labels["day"].tz_localize("UTC")}), {}, TypeError, "'day'"),
        (t[:2].with_labels({"user": None}), {}, ValueError, "no labels on 'user'"),
        (t, {"join": "right"}, ValueError, "outer, inner"),
        (CUBE, {}, TypeError, "te.asarray"),
    ]:
        with pytest.raises(error, match=message):
            te.align(t, others, **options)
    with pytest.raises(ValueError, match="te.align"):
        np.concatenate([t, t[:, ::-1]])


def test_labels_beyond_the_budget_are_refused(engine):
    t = te.from_coords([0], [1], 400_000, engine=engine).with_labels({"x": np.arange(400_000)})
    with pytest.raises(te.BudgetError, match="Aligning the labels of 'x'"):
        te.align(t, t[::-1])


@pytest.mark.filterwarnings("ignore:Observation names are not unique")
@pytest.mark.parametrize("join", ["outer", "inner"])
def test_concatenate_as_in_anndata(tiny, join):
    random, samples = np.random.default_rng(0), {}
    for number, key in enumerate("qpr"):
        genes = [f"g{gene}" for gene in random.permutation(60)[:50]]
        obs = pd.DataFrame({"n": random.integers(0, 9, 40), "kind": pd.Categorical([key, "z"] * 20)})
        obs = obs.set_axis([f"c{cell}" for cell in range(40)]).iloc[:, number // 2 :]
        var = pd.DataFrame({"id": [gene.upper() for gene in genes]}, genes)
        samples[key] = anndata.AnnData(random.poisson(0.5, (40, 50)), obs, var)
    tensors = [
        te.asarray(each.X, engine=tiny).with_labels(dims=["obs", "var"], annotations={"obs": each.obs, "var": each.var})
        for each in samples.values()
    ]
    found = te.concatenate([tensors[0], tensors[1].T, tensors[2]], axis="obs", join=join, keys=list(samples))
    expected = anndata.concat(samples, join=join, label="source", fill_value=0)
    obs, var = found.annotations["obs"], found.annotations["var"]
    assert np.array_equal(found.todense(), expected.X) and var.index.equals(expected.var_names)
    assert obs.index.equals(expected.obs_names) and var.id.tolist() == var.index.str.upper().tolist()
    pd.testing.assert_series_equal(obs.source, expected.obs.source)
    assert obs.kind.tolist() == expected.obs.kind.tolist() and obs.kind.dtype == "category"
    assert obs.n.dtype == "Int64" and obs.n.isna().tolist() == [False] * 80 + [True] * 40
    assert found.sel(obs="c3").shape[0] == 3 and found.sel(obs="c3", source="p").shape[0] == 1


def sample(engine, names):
    return te.asarray(np.ones((len(names), 2)), engine=engine).with_labels({"obs": names, "var": ["x", "y"]})


@pytest.mark.parametrize("keys", [None, ["p", "é"], [7, 3]])
def test_index_unique_as_in_anndata(tiny, tmp_path, keys):
    names = [f"c{cell}" for cell in range(300)]
    tensors = [sample(tiny, names).save(tmp_path / "first"), sample(tiny, pd.CategoricalIndex(names[::2]))]
    found = te.concatenate(tensors, "obs", keys=keys, index_unique="-")
    parts = [anndata.AnnData(obs=pd.DataFrame(index=each)) for each in (names, names[::2])]
    expected = anndata.concat(parts, keys=keys, index_unique="-").obs_names.tolist()
    te.write(found, tmp_path / "all.h5ad")
    assert anndata.read_h5ad(tmp_path / "all.h5ad").obs_names.tolist() == expected
    assert found.save(tmp_path / "all").labels["obs"].tolist() == expected
    assert found.sel(obs=expected[::-40]).labels["obs"].tolist() == expected[::-40]
    with pytest.raises(ValueError, match="differ"):
        found + te.concatenate(tensors, "obs", keys=keys, index_unique="_")


def test_index_unique_with_other_labels_and_in_an_append(engine, tmp_path):
    text, numbers = sample(engine, ["a"]), sample(engine, [5])
    atlas = te.concatenate({"p": text, "q": numbers, "r": text[:0]}, "obs", index_unique="").save(tmp_path / "atlas")
    atlas = atlas.append(te.concatenate({"s": text}, "obs", index_unique="-"), axis="obs")
    assert atlas.annotations["obs"].source.to_dict() == {"ap": "p", "5q": "q", "a-s": "s"}
    with pytest.raises(ValueError, match="'obs' of tensor 1 has none"):
        te.concatenate([text, text.with_labels({"obs": None})], index_unique="-")
    with pytest.raises(TypeError, match="has float64 labels"):
        te.concatenate([sample(engine, [0.5])], index_unique="-")
    with pytest.raises(TypeError, match="such as '-'"):
        te.concatenate([text], index_unique=True)


def test_index_unique_reads_no_labels_until_they_are_used(engine, tmp_path, monkeypatch):
    stored = sample(engine, ["a", "b"]).save(tmp_path / "sample")
    reads = counting(monkeypatch, converting._Suffixed, "_converted")
    both = te.concatenate([stored, stored], keys=["p", "q"], index_unique="-")
    assert not reads
    assert both[3:].labels["obs"].tolist() == ["b-q"] and len(reads) == 1


def test_concatenate_without_labels(engine):
    plain = te.asarray(np.eye(2), engine=engine)
    joined = te.concatenate({"a": plain, "b": plain[:1]})
    assert joined.annotations["dim_0"].source.tolist() == ["a", "a", "b"] and not joined.labels
    assert joined[::2].groupby(0, "source").sum().shape == (2, 2)
    with pytest.warns(UserWarning, match="Only some"):
        assert not te.concatenate([plain.with_labels({"dim_0": [5, 6]}), plain]).labels
    with pytest.raises(ValueError, match="different key"):
        te.concatenate([plain, plain], keys=["a"])
    with pytest.raises(ValueError, match="same names"):
        te.concatenate([plain.with_labels(dims=["a", "b"]), plain.with_labels(dims=["a", "c"])])


@pytest.mark.parametrize("density", [0.001, 0.6])
def test_labels_that_move_within_rows_take_no_sort(tiny, engine, capsys, density):
    random = np.random.default_rng(0)
    for budget, width in ((tiny, 25), (engine, int(30 / density))):
        cells = random.integers(1, 9, (50, width)) * (random.random((50, width)) < density)
        order = random.permutation(width)[3:]
        moved = te.asarray(cells, engine=budget).with_labels({"dim_1": np.arange(width)}).sel(dim_1=order)
        moved.explain()
        assert "sorts: 0" in capsys.readouterr().out
        assert np.array_equal((moved + moved[::-1]).todense(), cells[:, order] + cells[::-1, order])
        assert np.array_equal(moved.reshape(-1)[40:4000].todense(), cells[:, order].ravel()[40:4000])
        assert len(entries_of(moved)) == np.count_nonzero(cells[:, order])


def test_one_axis_is_reordered_while_another_only_grows(engine):
    square = te.asarray([[1, 2], [3, 4]], engine=engine).with_labels({"row": ["y", "x"], "column": ["A", "B"]})
    line = te.asarray([[5, 6, 7]], engine=engine).with_labels({"row": ["x"], "column": ["A", "B", "C"]})
    assert te.align(square, line)[0].todense().tolist() == [[3, 4, 0], [1, 2, 0]]


@pytest.mark.parametrize("join", ["outer", "inner"])
def test_a_join_of_files_that_were_read_without_labels_is_refused(tmp_path, join):
    paths = [tmp_path / "a.h5ad", tmp_path / "b.h5ad"]
    for path, genes in zip(paths, (["x", "y"], ["y", "x"]), strict=True):
        te.write(te.asarray([[1, 2]]).with_labels({"obs": [path.stem], "var": genes}, dims=["obs", "var"]), path)
    with pytest.raises(ValueError, match="labels=True"):
        te.concatenate([te.read(path) for path in paths], join=join)
    joined = te.concatenate([te.read(path, labels=True) for path in paths], join=join)
    assert joined.sel(var="x").todense().tolist() == [1, 2]
    assert te.concatenate([te.read(path) for path in paths]).todense().tolist() == [[1, 2], [1, 2]]
