"""Each spelling of a table goes through every function and command that reads one, and all give the same answer."""

import gzip
import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import tensor_engine as te
from tensor_engine import cli
from tests.formats.entries import saved
from tests.support import entries_of

ENTRIES = {(0, 1): 1.5, (12, 3): -2500.25, (3, 0): 7.0}
SHAPE = 13, 4
GRID = xr.DataArray(np.arange(52).reshape(SHAPE), {"row": range(13), "col": range(4)}, name="cell")
FRAME = pd.DataFrame([(*cell, value) for cell, value in ENTRIES.items()], columns=["row", "col", "n"])
CLEAN = "row,col,n\n0,1,1.5\n12,3,-2500.25\n3,0,7\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


def with_notes(*notes, first=False):
    rows = zip(CLEAN.split(), ["note", *notes], strict=True)
    return "".join(f"{note},{row}\n" if first else f"{row},{note}\n" for row, note in rows)


def parquet(frame):
    frame.to_parquet(buffer := io.BytesIO())
    return buffer.getvalue()


SPELLINGS = {
    "clean": CLEAN,
    "title": "Sales of 2024, by row and col\n\n" + CLEAN,
    "title with numbers": "Rows,3,\n2024 export,,\n,,\n" + CLEAN,
    "comment": "# made on Monday, by hand\n" + CLEAN,
    "commented header": "# " + CLEAN,
    "comments between rows": CLEAN.replace("\n", "\n# 1,2,3\n"),
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "decimal commas": SEMICOLONS,
    "quoted decimal commas": 'row,col,n\n0,1,"1,5"\n12,3,"-2500,25"\n3,0,7\n',
    "units": CLEAN.replace("n\n", "n\nid,id,kg\n"),
    "units in brackets": CLEAN.replace("n\n", "n\n,,[kg]\n"),
    "two colons": CLEAN.replace(",", "::"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": "  " + CLEAN.replace(",", "   ").replace("\n", " \n "),
    "bars": CLEAN.replace(",", " | "),
    "padding": CLEAN.replace(",", " ,\t"),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.split()),
    "row names of R": '"row" "col" "n"\n"1" 0 1 1.5\n"2" 12 3 -2500.25\n"3" 3 0 7\n',
    "row numbers of pandas": FRAME.to_csv(),
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "empty last column": CLEAN.replace("\n", ",\n"),
    "letter case": CLEAN.replace("row,col,n", " Row,COL ,N"),
    "other order": FRAME[["n", "col", "row"]].to_csv(index=False),
    "quoted line breaks": with_notes('"a\n4,4,4,b"', '"""c"",\r\n"', '"\n\n# d"'),
    "line break in the header": with_notes("a", "b", "c").replace("note", '"note,\nif any"'),
    "quote in a cell": with_notes('5" pipe', '"two\nlines"', "c"),
    "rows that start with a hash": with_notes("#a", "b", "# of c", first=True) + "# the end, at last, of, it\n",
    "carriage returns": CLEAN.replace("\n", "\r"),
    "both line ends and none at the end": CLEAN.replace("\n", "\r\n").rstrip(),
    "byte-order mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": with_notes("é", "größe", "€").encode("cp1252"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "gzip": gzip.compress(CLEAN.encode()),
    "parquet": parquet(FRAME),
    "parquet with an index": parquet(FRAME.set_index(["col", "row"])),
    "thousands": (SEMICOLONS.replace("2500", "2.500"), {"decimal": ","}),
    "cyrillic": (with_notes("чай", "мёд", "сыр").encode("cp1251"), {"encoding": "cp1251"}),
    "own delimiter": (CLEAN.replace(",", "<>"), {"delimiter": "<>"}),
    "table above the table": ("row,col,n\n9,9,9\n" + CLEAN, {"skip_rows": 2}),
}


def by_label(tensor):
    rows, cols = tensor.labels["row"], tensor.labels["col"]
    return {(rows[i], cols[j]): value for (i, j), value in entries_of(tensor).items()}


def command(line, options):
    flags = [part for name, value in options.items() for part in (f"--{name.replace('_', '-')}", str(value))]
    assert cli.run([*line.split(), *flags]) == 0


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_answer(tmp_path, monkeypatch, engine, spelling):
    monkeypatch.chdir(tmp_path)
    content, options = found if isinstance(found := SPELLINGS[spelling], tuple) else (found, {})
    path, points, cells = saved(tmp_path, "t", content), sorted(map(list, ENTRIES)), [1, 51, 12]
    picked = {"columns": ["row", "col"], "engine": engine, **options}

    assert entries_of(te.read(path, value_column="n", **picked)) == ENTRIES
    assert entries_of(te.from_coords(path, "n", SHAPE, **picked)) == ENTRIES
    assert te.sorted_coords(path, SHAPE, **picked).collect().tolist() == points
    assert te.gather(GRID.values, path, **picked).collect().tolist() == cells
    assert by_label(te.from_table(path, ["row", "col"], "n", engine=engine, **options)) == ENTRIES
    assert te.sample(GRID, path, engine=engine, **options).collect()["cell"].to_pylist() == cells

    GRID.to_netcdf("grid.nc")
    command("convert t a --columns row,col --value-column n", options)
    command("convert t b --dims row,col --value-column n", options)
    command("sort t --columns row,col --shape 13,4 -o c.csv", options)
    command("sample grid.nc t -o d.parquet", options)
    assert entries_of(te.open("a")) == by_label(te.open("b")) == ENTRIES
    assert pd.read_csv("c.csv").to_numpy().tolist() == points
    assert pd.read_parquet("d.parquet")["cell"].tolist() == cells


def readers(path, engine):
    picked = {"columns": ["row", "col"], "engine": engine}
    yield lambda: te.read(path, value_column="n", **picked)
    yield lambda: te.from_coords(path, "n", SHAPE, **picked)
    yield lambda: te.from_table(path, ["row", "col"], "n", engine=engine)
    yield lambda: te.sample(GRID.expand_dims(n=[1.0]), path, engine=engine).collect()


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ("1,2,x,a", "'n'.*'x'"),
        ("1,2,,a", "'n'.*missing|n is missing"),
        ("1,2", "'1,2' has 2 cells"),
        ('1,2,1,"a\n1,2,1,b', "never closed"),
        ('1,2,"1,234",a', "decimal="),
    ],
)
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_an_error_gives_the_line_as_an_editor_counts_it(tmp_path, tiny, last, message, end):
    content = "Title\n\nrow,col,n,note\n" + '1,2,1,"two\nlines"\n\n' * 100 + last + "\n"
    for read in readers(saved(tmp_path, "t.csv", content.replace("\n", end)), tiny):
        with pytest.raises(ValueError, match=f"t.csv, line 304: .*({message})"):
            read()


@pytest.mark.parametrize("content", [pl.DataFrame({"row": [0, None, 2]}).write_csv(), 'row\r\n0\r\n""\r\n2\r\n\r\n'])
def test_a_blank_line_under_a_single_name_is_a_missing_cell(tmp_path, engine, content):
    path = saved(tmp_path, "t.csv", content)
    assert te.sample(GRID[:, 1], path, outside="fill", engine=engine).collect()["cell"].to_pylist() == [1, None, 9]
    for read in lambda: te.from_table(path, "row"), lambda: te.gather(np.arange(3), path).collect():
        with pytest.raises(ValueError, match="line 3: .*missing"):
            read()
    for content in "row\n0\n2\n\n\n", "row\r\r\n0\r\r\n2\r\r\n":
        path = saved(tmp_path, "t.csv", content)
        assert te.from_table(path, "row").labels["row"].tolist() == [0, 2]
        assert te.gather(np.arange(3), path).collect().tolist() == [0, 2]


def test_options_that_do_not_apply(tmp_path):
    with pytest.raises(TypeError, match="no option sep=.*delimiter="):
        te.from_table(FRAME, "row", sep=";")
    with pytest.raises(ValueError, match="decimal= has no meaning for a table in memory"):
        te.from_table(FRAME, "row", decimal=",")
    for read in te.from_table, lambda path, _, **options: te.sorted_coords(path, 13, columns="row", **options):
        with pytest.raises(ValueError, match="header= has no meaning for Parquet"):
            read(saved(tmp_path, "t.parquet", parquet(FRAME)), "row", header=True)
