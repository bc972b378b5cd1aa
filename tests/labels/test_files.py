"""Files with names, against anndata and scikit-learn."""

import gzip
import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
import xarray as xr
from sklearn.datasets import dump_svmlight_file

import tensor_engine as te
from tensor_engine.execute import as_given
from tensor_engine.store import writing
from tests.labels.examples import CUBE, KINDS, assert_like, cube

pytestmark = pytest.mark.filterwarnings("ignore:.* names are not unique", "ignore:.*zarr v2")
COUNTS = np.array([[0, 1, 2], [3, 0, 0], [0, 0, 4], [5, 6, 0]], "i4")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with anndata.settings.override(allow_write_nullable_strings=True):
        yield


def cells():
    kinds = ("string", "int", "uint", "nullable", "bool", "boolean", "float", "category")
    obs = pd.DataFrame(
        {kind: KINDS[kind] for kind in kinds} | {"plain é": list("wxyz"), "n": pd.Categorical([3, 1, 1, 3])}
    )
    var = pd.DataFrame({"gene_ids": ["E1", "E2", "E3"]}, pd.Index(["CD4", "TBCE", "TBCE"]))
    data = anndata.AnnData(scipy.sparse.csr_matrix(COUNTS), obs.set_axis(pd.Index(list("abcd"), name="barcode")), var)
    data.layers["dense"], data.layers["sparse"] = COUNTS * 2.5, scipy.sparse.csc_matrix(COUNTS * 3)
    data.obsm["pca"], data.varm["loadings"] = np.arange(8.0).reshape(4, 2), np.arange(12).reshape(3, 2, 2)
    data.obsm["frame"], data.obsp["near"] = data.obs[["int"]], scipy.sparse.csr_matrix(np.arange(16).reshape(4, 4))
    return data


def written(data, name):
    (data.write_h5ad if name.endswith("h5ad") else data.write_zarr)(name)
    return name


def reread(name):
    return (anndata.read_h5ad if str(name).endswith("h5ad") else anndata.read_zarr)(name)


def assert_frames(t, data):
    assert t.dims == ("obs", "var")
    pd.testing.assert_frame_equal(t.annotations["obs"], data.obs)
    pd.testing.assert_frame_equal(t.annotations["var"], data.var)


@pytest.mark.parametrize("suffix", ["h5ad", "anndata.zarr"])
def test_anndata_reads_back_equal_frames(engine, suffix):
    data = reread(source := written(cells(), f"in.{suffix}"))
    assert_frames(t := te.read(source, labels=True, store="stored", engine=engine), data)
    assert_frames(te.asarray(data, engine=engine), data)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        te.write(t, f"out.{suffix}")
        te.write(t, f"out.{suffix}", overwrite=True)
    assert_frames(t, back := reread(f"out.{suffix}"))
    assert np.array_equal(back.X.toarray(), COUNTS) and te.read(source, engine=engine).dims == ("dim_0", "dim_1")
    by_id = te.read(source, labels=True, var_names="gene_ids", engine=engine).annotations["var"]
    assert by_id.to_dict() == {"gene_symbols": {"E1": "CD4", "E2": "TBCE", "E3": "TBCE"}}
    for key, dims in {"dense": ("obs", "var"), "obsm/pca": ("obs", "pca"), "near": ("obs", "obs_1")}.items():
        assert te.read(source, key=key, labels=True, engine=engine).dims == dims
    with pytest.raises(te.FormatError, match="no 'symbol' in var.*'gene_ids'"):
        te.read(source, labels=True, var_names="symbol", engine=engine)


@pytest.mark.parametrize(("suffix", "is_stored"), [("h5ad", False), ("anndata.zarr", True)])
def test_a_filtered_copy_carries_layers_and_obsm(engine, suffix, is_stored):
    source = written(data := cells(), "in.h5ad")
    t = te.read(source, labels=True, engine=engine).sel(obs=["d", "a"])[:, [2, 0]] * 2
    te.write(t.save("stored") if is_stored else t, f"out.{suffix}", carry=source)
    back, expected = reread(f"out.{suffix}"), data[[3, 0], [2, 0]]
    for folder in ("layers", "obsm", "varm", "obsp"):
        assert getattr(back, folder).keys() == getattr(expected, folder).keys()
        for name, array in getattr(expected, folder).items():
            assert not (getattr(back, folder)[name] != array).sum().sum()
    with pytest.raises(KeyError, match="'z' is not in"):
        te.write(t.with_labels({"obs": ["a", "z"]}), "other.h5ad", carry=source)


def two_samples(names=("a", "b", "a", "b"), **obs):
    data = anndata.AnnData(
        scipy.sparse.csr_matrix(COUNTS), pd.DataFrame(obs, list(names)), layers={"twice": 2 * COUNTS}
    )
    return written(data, "in.h5ad")


@pytest.mark.parametrize("is_stored", [False, True])
@pytest.mark.parametrize("order", [[2, 3, 0, 1], [0, 1, 2, 3], [2, 3]])
def test_samples_with_equal_barcodes_carry_their_own_layers(engine, order, is_stored):
    source = two_samples(sample=list("xxyy"), cluster=[0, 0, 1, 1])
    t = te.read(source, labels=True, engine=engine)[order]
    t = t.with_labels(annotations={"obs": {"sample": np.array(list("xxyy"))[order], "cluster": [7] * len(order)}})
    te.write(t.save("stored") if is_stored else t, "out.h5ad", carry=source)
    assert reread("out.h5ad").layers["twice"].tolist() == (2 * COUNTS[order]).tolist()


def test_rows_that_cannot_be_told_apart_are_not_carried(engine):
    t = te.read(source := two_samples(), labels=True, engine=engine)[[2, 3, 0, 1]].save("stored")
    with pytest.raises(ValueError, match="cannot tell which row of .*obs the label 'a'.*obs_names_make_unique"):
        te.write(t, "out.h5ad", carry=source)
    data = reread(source)
    data.obs_names_make_unique()
    te.write(te.read(written(data, source), labels=True, engine=engine)[[2, 0]], "out.h5ad", carry=source)
    assert reread("out.h5ad").layers["twice"].tolist() == (2 * COUNTS[[2, 0]]).tolist()


@pytest.mark.parametrize(("column", "order"), [(list("xxyy"), [2, 3, 0, 1]), (list("wxyz"), [3, 1])])
def test_annotations_in_another_order_than_the_labels_are_not_carried(engine, column, order):
    t = te.read(source := two_samples("0123", cell=column), labels=True, engine=engine)[order]
    with pytest.raises(ValueError, match="'cell' point to different rows"):
        te.write(t.with_labels({"obs": list("0123")[: len(order)]}), "out.h5ad", carry=source)


def test_a_row_is_carried_twice_only_if_it_was_selected_twice(engine):
    t = te.read(source := two_samples("abcd"), labels=True, engine=engine)
    with pytest.raises(ValueError, match="may come from another file"):
        te.write(te.concatenate([t, 3 * t]), "out.h5ad", carry=source)
    te.write(t[[3, 3, 0]], "out.h5ad", carry=source)
    assert reread("out.h5ad").layers["twice"].tolist() == (2 * COUNTS[[3, 3, 0]]).tolist()


def test_cells_of_several_samples_with_the_same_barcodes_are_not_carried(engine):
    t = te.read(source := two_samples("abcd"), labels=True, engine=engine)
    with pytest.raises(ValueError, match="may come from another file"):
        te.write(te.concatenate([t, 3 * t])[[0, 1, 6]], "out.h5ad", carry=source)
    te.write(te.concatenate([t[2:], t[:2], 3 * t])[[3, 0]], "out.h5ad", carry=source)
    assert reread("out.h5ad").layers["twice"].tolist() == (2 * COUNTS[[1, 2]]).tolist()


@pytest.mark.parametrize(("keys", "obs", "sign"), [(["p", "q"], {}, "'source'"), (None, {"sample": "p"}, "'sample'")])
def test_carrying_for_cells_of_another_sample_with_the_same_barcodes_warns(engine, keys, obs, sign):
    first = te.read(source := two_samples("abcd", **obs), labels=True, engine=engine)
    second = 3 * first.with_labels(annotations={"obs": {name: ["q"] * 4 for name in obs}})
    both = te.concatenate([first, second], keys=keys)
    with pytest.warns(UserWarning, match=f"may not come from .*{sign}"):
        te.write(both[[0, 1, 6]].save("stored"), "mixed.h5ad", carry=source)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        te.write(both[[2, 0]], "out.h5ad", carry=source)
    assert reread("out.h5ad").layers["twice"].tolist() == (2 * COUNTS[[2, 0]]).tolist()
    with pytest.raises(KeyError, match="'a-.' is not in.*concatenated"):
        te.write(te.concatenate([first, second], keys=keys, index_unique="-"), "unique.h5ad", carry=source)


def test_genes_that_were_read_by_their_ids_are_carried(engine):
    t = te.read(source := written(data := cells(), "in.h5ad"), labels=True, var_names="gene_ids", engine=engine)
    te.write(t[:, [2, 1]].save("stored"), "out.h5ad", carry=source)
    assert reread("out.h5ad").varm["loadings"].tolist() == data.varm["loadings"][[2, 1]].tolist()


def test_what_a_format_cannot_hold_is_said(engine):
    t = (
        cube(engine)
        .sum("item")
        .with_labels(annotations={"user": {"since": KINDS["zone"][:3], "note": ["a", None, ""]}})
    )
    with pytest.warns(UserWarning, match="cannot hold the types") as caught:
        te.write(t, "t.h5ad")
    assert "obs['since']" in str(caught[0].message) and "labels of 'day'" in str(caught[1].message)
    assert reread("t.h5ad").obs.note.isna().tolist() == [False, True, False]
    for name in ("t.mtx", "t.npz", "t.parquet"):
        with pytest.warns(UserWarning, match="no place for the labels and annotations of 'user', 'day'"):
            te.write(t, name)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        te.write(t, "quiet.mtx", labels=False)


@pytest.mark.parametrize("name", ["v0.7.0/adata.h5ad", "v0.11.4/adata.h5ad", "generated/afiro_v3.zarr"])
@pytest.mark.filterwarnings("ignore")
def test_files_of_other_releases(engine, samples, name):
    if (data := reread(samples / "anndata" / name)).X is not None:
        assert_frames(te.read(samples / "anndata" / name, labels=True, engine=engine), data)
    else:
        with pytest.raises(te.FormatError, match="no matrix"):
            te.read(samples / "anndata" / name, labels=True, engine=engine)


def test_frames_from_before_version_0_7(engine):
    with h5py.File("old.h5ad", "w") as file:
        file["X"], file["uns/kind_categories"] = COUNTS[:2], np.array([b"B", b"T"])
        file["obs"] = np.array([(b"a", 1, 0.5), (b"b", 0, 1.5)], [("index", "S1"), ("kind", "i1"), ("share", "f4")])
    obs = te.read("old.h5ad", labels=True, engine=engine).annotations["obs"]
    assert obs.to_dict() == {"kind": {"a": "T", "b": "B"}, "share": {"a": 0.5, "b": 1.5}}


def write_10x(folder, version, prefix=""):
    folder.mkdir(exist_ok=True)
    scipy.io.mmwrite(folder / f"{prefix}matrix.mtx", scipy.sparse.coo_array(COUNTS.T))
    genes = [f"E{i}\t{name}" + "\tGene Expression" * (version == 3) for i, name in enumerate(["NA", "007", "NA"])]
    for name, lines in (("barcodes", "abcd"), ("features" if version == 3 else "genes", genes)):
        (folder / f"{prefix}{name}.tsv.gz").write_bytes(gzip.compress("\r\n".join([*lines, "", ""]).encode()))


@pytest.mark.parametrize("version", [2, 3])
def test_10x(engine, tmp_path, version):
    write_10x(tmp_path / "sample", version)
    matrix = scipy.sparse.csr_array(COUNTS)
    with h5py.File("sample.h5", "w") as file:
        lists = {"barcodes": list("abcd"), "gene_names": ["NA", "007", "NA"], "genes": ["E0", "E1", "E2"]}
        if version == 3:
            lists |= {"features/name": lists.pop("gene_names"), "features/id": lists.pop("genes")}
            lists["features/feature_type"] = ["Gene Expression"] * 3
        group = file.create_group("matrix" if version == 3 else "hg19")
        group.update({name: np.array(items, "S") for name, items in lists.items()})
        group.update({"data": matrix.data, "indices": matrix.indices, "indptr": matrix.indptr, "shape": [3, 4]})
    var = pd.DataFrame({"gene_ids": ["E0", "E1", "E2"], "feature_types": "Gene Expression"}, ["NA", "007", "NA"])
    for path in ("sample", "sample.h5"):
        t = te.read(path, labels=True, engine=engine)
        assert np.array_equal(t.todense(), COUNTS) and np.array_equal(te.read(path, engine=engine).todense(), COUNTS)
        pd.testing.assert_frame_equal(t.annotations["var"], var.iloc[:, : version - 1])
        assert t.labels["obs"].tolist() == list("abcd") and t.sel(var="NA").shape == (4, 2)
        by_id = te.read(path, labels=True, var_names="gene_ids", engine=engine)
        assert by_id.annotations["var"].gene_symbols.to_dict() == {"E0": "NA", "E1": "007", "E2": "NA"}
    assert te.read("sample/matrix.mtx", labels=True, engine=engine).dims == ("var", "obs")


def test_several_10x_samples_in_a_folder(engine, tmp_path):
    for prefix in ("p1_", "p11_"):
        write_10x(tmp_path / "geo", 3, prefix)
    with pytest.raises(te.FormatError, match="p1_matrix.*key="):
        te.read("geo", labels=True, engine=engine)
    assert te.read("geo", key="p1", engine=engine).shape == te.read("geo/p1_matrix.mtx", format="10x").shape == (4, 3)
    (tmp_path / "geo/p1_barcodes.tsv.gz").write_bytes(gzip.compress(b"a\n"))
    with pytest.raises(te.FormatError, match="barcodes.tsv.gz has 1"):
        te.read("geo", key="p1", labels=True, engine=engine)


@pytest.mark.parametrize("name", ["10x_v1", "10x_v3"])
def test_real_10x_folders(engine, samples, name):
    folder = samples / "mtx" / name
    t = te.read(folder, labels=True, engine=engine)
    genes = pd.read_csv(next(folder.glob("[gf]e*")), sep="\t", header=None)
    assert np.array_equal(t.todense(), scipy.io.mmread(next(folder.glob("matrix*"))).toarray().T)
    assert t.annotations["var"].reset_index().iloc[:, :2].values.tolist() == genes[[1, 0]].values.tolist()


def test_dense_tables(tiny, tmp_path):
    names = ['a "b", c', "007", "\N{MINUS SIGN}x", "#4", *(f"g{number}" for number in range(300))]
    frame = pd.DataFrame(np.arange(608).reshape(-1, 2) % 3, pd.Index(names, name="gene"), ["s 1", "é"])
    frame.to_csv("t.csv")
    t = te.read("t.csv", format="dense", labels=True, columns=["é"], engine=te.Engine(memory="16MiB"))
    assert_like(t, xr.DataArray(frame[["é"]].rename_axis(columns="column")))
    (tmp_path / "two.tsv").write_text("id\tsymbol\tA\tB\nE1\tCD4\t1\t0\n\nE2\tCD8A\t0\t2\n")
    assert te.read("two.tsv", format="dense", labels=True).annotations["id"].symbol.to_dict() == {
        "E1": "CD4",
        "E2": "CD8A",
    }
    (tmp_path / "r.txt").write_text('"A" "B"\n"x y" 1 0\n"z" 0 2\n')
    assert te.read("r.txt", format="dense", labels=True).sel(row="x y", column="A") == 1
    with pytest.raises(te.FormatError, match="Leave shape= out"):
        te.read("r.txt", format="dense", labels=True, shape=(3, 2))


def test_libsvm_targets(engine, tmp_path):
    dump_svmlight_file(COUNTS, [1, -1, 0.5, 2], "t.svm", zero_based=False, query_id=[7, 7, 8, 9], comment="note")
    t = te.read("t.svm", labels=True, engine=engine)
    assert t.annotations["sample"].to_dict("list") == {"target": [1, -1, 0.5, 2], "qid": [7, 7, 8, 9]}
    (tmp_path / "many.svm").write_text("1,3 1:2\n\n 2:1 # none\n+1\n")
    assert te.read("many.svm", labels=True).annotations["sample"].target.fillna("").tolist() == ["1,3", "", "+1"]


def test_frostt_maps_and_headers(engine, tmp_path):
    (tmp_path / "mail.tns").write_text("1 2 1 5\n2 1 1 3\n")
    (tmp_path / "mode-1-senders.map").write_text("ann lee\n\n007\n")
    (tmp_path / "mail-mode2.map.gz").write_bytes(gzip.compress(b"x\ny"))
    (tmp_path / "other-mode3.map").write_text("not ours\n")
    t = te.read("mail.tns", labels=True, engine=engine)
    assert (t.dims, t.shape) == (("senders", "mode_2", "dim_2"), (3, 2, 1))
    assert t.labels["senders"].tolist() == ["ann lee", "", "007"] and t.sel(senders="ann lee", mode_2="y").sum() == 5
    (tmp_path / "mode-1-senders.map").write_text("ann\n")
    with pytest.raises(te.FormatError, match="has 1 lines, but mode 1"):
        te.read("mail.tns", labels=True, engine=engine)
    (tmp_path / "t.csv").write_text("user,item,rating\n0,1,5\n")
    assert te.read("t.csv", labels=True, engine=engine).dims == ("user", "item")


def test_a_data_array_keeps_its_labels(engine):
    array = CUBE.assign_coords(age=("user", [3, 4, 5]), odd=("item", np.array([{}, 1, 2, 3], object)))
    with pytest.warns(UserWarning, match="'odd' is left out"):
        t = te.asarray(array, engine=engine)
    assert_like(t, CUBE)
    assert_like(again := te.asarray(t.to_xarray().isel(item=[1, 0]), store="t"), CUBE[:, [1, 0]])
    assert again.annotations["user"].age.tolist() == [3, 4, 5]
    assert_like(te.asarray(stacked := CUBE.stack(pair=["user", "item"])), stacked)


def test_the_loader_batches_annotations(engine):
    t = te.asarray(cells(), engine=engine)
    loader = te.JointLoader([t], outputs=["category", "plain é", "n", "nullable"], batch_size=4, seed=0)
    (batch,) = loader
    kinds, texts, numbers, gaps = (each[batch.rows.argsort()].tolist() for each in batch.outputs)
    assert (kinds, texts, numbers, gaps[::2]) == ([0, -1, 2, 0], [0, 1, 2, 3], [3, 1, 1, 3], [3, 1])
    assert {name: list(index) for name, index in loader.categories.items()} == {
        "category": ["lo", "mid", "hi"],
        "plain é": list("wxyz"),
    }
    with pytest.raises(KeyError, match="no annotation 'kind'"):
        te.JointLoader([t], outputs=["kind"], batch_size=4)


@pytest.mark.parametrize("fault", [None, "order", "repeat"])
def test_csr_is_sorted_only_if_it_has_to_be(tiny, monkeypatch, fault):
    """The fault lies where one task's entries end and the next one's start."""
    monkeypatch.setattr(writing, "_PART_ENTRIES", (100, 100))
    monkeypatch.setattr(as_given, "_WORTH_OPENING", 100)
    indices, phases = np.arange(300), set()
    indices[99:101] = {None: [99, 100], "order": [100, 99], "repeat": [99, 99]}[fault]
    matrix = scipy.sparse.csr_array((np.arange(300.0), indices, [0, 0, 300]), (2, 300))
    tiny._progress = lambda phase, done, total: phases.add(phase)
    assert np.array_equal(te.asarray(matrix, engine=tiny).todense(), matrix.toarray())
    assert ("sort" in phases) == bool(fault)
