"""Tables of cells."""

import csv
import gzip

import numpy as np
import pandas as pd
import pytest

import tensor_engine as te
from tests.formats.entries import described, saved
from tests.support import assert_same

R = [[0, 0, 5], [3, 4, 0]]
NAMED = pd.DataFrame(R, ["g1", "g2"], ["c1", "c2", "c3"])
SAVED_AS = {
    "bare": "0,0,5\n3,4,0\n",
    "spaces and comments": "# a b c\n 0  0 5\n\n 3  4 0 # end\n",
    "long delimiter": "0::0::5\n3::4::0\n",
    "both names": NAMED.to_csv(),
    "column names": NAMED.to_csv(index=False),
    "row names": NAMED.to_csv(header=False),
    "corner": NAMED.to_csv(index_label="gene", sep="\t"),
    "no corner": NAMED.to_csv(index_label=False),
    "quoted": NAMED.to_csv(quoting=csv.QUOTE_ALL),
    "numbered": pd.DataFrame(R).to_csv(),
    "numbered rows": NAMED.reset_index(drop=True).to_csv(),
    "numbered columns": NAMED.set_axis([1, 2, 3], axis=1).to_csv(index_label="gene"),
    "genes": pd.DataFrame(R, columns=["TP53", "CD4", "ACTB"]).to_csv(),
    "biom": "# Constructed from biom file\n#OTU ID\ts1\ts2\ts3\n101\t0\t0\t5\n102\t3\t4\t0\n",
    "gct": "#1.2\n2\t3\nName\tNote\ta\tb\tc\ng1\tx\t0\t0\t5\ng2\ty\t3\t4\t0\n",
    "ids": NAMED.set_axis([7157, 672]).to_csv(index_label="gene_id"),
    "pivot table": "user,10,20,35\n7,0,0,5\n9,3,4,0\n",
    "write.table": '"V1" "V2" "V3"\n"1" 0 0 5\n"2" 3 4 0\n',
    "write.table of numbered columns": '"1" "2" "3"\n"Mazda RX4" 0 0 5\n"Fiat 128" 3 4 0\n',
    "write.table with no quotes": "V1 V2 V3\n1 0 0 5\n2 3 4 0\n",
    "write.csv2": '"";"V1";"V2";"V3"\n"1";0;0;5,0\n"2";3;4;0\n',
    "two columns of names": "Name\tDescription\ta\tb\tc\nENSG1\tTP53\t0\t0\t5\nENSG2\t7SK\t3\t4\t0\n",
    "a spreadsheet": "Counts of 2024,,,,\r\n,,,,\r\n" + NAMED.to_csv(lineterminator=",\r\n"),
    "a name like a comment": ",a,b,c\n#1,0,0,5\ng2,3,4,0\n",
    "compressed utf-16": gzip.compress(NAMED.to_csv().encode("utf-16")),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_of_cells_as_people_save_it(tmp_path, way):
    tensor = te.read(saved(tmp_path, "t.csv", SAVED_AS[way]), format="dense")
    assert (tensor.todense().tolist(), tensor.nnz) == (R, 3)


@pytest.mark.parametrize("way", ["both names", "row names", "corner", "no corner", "two columns of names"])
def test_without_the_format_named_rows_are_refused(tmp_path, way):
    with pytest.raises(te.FormatError, match='format="dense"'):
        te.read(saved(tmp_path, "t.csv", SAVED_AS[way]))


@pytest.mark.parametrize("way", ["column names", "numbered", "numbered rows", "genes", "write.table"])
def test_without_the_format_numbered_columns_are_refused(tmp_path, way):
    with pytest.raises(te.FormatError, match='format="dense"'):
        te.read(saved(tmp_path, "t.csv", SAVED_AS[way]))


@pytest.mark.filterwarnings("error")
def test_the_last_column_can_be_the_value_after_all(tmp_path):
    for way in "both names", "numbered":
        assert described(te.read(saved(tmp_path, "t.csv", SAVED_AS[way]), value_column=-1))[2][0, 0] == 5


@pytest.mark.parametrize("shape", [(900, 7), (1, 1), (5, 1), (1, 5)])
@pytest.mark.parametrize("name", ["t.txt", "t.txt.gz"])
def test_rows_keep_their_numbers_across_tasks(tmp_path, tiny, shape, name):
    random = np.random.default_rng(0)
    cells = random.normal(size=shape) * (random.random(shape) < 0.3)
    cells[300:600] = cells[-3:] = 0
    np.savetxt(tmp_path / name, cells)
    assert_same(te.read(tmp_path / name, format="dense", engine=tiny).todense(), cells)


def test_wide_rows(tmp_path, engine):
    cells = np.random.default_rng(0).random((4, 30_000))
    pd.DataFrame(cells, list("abcd"), [f"ENSG{i:011}" for i in range(30_000)]).to_csv(path := tmp_path / "t.csv")
    assert_same(te.read(path, format="dense", engine=engine).todense(), cells)
    with pytest.raises(te.FormatError, match='format="dense"'):
        te.read(path)


def test_options(tmp_path):
    path = saved(tmp_path, "t.csv", NAMED.to_csv())
    assert te.read(path, format="dense", columns=["c3", "c1"]).todense().tolist() == [[5, 0], [0, 3]]
    tensor = te.read(path, format="dense", fill_value=5, shape=(2, 4), dtype="int8")
    assert (tensor.todense().tolist(), tensor.nnz, tensor.dtype) == ([[0, 0, 5, 5], [3, 4, 0, 5]], 5, "int8")
    path = saved(tmp_path, "t.csv", pd.DataFrame(R).to_csv(index=False))
    with pytest.raises(te.FormatError, match="line 1.*header=False or header=True"):
        te.read(path, format="dense")
    assert te.read(path, format="dense", header=True).todense().tolist() == R
    assert te.read(path, format="dense", header=False).todense().tolist() == [[0, 1, 2], *R]
    assert te.read(saved(tmp_path, "t.csv", ",a,All\nSum,1,2\n"), format="dense", shape=(1, 2)).sum() == 3
    assert described(te.read(saved(tmp_path, "t.csv", "0,0\n"), format="dense")) == ((1, 2), "int64", {})


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("1,2,3\n4,5\n", {}, "line 2.*2 cells"),
        ("1,2,3\n4,5,6,7\n", {}, "line 2.*4 cells"),
        ("a,b,c\n1,2,3\n4,,6\n", {}, "line 3.*column 1.*missing"),
        ("a,b,c\n1,2,\n4,5,6\n", {}, "line 2.*column 2.*missing"),
        ("1,x,3\n4,5,6\n", {}, "line 1.*'x'"),
        ("1,2\n3,4\nx,6\n", {}, "line 3.*'x'"),
        ("a,b\nc,d\n", {}, "no rows of numbers"),
        ("1,2\n3,4\n", {"shape": (1, 2)}, "shape="),
        ("", {}, "shape="),
        (",a,b\ng,1,2\nTotal,1,2\n", {}, "line 3.*totals.*shape="),
        (",a,b,All\ng,1,2,3\n", {}, "'All'.*totals.*columns="),
    ],
)
def test_a_broken_table(tmp_path, content, options, message):
    with pytest.raises(te.FormatError, match=message):
        te.read(saved(tmp_path, "t.csv", content), format="dense", **options)


def test_the_size_above_word_vectors(tmp_path):
    with pytest.raises(te.FormatError, match="line 1.*skip_rows="):
        te.read(path := saved(tmp_path, "t.vec", "2 3\nthe 0 0 5\ncat 3 4 0\n"), format="dense")
    assert te.read(path, format="dense", skip_rows=1).todense().tolist() == R
