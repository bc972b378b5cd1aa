"""Encodings, delimiters and headers of tables in text, as other tools write them."""

import csv
import gzip

import numpy as np
import pandas as pd
import polars as pl
import pytest

import tensor_engine as te
from tensor_engine.formats.delimited import TextReader
from tensor_engine.formats.entries import Request
from tensor_engine.storage import File
from tensor_engine.tables.text.lines import Text
from tests.formats.entries import described, saved
from tests.support import entries_of

R = [[0, 0, 5], [3, 4, 0]]
ROWS = "0 2 5\n1 0 3\n1 1 4\n"
FRAME = pd.DataFrame({"i": [0, 1, 1], "j": [2, 0, 1], "x": [5, 3, 4]})


def cells(folder, content, name="t.txt", **options):
    return te.read(saved(folder, name, content), **options).todense().tolist()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be", "utf-32", "utf-32-le"])
@pytest.mark.parametrize("name", ["größe", "€uro", "½", "çà"])
def test_a_name_in_each_encoding(tmp_path, encoding, name):
    content = f"i,j,{name},k\n" + ROWS.replace(" ", ",").replace("\n", f",{name}\n")
    for options in {}, {"encoding": encoding}:
        assert cells(tmp_path, content.encode(encoding), columns=[0, 1], value_column=name, **options) == R


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_byte_beyond_ascii_comes_late(tmp_path, encoding):
    content = "0,1\n" * 30_000 + "# café\n1,\xa02\n"
    assert cells(tmp_path, content.encode(encoding)) == [30_000, 2]


@pytest.mark.parametrize("encoding", ["cp932", "gbk", "iso2022_jp", "utf-16-le"])
def test_an_encoding_that_has_to_be_named(tmp_path, encoding):
    content = ("行|列|値|注\n" + ROWS.replace(" ", "|").replace("\n", "|ポ\n")).encode(encoding, "ignore")
    assert cells(tmp_path, content, columns=["行", "列"], value_column=2, encoding=encoding) == R


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("count", [1, 9000])
@pytest.mark.parametrize(
    ("written", "last", "encoding"),
    [
        ("ascii", b"1,2\x81\n", None),
        ("ascii", b"# \x81\n", None),
        ("ascii", b"# \xe9\n", "utf-8"),
        ("utf-16", b"\x00\xd8\n\x00", None),
        ("utf-16", b"1", None),
        ("utf-32", b"\xff\xff\xff\xff", None),
    ],
)
def test_a_byte_that_cannot_be_decoded(tmp_path, pack, count, written, last, encoding):
    with pytest.raises(te.FormatError, match=f"line {count + 1}: .*encoding="):
        cells(tmp_path, pack(("0,1\r\n" * count).encode(written) + last), encoding=encoding)


def test_an_encoding_that_does_not_apply(tmp_path):
    with pytest.raises(ValueError, match="encoding must be"):
        cells(tmp_path, ROWS, encoding="klingon")
    np.save(tmp_path / "a.npy", np.ones(2))
    with pytest.raises(ValueError, match="encoding= has no meaning"):
        te.read(tmp_path / "a.npy", encoding="utf-8")


@pytest.mark.parametrize("delimiter", ["::", " :: ", "||", "|~|", "@@", "\t\t", ", ", "<SEP>", "¦", "->"])
@pytest.mark.parametrize("header", ["", "i j x\n"])
def test_a_delimiter_of_several_characters(tmp_path, tiny, delimiter, header):
    content = (header + ROWS + "# note\n" + "0 0 0\n" * 500).replace(" ", delimiter)
    assert cells(tmp_path, content, delimiter=delimiter, engine=tiny) == R
    if delimiter not in ("<SEP>", "¦", "->"):
        assert cells(tmp_path, content, engine=tiny) == R


@pytest.mark.parametrize(
    "header",
    [
        "# Directed graph: web.txt\n# Nodes: 3 Edges: 2\n# FromNodeId\tToNodeId\n",
        "# FromNodeId ToNodeId\n# Nodes: 3 Edges: 2\n",
        "# Undirected graph: ../ungraph.txt\n# Nodes: 3 Edges: 2\n",
        "% asym unweighted\n% 2 3 3\n",
        "#source,target\n",
        "source\ttarget\n",
        "src\tdst\n",
        "from\tto\n",
    ],
)
@pytest.mark.parametrize("gap", ["\t", " "])
def test_an_edge_list(tmp_path, header, gap):
    path = saved(tmp_path, "g.txt", (header + "0\t2\n2\t1\n0\t2\n").replace("\t", gap))
    with pytest.raises(te.FormatError, match="value_column=False"):
        te.read(path)
    assert described(te.read(path, value_column=False)) == ((3, 3), "int64", {(0, 2): 2, (2, 1): 1})


def test_false_is_not_the_first_column(tmp_path):
    path = saved(tmp_path, "g.csv", "7,2\n")
    assert entries_of(te.read(path, value_column=0)) == {(2,): 7}
    assert described(te.read(path, value_column=False, dtype="float32")) == ((8, 3), "float32", {(7, 2): 1})


def test_konect_with_weights_and_times(tmp_path):
    path = saved(tmp_path, "out.ratings", "% bip weighted\n1 3 5 1700000000\n2 1 3 1700000001\n2 2 4 1700000002\n")
    with pytest.raises(te.FormatError, match=r"columns=\['source', 'target'\], value_column='weight'"):
        te.read(path)
    assert te.read(path, columns=["source", "target"], value_column="weight", index_base=1).todense().tolist() == R


@pytest.mark.parametrize("comment", ["# count per day", "# Sales over time", "# made by node"])
def test_a_sentence_in_a_comment_names_no_columns(tmp_path, comment):
    assert cells(tmp_path, f"{comment}\n{ROWS}") == R


@pytest.mark.parametrize("gap", [" ", "\t", ",", ";"])
@pytest.mark.parametrize("quote", ['"', ""])
@pytest.mark.parametrize("names", [["1", "2", "3"], ["a", "b", "c"], ["Mazda RX4", "a, #b", 'x\\" y'], ["9", "4", "7"]])
def test_a_header_that_leaves_out_the_row_names(tmp_path, gap, quote, names):
    """As R's write.table writes it."""
    names = names if quote else [name.replace(" ", "_").replace(",", "").replace('\\"', "") for name in names]
    lines = [[quote + name + quote for name in "ijx"]]
    lines += [[quote + name + quote, *row.split()] for name, row in zip(names, ROWS.splitlines(), strict=True)]
    content = "".join(gap.join(line) + "\n" for line in lines)
    if names[0] == "9" and not quote:
        with pytest.raises(te.FormatError, match="line 1.*header=True"):
            cells(tmp_path, content)
    else:
        assert cells(tmp_path, content) == cells(tmp_path, content, columns=["i", "j"], value_column="x") == R
    assert cells(tmp_path, content, header=True) == R


@pytest.mark.parametrize("options", [{"index_label": False}, {"quoting": csv.QUOTE_NONNUMERIC}, {"sep": " "}])
@pytest.mark.parametrize("index", [range(3), list("abc")])
def test_the_index_of_pandas(tmp_path, options, index):
    assert cells(tmp_path, FRAME.set_axis(index).to_csv(**options)) == R


@pytest.mark.filterwarnings("error")
def test_an_index_that_pandas_has_read_and_written_again(tmp_path):
    FRAME.to_csv(path := tmp_path / "t.csv")
    for index in True, True, False:
        pd.read_csv(path).to_csv(path, index=index)
        assert te.read(path).todense().tolist() == R


def test_an_index_of_several_levels_with_no_names(tmp_path):
    for frame in pd.DataFrame(R).stack(), FRAME.groupby(["i", "j"]).agg({"x": ["sum"]}):
        with pytest.raises(te.FormatError, match=r"columns=\[0, 1\]"):
            cells(tmp_path, frame.to_csv())
        assert cells(tmp_path, frame.to_csv(), columns=[0, 1]) == R
    assert cells(tmp_path, pd.concat([FRAME[:1], FRAME[1:]], keys=[4, 5]).to_csv()) == R


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("header", ["", "u::i::r::t\n"])
@pytest.mark.parametrize("time", ["978300760", "1289241911.72", "1700000000123"])
def test_times_that_no_header_names(tmp_path, header, time):
    content = header + ROWS.replace("\n", f" {time}\n").replace(" ", "::")
    with pytest.raises(te.FormatError, match="Unix times.*value_column="):
        cells(tmp_path, content)
    assert cells(tmp_path, content, columns=[0, 1], value_column=2) == R
    assert cells(tmp_path, content, value_column=-1)[0][2][5] == float(time)
    assert cells(tmp_path, f"i,j,value\n0,0,{time}\n") == [[float(time)]]


def test_a_title_is_no_short_header(tmp_path):
    assert entries_of(te.read(saved(tmp_path, "t.tns", "Diagonal matrix\n1 1 5\n2 2 6\n3 3 7\n")))[2, 2] == 7


def test_columns_are_matched_to_a_sources_dimensions(tmp_path):
    for header in "lon,lat", "# lon,lat":
        text = Text.of(File(str(saved(tmp_path, "t.csv", f"{header}\n2,0\n"))))
        (partition,) = TextReader([text], Request((3, 3), dims=("lat", "lon")), "csv", 2).partitions(9)
        assert [column.tolist() for column in next(partition.read(9))] == [[0], [2]]


@pytest.mark.parametrize("has_header", [True, False])
def test_partition_folders_hold_a_column(tmp_path, has_header):
    for (key,), part in pl.from_pandas(FRAME).group_by("i"):
        (tmp_path / f"i={key}").mkdir()
        part.drop("i").write_csv(tmp_path / f"i={key}" / "part.csv", include_header=has_header)
    with pytest.raises(te.FormatError, match="partitioned.*columns="):
        te.read(tmp_path)
    columns = ["i", "j" if has_header else 0]
    assert te.read(tmp_path, columns=columns, value_column=1).todense().tolist() == R
    assert te.sorted_coords(tmp_path, (2, 3), columns=columns).collect().tolist() == [[0, 2], [1, 0], [1, 1]]
