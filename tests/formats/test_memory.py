"""The memory promise for files."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tensor_engine as te
from tensor_engine import cli
from tests.formats.entries import random_tensor
from tests.peaks import printed
from tests.support import random_points

IMPORTS = r"""
    import sys, pyarrow as pa, tensor_engine as te
    from pathlib import Path
"""
READING = r"""
    path, lines = Path(sys.argv[1], "table"), sys.argv[2]
    for nbytes in (10**5, 2 * 10**6):
        path.write_text(lines * (nbytes // len(lines)))
        peak = watch()
        with te.Engine(memory="24MiB", scratch=sys.argv[1], workers=2) as engine:
            te.read(path, engine=engine)
    print(peak())
"""
IRREGULAR = {
    "comments": "1 2 3\n" * 50 + "#\n",
    "padded cells": "1 ,  2, 3,,,,,,,,,,\n1,2,3,,,\n",
    "long lines": "1,2,3\n" * 300 + "1,2,3" + "," * 90_000 + "\n",
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", IRREGULAR)
def test_irregular_text_stays_within_the_budget(tmp_path, kind):
    assert max(printed(IMPORTS + READING, tmp_path, IRREGULAR[kind])) <= 1.1 * 24


ONE_FILE = r"""
    for name in "warm-up", "measured":
        peak = watch()
        with te.Engine(memory=f"{sys.argv[3]}MiB", scratch=sys.argv[1]) as engine:
            te.read(Path(sys.argv[1], name), format=sys.argv[2], engine=engine)
    print(peak())
"""
LINES = {
    "dense": lambda: "g," + ",".join(["0.000000000000000000e+00", "1.234567890123456789e-01"] * 15_000) + "\n",
    "libsvm": lambda: "1 " + " ".join(f"{i}:1" for i in range(1, 30_000)) + "\n",
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("format", LINES)
def test_wide_rows_stay_within_the_budget(tmp_path, format):
    for name, rows in ("warm-up", 12), ("measured", 50):
        (tmp_path / name).write_text(LINES[format]() * rows)
    assert max(printed(IMPORTS + ONE_FILE, tmp_path, format, 16)) <= 1.1 * 16


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_long_row_group_stays_within_the_budget(tmp_path):
    axes = random_points(0, (10**9, 10**9, 10), 2 * 10**6).T
    table = pa.table([*axes, np.random.default_rng(0).random(axes.shape[1])], list("ijkv"))
    for name, rows in ("warm-up", len(table) // 4), ("measured", len(table)):
        pq.write_table(table[:rows], tmp_path / name, row_group_size=rows)
    assert max(printed(IMPORTS + ONE_FILE, tmp_path, "parquet", 20)) <= 1.1 * 20


def test_text_is_not_written_through_arrows_own_allocator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("points.npy", random_points(0, (99, 99), 10_000))
    np.save("source.npy", np.ones((99, 99)))
    tensor, before = random_tensor((999, 999), 10_000) // 0.5, pa.default_memory_pool().total_bytes_allocated()
    te.write(tensor, "t.tns")
    assert cli.run(["join", "source.npy", "points.npy", "-o", "t.csv"]) == 0
    assert pa.default_memory_pool().total_bytes_allocated() - before < 10_000


def test_the_footer_of_parquet_counts(tmp_path, engine):
    pq.write_table(pa.table({name: np.arange(5000) for name in "ijv"}), tmp_path / "t.parquet", row_group_size=1)
    with pytest.raises(te.BudgetError, match="footer of .*5,000 row groups.*fewer"):
        te.read(tmp_path / "t.parquet", engine=engine)


def test_parquet_whose_footer_would_outgrow_the_budget_is_a_folder_of_parts(tmp_path, tiny):
    tensor = random_tensor((99, 99), 3000)
    te.write(tensor, tmp_path / "t.parquet", engine=tiny)
    assert len(list((tmp_path / "t.parquet").iterdir())) > 1
    assert (te.read(tmp_path / "t.parquet").todense() == tensor.todense()).all()


SAMPLING = """
    import numpy as np, xarray as xr
    grid = xr.DataArray(np.ones((99, 99)), {dim: np.linspace(0, 1, 99) for dim in "ab"}, name="value")
    for table in sys.argv[2:]:
        peak = watch()
        with te.Engine(memory="50MiB", scratch=sys.argv[1]) as engine:
            te.sample(grid, table, engine=engine).to_parquet(sys.argv[1] + "/out.parquet", overwrite=True)
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_pages_of_the_columns_that_are_read_count(tmp_path, engine):
    columns, path = np.random.default_rng(0).random((5, 10**6)), tmp_path / "t.parquet"
    pq.write_table(pa.table(list(columns), list("abcde")), path)
    with te.Engine(memory="32MiB") as small, pytest.raises(te.BudgetError, match="a page of each column.*'50MiB'"):
        te.from_table(path, ["a", "b", "c", "d"], "e", engine=small)
    assert te.from_table(path, "a", bins={"a": [0, 1]}, engine=engine).sum() == 10**6
    pq.write_table(pq.read_table(path)[:200_000], warm_up := tmp_path / "warm-up.parquet")
    assert max(printed(IMPORTS + SAMPLING, tmp_path, warm_up, path)) <= 1.1 * 50
