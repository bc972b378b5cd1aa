"""Tables in text, as people save them and as they break."""

import gzip
import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.formats.text import spool
from tensor_engine.tables.text import lines as text_lines
from tensor_engine.tables.text import parser
from tests.formats.entries import COMPRESS, assert_same_entries, described, random_tensor, saved
from tests.support import assert_same, distinct, entries_of, files_under, random_points

CLEAN = "i,j,value\n0,1,1.5\n1200,3,-2500.25\n3,0,7\n"
ROWS = CLEAN.partition("\n")[2]
EXPECTED = (1201, 4), "float64", {(0, 1): 1.5, (3, 0): 7.0, (1200, 3): -2500.25}
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "clean": CLEAN,
    "no header": ROWS,
    "byte-order mark": "\ufeff" + CLEAN,
    "byte-order mark and no header": "\ufeff" + ROWS,
    **{name: CLEAN.encode(name) for name in ("utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "latin-1": ("größe" + CLEAN + "# é\n").encode("latin-1"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "separator rows": CLEAN.replace("\n", "\n,,\n"),
    "comments": "# one, 2, 3\n" + CLEAN.replace("\n", "\n% 1,2,3\n  # note\n"),
    "title": "Sales of 2024\n\n" + CLEAN,
    "title with numbers": "Rows,3,\n2024 export,,\n,,\n" + CLEAN,
    "title and no header": "Sales, north\n" + ROWS,
    "units": CLEAN.replace("value\n", "value\nid,id,kg\n"),
    "padded": CLEAN.replace(",", " ,\t"),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.split()),
    "tabs": CLEAN.replace(",", "\t"),
    "tabs, then spaces": CLEAN.replace(",", "\t", 6).replace(",", " "),
    "spaces": "  " + CLEAN.replace(",", "   ").replace("\n", " \n "),
    "pipes": CLEAN.replace(",", "|"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "semicolons": SEMICOLONS,
    "tabs and decimal commas": SEMICOLONS.replace(";", "\t"),
    "quoted decimal commas": 'i,j,v\n0,1,"1,5"\n1200,3,"-2500,25"\n3,0,7\n',
    "empty last column": CLEAN.replace("\n", ",\n"),
    "empty first column": "".join(f",{line}\n" for line in ROWS.split()),
    "float coordinates": "0.0,1e0,1.5\n1.2e+03,3.0,-2500.25\n+3,0.000000000000000000e+00,7\n",
    "signs and exponents": "0,1,+15e-1\n1200,3,\u22122.50025D+03\n3,0,7.\n",
    "pandas": ",i,j,value\n0,0,1,1.5\n1,1200,3,-2500.25\n2,3,0,7\n",
    **{name: compress(CLEAN.encode()) for name, compress in COMPRESS.items()},
    **{f"{name} in two streams": pack(b"0,1,1.5\n12") + pack(ROWS[10:].encode()) for name, pack in COMPRESS.items()},
    "compressed utf-16": gzip.compress(CLEAN.encode("utf-16")),
}


@pytest.mark.parametrize("way", SAVED_AS)
def test_a_table_as_people_save_it(tmp_path, way):
    assert described(te.read(saved(tmp_path, "T.CSV", SAVED_AS[way]))) == EXPECTED


@pytest.mark.parametrize(
    ("content", "options", "shape", "entries"),
    [
        ("1 1 1 2\n1 1 1 2\n", {}, (1, 1, 1), {(0, 0, 0): 4}),
        ("1 1 1 5", {"shape": (3, 3, 3)}, (3, 3, 3), {(0, 0, 0): 5}),
        ("736 2 1\n", {}, (736, 2), {(735, 1): 1}),
        ("0 0 1\n2 1 3\n", {}, (3, 2), {(0, 0): 1, (2, 1): 3}),
        ("0 5 1\n", {}, (1, 6), {(0, 5): 1}),
        ("0 1 1\n", {"shape": (2, 2)}, (2, 2), {(0, 1): 1}),
        ("0 1 1\n", {"index_base": (0, 1)}, (1, 1), {(0, 0): 1}),
        ("1 1 1\n", {"index_base": 0}, (2, 2), {(1, 1): 1}),
        ("# note\n1\t2  3 # why\n", {}, (1, 2), {(0, 1): 3}),
        ("1 4\n1 5\n", {"duplicates": "first"}, (1,), {(0,): 4}),
        ("1 0.5\n1 0.5\n", {"duplicates": "count", "dtype": "int8"}, (1,), {(0,): 2}),
        ("# nothing\n", {"shape": (2, 2)}, (2, 2), {}),
        ("sptensor\n2\n3 4\n1\n1 1 7\n", {"format": "tns"}, (3, 4), {(0, 0): 7}),
        ("SPTENSOR indices-start-at-zero\n2\n3 4\n1\n1 1 7\n", {}, (3, 4), {(1, 1): 7}),
        ("sptensor\n2\n3 4\n1\n0 1 7\n", {}, (3, 4), {(0, 1): 7}),
        ("sptensor\n2\n3 4\n0\n", {}, (3, 4), {}),
    ],
)
def test_the_first_index_and_the_shape(tmp_path, content, options, shape, entries):
    tensor = te.read(saved(tmp_path, "t.tns", content), **options)
    assert (tensor.shape, entries_of(tensor)) == (shape, entries)


@pytest.mark.parametrize(
    ("cells", "options", "dtype", "values"),
    [
        (["9007199254740993", "+2"], {}, "int64", [2**53 + 1, 2]),
        (["-9223372036854775808", "1"], {}, "int64", [-(2**63), 1]),
        (["18446744073709551615", "1"], {}, "uint64", [2**64 - 1, 1]),
        (["1", "2.0"], {}, "float64", [1, 2]),
        (["1", "1e3"], {}, "float64", [1, 1000]),
        (["1" + "0" * 30, "-inf"], {}, "float64", [1e30, -np.inf]),
        (["1" + "0" * 30], {"dtype": "float64"}, "float64", [1e30]),
        (
            ["9007199254740993.0", "1e3", "9.007199254740995e15"],
            {"dtype": "int64"},
            "int64",
            [2**53 + 1, 1000, 2**53 + 3],
        ),
        (["1,234.5", "2,000"], {"decimal": "."}, "float64", [1234.5, 2000]),
        (["1.234,5", "1 000", "2,000"], {"decimal": ","}, "float64", [1234.5, 1000, 2]),
        (["1,234", "0,5"], {}, "float64", [1.234, 0.5]),
        (["1", "TRUE", "false"], {}, "int64", [1, 1, 0]),
    ],
)
def test_the_type_of_the_values(tmp_path, cells, options, dtype, values):
    path = saved(tmp_path, "t.tsv", "".join(f"{row}\t{cell}\n" for row, cell in enumerate(cells)))
    assert_same(te.read(path, **options).todense(), np.array(values, dtype))


@pytest.mark.parametrize("index", ["9007199254740993", "9007199254740993.0", "9.007199254740993e15"])
def test_large_coordinates_are_exact(tmp_path, index):
    assert entries_of(te.read(saved(tmp_path, "t.csv", f"{index},1\n"))) == {(2**53 + 1,): 1}


@pytest.mark.parametrize("last", ["0.5", "0,5"])
def test_a_fraction_on_the_last_line(tmp_path, tiny, last):
    lines = [f"{row};{row * 7}" for row in range(3000)] + [f"3000;{last}"]
    tensor = te.read(saved(tmp_path, "t.csv", "\n".join(lines)), engine=tiny)
    assert_same(tensor.todense(), np.append(np.arange(3000) * 7, 0.5))


def test_choosing_columns(tmp_path):
    path = saved(tmp_path, "t.csv", 'Tag, Count ,Row,Col,Note\n#a,5,1,2,"x, ""y"""\n# so\nb,6,3,1,\n')
    expected = {(2, 1): 5, (1, 3): 6}
    assert entries_of(te.read(path, columns=["col", "ROW"], value_column="count")) == expected
    assert entries_of(te.read(path, columns=[3, 2], value_column=1)) == expected
    assert entries_of(te.read(path, columns=["row"], value_column="count", index_base=1)) == {(0,): 5, (2,): 6}
    with pytest.raises(te.FormatError, match="no column 'day'.*'Row'"):
        te.read(path, columns=["day"], value_column="count")
    np.savetxt(path, [[5, 1, 2]], delimiter=",", header="n,i,j")
    assert entries_of(te.read(path, value_column="n")) == {(1, 2): 5}
    with pytest.raises(te.FormatError, match="value_column="):
        te.read(path, columns=[2])


def test_options_settle_what_the_first_lines_cannot(tmp_path):
    pd.DataFrame([[1, 2, 5]]).to_csv(path := tmp_path / "t.csv", index=False)
    with pytest.raises(te.FormatError, match="line 1.*header=False.*skip_rows=1"):
        te.read(path)
    assert entries_of(te.read(path, skip_rows=1)) == {(1, 2): 5}
    assert entries_of(te.read(path, header=False)) == {(0, 1): 2, (1, 2): 5}
    assert entries_of(te.read(saved(tmp_path, "t.csv", "0,1,2\n4,4,4\n"), header=True, value_column=-1)) == {(4, 4): 4}
    assert entries_of(te.read(saved(tmp_path, "t.csv", ",0,1,2\n0,4,4,4\n"), value_column=-1)) == {(4, 4): 4}
    assert entries_of(te.read(saved(tmp_path, "t.csv", "1:2:3\n"), delimiter=":")) == {(1, 2): 3}
    path = saved(tmp_path, "t.tns", "2\n3 3\n1 1 5\n2 2 6\n")
    with pytest.raises(te.FormatError, match="line 1.*skip_rows="):
        te.read(path)
    assert entries_of(te.read(path, skip_rows=2)) == {(0, 0): 5, (1, 1): 6}
    for options in {"index_base": 2}, {"decimal": ";"}, {"delimiter": "ab"}, {"key": "X"}, {"format": "xls"}:
        with pytest.raises(ValueError, match=next(iter(options))):
            te.read(path, **options)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("t.tns", "1 1 2\n0 1 2\n", {"index_base": 1}, "line 2.*index_base=0"),
        ("t.tns", "0 1 2\n1 2 2\n", {}, "disagree.*index_base="),
        ("t.tns", "0 3 2\n", {"shape": (3, 3)}, "disagree.*index_base="),
        ("t.tns", "1 1 2\n\n1 2\n", {}, "line 3.*2 cells"),
        ("t.tns", "1 2\n1 1 2\n2 2 2\n", {}, "line 1.*2 cells"),
        ("t.tns", "1 1 2\n1 1 2\n1 1 2 3\n", {}, "line 3.*4 cells"),
        ("t.tns", "1 1 2\n4 1 2\n", {"shape": (3, 3)}, "line 2.*size 3"),
        ("t.tns", "0 0 2\n3 1 2\n", {"shape": (3, 3)}, "line 2.*size 3"),
        ("t.tns", "1 1 2\n-1 1 2\n", {}, "line 2.*negative"),
        ("t.tns", "1 1 2\n1 1 2\n", {"shape": (3, 3, 3)}, "3 axes"),
        ("t.tns", "", {}, "shape="),
        ("t.tns", "1 1 abc\n", {}, "line 1.*'abc'"),
        ("t.tns", "1 1 2\n" + "1" * 2**19, {}, "line 2.*longer than"),
        ("t.tns", "1 1 2\n" * 9999 + " " * 2**19 + "1 1 2\n", {}, "line 10000.*longer than"),
        ("t.csv", "x1,1,2\n1,1,2\n1,1,2\n", {}, "line 1.*'x1'"),
        ("t.csv", "i,j,v\nNA,NA,NA\n1,1,2\n", {}, "line 2.*'NA'"),
        ("t.csv", "i,j,v\n1,1,2\n#N/A,1,2\n", {}, "line 3.*'#N/A'"),
        ("t.csv", "i,j,v\n1,1,2\n1,1,\n", {}, "line 3.*missing"),
        ("t.csv", "i,j,v\n1,1,\n2,2,\n", {}, "line 2.*missing"),
        ("t.csv", "i,j,v\n1,1\n2,2\n", {}, "line 2.*2 cells"),
        ("t.csv", "i,j,v\n1,1,1,5\n2,2,2,5\n", {}, "line 1.*3 names"),
        ("t.csv", "i,j,v\na,b,c\nd,e,f\n", {}, "no rows of numbers"),
        ("t.csv", "1,1,2\n1.5,1,2\n", {}, "line 2.*whole"),
        ("t.csv", "1,1,2\nnan,1,2\n", {}, "line 2.*whole"),
        ("t.csv", "1,1,2\n0x10,1,2\n", {}, "line 2.*'0x10'"),
        ("t.csv", "1,1,2\n9223372036854775807,1,2\n", {}, "line 2.*outside"),
        ("t.csv", "1,1,2\n1e30,1,2\n", {}, "line 2.*64-bit"),
        ("t.csv", "1,1\n2,99999999999999999999\n", {}, "line 2.*dtype="),
        ("t.csv", "1,1\n2,1.5\n", {"dtype": "int32"}, "line 2.*whole"),
        ("t.csv", "1;1,5\n2;1.25\n", {}, "line 1.*line 2.*decimal="),
        ("t.csv", "1;15\n2;2.500\n", {}, "line 2.*decimal="),
        ("t.csv", "Value,i,j\n5,1,2\n", {}, "'Value'.*value_column="),
        ("t.tns", "2024 sales\n1 2\n2 2\n", {}, "line 1.*skip_rows="),
        ("t.csv", "1;1\n2.000;1\n", {}, "line 2.*decimal="),
        ("t.csv", "1;1.5\n2;1.234,5\n", {}, "line 2.*decimal="),
        ("t.csv", '1,1\n2,"1,234"\n', {}, "line 2.*decimal="),
        ("t.csv", "1\n2\n", {}, "0 columns"),
        ("t.csv", bytes(range(256)), {}, "t.csv"),
        ("t.tsv", "1\t1\t2\n1\t\t2\n", {}, "line 2.*missing"),
        ("t.txt", "sptensor\n2\n3 3\n3\n1 1 1.000000\n2 2 2.000000\n", {}, "line 4.*3 entries.*holds 2"),
        ("t.txt", "sptensor\n2\n3 3\n99999999999999\n1 1 1\n", {}, "line 4.*more than the file can hold"),
        ("t.txt", "sptensor\n3\n3 3\n1\n1 1 1\n", {}, "line 3"),
        ("t.txt", "sptensor\n2\n3 3\n1\n4 1 1\n", {}, "line 5.*size 3"),
        ("t.txt", "sptensor\n2\n", {}, "cut off"),
        ("t.tns", "ktensor\n3\n", {}, "dense.*ktensor"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_broken_file_is_refused_and_nothing_stored(tmp_path, engine, scratch, name, content, options, message):
    with pytest.raises(te.FormatError, match=message) as raised:
        te.read(saved(tmp_path, name, content), store=tmp_path / "out", engine=engine, **options)
    assert name in str(raised.value)
    assert files_under(tmp_path) == [tmp_path / name] and not files_under(scratch)


@pytest.mark.parametrize("codec", COMPRESS)
@pytest.mark.parametrize("lost", [1, 5, 4000])
def test_a_cut_off_archive(tmp_path, codec, lost):
    content = "".join(f"{i} {j} 1\n" for i, j in random_points(0, (10**6, 10**6), 20_000) + 1).encode()
    with pytest.raises(te.FormatError, match=f"t.tns.{codec}.*cut off"):
        te.read(saved(tmp_path, f"t.tns.{codec}", COMPRESS[codec](content)[:-lost]))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_line_of_an_error_far_into_a_file(tmp_path, tiny, end, encoding):
    for number in range(1500, 1508):
        lines = ["1 22 3"] * 2000
        lines[number - 1] = "1 22 x"
        with pytest.raises(te.FormatError, match=f"line {number}:"):
            te.read(saved(tmp_path, "t.tns", end.join(lines).encode(encoding)), engine=tiny)


@given(st.data())
def test_every_way_through_a_chunk_gives_the_same(tmp_path, tiny, data):
    """Each line is spelled in its own way, and the budget makes many chunks and tasks."""
    delimiter = data.draw(st.sampled_from([",", ";", " ", "\t"]))
    end, oddness = data.draw(st.sampled_from(["\n", "\r\n", "\r"])), data.draw(st.sampled_from([0, 0.01, 0.3]))
    random, has_floats = np.random.default_rng(data.draw(st.integers(0, 99))), data.draw(st.booleans())
    points = random_points(1, (50, 2**40), 300)
    values = random.normal(size=300) if has_floats else random.integers(-(2**40), 2**40, 300)
    lines = []
    for point, value in zip(points.tolist(), values.tolist(), strict=True):
        form = random.choice(["{}.0", "+{}", " {} ", "{:.15e}"]) if random.random() < oddness else "{}"
        lines.append(delimiter.join([*map(form.format, point), repr(value)]))
        lines += [random.choice(["", "# 1,2", delimiter * 2])] * (random.random() < oddness)
    tensor = te.read(saved(tmp_path, "t.txt", end.join(lines)), engine=tiny)
    assert described(tensor) == described(te.from_coords(points, values, points.max(axis=0) + 1))


def test_regular_lines_stay_off_the_slow_way(tmp_path, engine, monkeypatch):
    slow, rows = [], parser.TextRows
    monkeypatch.setattr(parser, "TextRows", lambda text, layout: slow.append(len(text)) or rows(text, layout))
    for line in "1 2 3\n", " 1\t 2  0.5 \r\n", "1;2;0,5\n", "1.0 2e0 3\n", '"1","2","0.5",\n', "1::2::0.5\n":
        assert te.read(saved(tmp_path, "t.tns", line * 50_000), engine=engine).nnz == 1
    assert max(slow) <= 2**12


def test_tasks_parse_what_the_driver_decompresses(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "FED_BYTES", (0, 2**12))
    monkeypatch.setattr(parser, "FED_BYTES", (0, 2**12))
    monkeypatch.setattr(parser, "_CHUNK", (2**10, 2**10))
    tensor = random_tensor((90, 80), 3000)
    te.write(tensor, tmp_path / "t.tns.gz")
    assert_same_entries(te.read(tmp_path / "t.tns.gz"), tensor)


def test_a_long_line_is_refused_wherever_it_is(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(text_lines, "LONGEST_LINE", 100)
    with pytest.raises(te.FormatError, match="line 5001.*longer than"):
        te.read(saved(tmp_path, "t.tns", "1 1 1\n" * 5000 + "1" * 50_000 + " 1 1\n"), engine=tiny)


def test_a_table_in_several_files(tmp_path):
    saved(tmp_path, "a.csv", "i,j,v\n0,1,2\n")
    saved(tmp_path, "b.csv.gz", gzip.compress(b"J;I;V\n1;5;0,5\n"))
    saved(tmp_path, "c.csv", "i,j,v\n")
    saved(tmp_path, "_SUCCESS", "")
    for path in tmp_path, tmp_path / "*.csv*":
        assert described(te.read(path)) == ((6, 2), "float64", {(0, 1): 2, (5, 1): 0.5})
    saved(tmp_path, "d.csv", "i,k,v\n0,1,2\n")
    with pytest.raises(te.FormatError, match="d.csv has no column 'j'"):
        te.read(tmp_path)
    saved(tmp_path, "matrix.mtx", "")
    with pytest.raises(te.FormatError, match="several kinds"):
        te.read(tmp_path)


def test_what_is_no_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        te.read(tmp_path / "absent.tns")
    os.mkfifo(tmp_path / "pipe.tns")
    with pytest.raises(te.FormatError, match="pipe"):
        te.read(tmp_path / "pipe.tns")


@pytest.mark.parametrize("name", ["c.csv", "c.tsv.gz"])
def test_text_as_coordinates_of_the_main_job(tmp_path, tiny, name):
    points, dense = random_points(0, (40, 50), 3000), np.arange(2000).reshape(40, 50)
    frame = pd.DataFrame({"who": "a b", "j": points[:, 1], "i": points[:, 0], "n": 2})
    frame.to_csv(path := tmp_path / name, sep="," if name == "c.csv" else "\t")
    options = {"columns": ["i", "j"], "engine": tiny}
    assert_same(te.sorted_coords(path, (40, 50), **options).collect(), distinct(points))
    assert_same(te.gather(dense, path, **options).collect(), dense[tuple(points.T)])
    assert described(te.from_coords(path, "n", (40, 50), **options)) == described(te.from_coords(points, 2, (40, 50)))
    with pytest.raises(te.CoordinateError, match=f"line {(points[:, 0] == 39).argmax() + 2}:.*axis 0.*'39'"):
        te.sorted_coords(path, (39, 50), **options).collect()
    with pytest.raises(te.CoordinateError, match="columns="):
        te.sorted_coords(path, (40, 50))


def test_other_text_as_coordinates(tmp_path):
    assert te.sorted_coords(saved(tmp_path, "t.tns", "2 1 0.5\n1 3 2\n"), (3, 3)).collect().tolist() == [[0, 2], [1, 0]]
    assert te.sorted_coords(saved(tmp_path, "t.txt", "3\n1\n"), 4).collect().tolist() == [[1], [3]]
    assert te.sorted_coords(saved(tmp_path, "t.csv", "i,j\n"), (3, 3)).collect().shape == (0, 2)
    late = saved(tmp_path, "t.csv", "i,v\n" + "0,1\n" * 30_000 + "1,0.5\n")
    assert te.from_coords(late, "v", 2).todense().tolist() == [30_000, 0.5]
    with pytest.raises(te.FormatError, match="te.read"):
        te.sorted_coords(saved(tmp_path, "t.txt", "sptensor\n1\n3\n0\n"), 3)
