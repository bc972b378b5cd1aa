import itertools

import anndata
import h5py
import matplotlib.image
import pytest

import tensor_engine as te
from tensor_engine import cli
from tests.formats.entries import assert_same_entries, random_tensor, saved
from tests.support import entries_of


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        assert cli.run(line.split()) == status, capsys.readouterr().err
        return capsys.readouterr()

    return run


def test_a_chain_of_conversions(run):
    tensor = random_tensor((20, 30), 300, store="start")
    names = "start a.tns.gz b.zarr c.mtx d.parquet e.anndata.zarr f.npz g.h5 h.csv end.tensor copy".split()  # noqa: SIM905
    for source, output in itertools.pairwise(names):
        run(f"convert {source} {output} --memory 16MiB")
    for name in "b.zarr", "copy":
        assert_same_entries(te.open(name), tensor)
    assert anndata.read_zarr("e.anndata.zarr").shape == (20, 30)


def test_options_and_progress(run, tmp_path):
    saved(tmp_path, "t.txt", "n\ti\tj\n1,500\t1\t2\n2,500\t1\t2\n")
    flags = r"--columns j,i --value-column n --index-base 1 --shape 3x3 --decimal . --delimiter \t --duplicates max"
    shown = run(f"convert t.txt out {flags} --dtype int16 --fill-value -1 --progress").err
    assert "parse" in shown and "write" in shown
    tensor = te.open("out")
    assert (tensor.shape, tensor.dtype, tensor.fill_value, entries_of(tensor)) == ((3, 3), "int16", -1, {(1, 0): 2500})


@pytest.mark.parametrize("output", ["out", "out.tns"])
def test_transposing_and_overwriting(run, tmp_path, output):
    saved(tmp_path, "t.tns", "1 2 3 4\n")
    run(f"convert t.tns {output}")
    assert "already" in run(f"convert t.tns {output}", 1).err
    run(f"convert t.tns {output} --transpose 2,0,1 --overwrite")
    assert entries_of(te.read(output)) == {(2, 0, 1): 4}


def test_errors_name_flags(run, tmp_path):
    saved(tmp_path, "t.tns", "0 1 2\n")
    assert "with --index-base 0, or for each axis as in --index-base 0,1." in run("convert t.tns out", 1).err
    assert "--to" in run("convert t.tns out.txt", 2).err
    assert [path.name for path in tmp_path.iterdir()] == ["t.tns"]


def test_the_advice_for_a_header_works_as_flags(run, tmp_path):
    saved(tmp_path, "t.csv", "usér::item::timestamp\n0::2::1700000000\n".encode("cp850"))
    advice = "--columns 'usér,item', --no-value-column"
    assert advice in run("convert t.csv out --encoding cp850", 1).err
    run("convert t.csv out --encoding cp850 --delimiter :: --columns usér,item --no-value-column")
    assert entries_of(te.open("out")) == {(0, 2): 1}
    assert "not both" in run("convert t.csv other --value-column 1 --no-value-column", 2).err


def test_formats_that_are_only_read(run, tmp_path):
    saved(tmp_path, "t.csv", ",c1,c2\ng1,0,5\n")
    assert "--from dense" in run("convert t.csv out", 1).err
    run("convert t.csv out --from dense")
    assert entries_of(te.open("out")) == {(0, 1): 5}
    assert "libsvm" in run("convert out x --to libsvm", 2).err
    assert "--to" in run("convert out x.svm", 2).err
    with pytest.raises(ValueError, match="dense format is read but not written"):
        te.write(te.open("out"), "x.csv", format="dense")


def test_text_as_coordinates(run, tmp_path):
    saved(tmp_path, "c.csv", "Title\nrow;col\n2;1\n0;3\n2;1\n")
    assert run("sort c.csv --shape 3,4").out.split() == ["dim_0,dim_1", "0,3", "2,1"]


def test_plot(run, tmp_path):
    te.write(random_tensor((20, 30, 40), 300), "t.tns")
    run("plot t.tns --axes 2,0")
    assert matplotlib.image.imread("t.png").std() > 0
    assert "already" in run("plot t.tns", 1).err
    run("plot t.tns -o t.svg")
    assert "axis 1" in (tmp_path / "t.svg").read_text()
    assert "must end in" in run("plot t.tns -o t.tns --overwrite", 2).err


def test_advice_for_files_that_are_not_one_tensor(run, tmp_path):
    for name in "ab":
        te.write(random_tensor((4, 4), 3), tmp_path / f"{name}.mtx")
    assert "te.concatenate" in run("convert *.mtx out", 1).err
    assert "convert" in run("info a.mtx", 1).err
    with h5py.File(tmp_path / "10x.h5", "w") as file:
        file["matrix/data"] = [1]
    assert "not marked" in run("convert 10x.h5 out --key matrix", 1).err


def test_names_are_kept_and_inputs_are_joined_by_them(run):
    for name, genes in (("day1", ["b", "a"]), ("day2", ["c", "b"])):
        te.write(te.asarray([[1, 2]]).with_labels({"obs": ["AAC"], "var": genes}), f"{name}.h5ad")
    assert "--join inner" in run("convert day1.h5ad day2.h5ad all.tensor", 1).err
    run("convert day1.h5ad day2.h5ad all.tensor --join outer")
    joined = te.open("all.tensor")
    assert joined.todense().tolist() == [[2, 1, 0], [0, 2, 1]]
    assert joined.annotations["obs"].source.tolist() == ["day1", "day2"]
    assert "axis 0          'obs': 2; string labels; annotations 'source'" in run("info all.tensor").out
    assert '{"name": "var", "size": 3, "labels": "string", "annotations": {}}' in run("info all.tensor --json").out
    run("convert day1.h5ad day2.h5ad both.h5ad --join inner --keys x,y")
    assert anndata.read_h5ad("both.h5ad").obs.source.tolist() == ["x", "y"]
    assert "no place for the labels" in run("convert all.tensor t.mtx --transpose var,obs").err
    assert not run("convert all.tensor u.mtx --no-labels").err and te.read("t.mtx").shape == (3, 2)
    assert "--carry needs" in run("convert day1.h5ad t.npz --carry", 2).err


def test_a_table_with_labels(run, tmp_path):
    (tmp_path / "t.csv").write_text(
        "user,time,n\n007,2026-01-01 10:00,2\n,2026-01-02 10:00,3\n007,2026-01-03 09:00,4\n"
    )
    assert "--skipna" in run("convert t.csv t.tensor --dims user,time", 1).err
    run("convert t.csv t.tensor --dims user,time --bins time=1D --value-column n --skipna")
    assert te.open("t.tensor").sel(user="007").todense().tolist() == [2, 0, 4]
    run("convert t.csv t.tensor --dims n --bins n=0,3,10 --overwrite")
    assert te.open("t.tensor").todense().tolist() == [1, 2]
    assert "leave --shape out" in run("convert t.csv u.tensor --dims user --shape 3", 2).err
