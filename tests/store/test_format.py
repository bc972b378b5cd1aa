"""The format as docs/format.md describes it, and stores that earlier releases wrote."""

import json
import re
import shutil
from datetime import timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tensor_engine as te
from tensor_engine.runtime.job import Job
from tensor_engine.store import manifest as documents
from tensor_engine.store import writing
from tensor_engine.store.manifest import FORMAT
from tensor_engine.store.writing import part_length
from tests.store.model import entries_in_each_order
from tests.support import entries_of, files_under, random_points

#: These must never be written again. A new format gets a new folder.
GOLDEN = Path(__file__).parent
CONTENTS = {
    "layers": (
        (5, 9),
        "int8",
        0,
        {(i, j): 1 for i in range(4) for j in range(4)} | {(0, 0): 100, (1, 1): 7, (4, 8): 3},
    ),
    "wide": ((2**40, 2**40, 3), "complex64", np.nan, {(0, 2**39, 1): 1j, (2**30, 5, 0): 2, (2**40 - 1, 0, 2): -3}),
    "blocks": ((2**20, 2**20), "float32", -1, {(i * 1000, i * i): i / 4 for i in range(300)}),
    "empty": ((0, 3), "bool", True, {}),
}


@pytest.fixture(scope="module")
def read_tensor(request):
    page = (request.config.rootpath / "docs/format.md").read_text()
    code = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0]
    assert set(re.findall(r"^(?:import|from) (\w+)", code, re.MULTILINE)) == {
        "json",
        "pathlib",
        "numcodecs",
        "numpy",
        "zarr",
    }
    exec(code, names := {})
    return names["read_tensor"]


@pytest.mark.parametrize("name", CONTENTS)
@pytest.mark.parametrize("folder", ["format-1", "format-2", "format-3"])
def test_stores_of_each_format(engine, path, read_tensor, folder, name):
    shape, dtype, fill, cells = CONTENTS[name]
    tensor = te.open(shutil.copytree(GOLDEN / folder / name, path), engine=engine)
    te.verify(path, engine=engine)
    assert tensor.dtype == dtype
    for found in ((tensor.shape, tensor.fill_value, entries_of(tensor)), read_tensor(path)):
        np.testing.assert_equal(found, (shape, np.array(fill, dtype)[()], cells))
    grown = tensor.append([shape], [1], shape=np.add(shape, 1))
    assert entries_of(grown) == read_tensor(path)[2] == cells | {shape: 1}
    te.verify(path, engine=engine)
    assert entries_of(te.open(path, version=tensor.version, engine=engine)) == cells


@pytest.mark.parametrize("folder", ["format-1", "format-2", "format-3"])
def test_a_store_of_each_earlier_format_takes_an_order(engine, path, folder):
    tensor = te.open(shutil.copytree(GOLDEN / folder / "layers", path), engine=engine).add_order(1)
    grown = tensor.append([[5, 9]], [1], shape=(6, 10))
    assert entries_in_each_order(grown) == CONTENTS["layers"][3] | {(5, 9): 1}
    assert json.loads((path / f"versions/{grown.version}.json").read_text())["content"]["format"] == 4
    te.vacuum(path, older_than=timedelta(0))
    te.verify(path, engine=engine)


def test_the_orders_of_format_4(engine, path, read_tensor):
    """It was saved with the first order, got a second layer, and was then given the second order."""
    cells = {(i, j, k): i + j + k + 1 for i, j, k in np.ndindex(2, 3, 2)} | {(0, 0, 0): 11, (2, 1, 0): 5}
    tensor = te.open(shutil.copytree(GOLDEN / "format-4/orders", path), engine=engine)
    te.verify(path, engine=engine)
    assert (tensor.orders, entries_in_each_order(tensor)) == (("dim_1", ("dim_2", "dim_1")), cells)
    assert read_tensor(path)[2] == read_tensor(path, order=0)[2] == read_tensor(path, order=1)[2] == cells
    assert entries_in_each_order(tensor.append([[2, 2, 1]], [3])) == cells | {(2, 2, 1): 3}


def test_commit_ids_of_the_first_release(engine, path):
    tensor = te.open(shutil.copytree(GOLDEN / "format-1/layers", path), engine=engine)
    assert {tensor.append([[0, 0]], [1], commit_id=old).version for old in ("0", "69")} == {tensor.version}


def events(rows, engine):
    frame = pd.DataFrame(rows, columns=["time", "user", "n"])
    frame["time"] = pd.to_datetime(frame.time).dt.tz_localize("Asia/Tokyo")
    return te.from_table(frame, ["time", "user"], "n", bins={"time": "1D"}, engine=engine)


@pytest.mark.parametrize("folder", ["format-2", "format-3"])
def test_a_log_of_each_format_takes_every_kind_of_update(engine, path, folder):
    """It was built from bob's 1 on the 1st and cy's 2 on the 2nd, and then got ann's 4 on the 3rd, as "3"."""
    t = te.open(shutil.copytree(GOLDEN / folder / "events", path), engine=engine)
    assert t.todense().tolist() == [[1, 0, 0], [0, 2, 0], [0, 0, 4]]
    assert t.append(events([("2026-01-03", "ann", 4)], engine), commit_id="3").version == t.version == 2
    t = t.append(events([("2026-01-03", "ann", 10), ("2026-01-05", "al", 5)], engine), commit_id="5")
    t = t.append(events([("2026-01-02", "bob", 7)], engine), replace={"time": "2026-01-02"}).delete(user="cy")
    assert t.sel(user=slice("a", "c")).todense().tolist() == [[0, 0, 1], [0, 0, 7], [0, 14, 0], [0, 0, 0], [5, 0, 0]]
    with pytest.raises(ValueError, match="bins of '1D' in Asia/Tokyo"):
        t.append(events([("2026-01-06", "al", 1)], engine).with_labels({"time": [pd.Timestamp("2026-01-06 00:00Z")]}))
    te.vacuum(path, older_than=timedelta(0))
    te.verify(path, engine=engine)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((40, 50), "bool"), ((2**20, 2**20), "float16"), ((2**50,) * 3, "uint64"), ((900,), "c16")]
)
def test_the_documented_reader(tiny, path, read_tensor, shape, dtype):
    points, values = random_points(0, shape, 1200), (np.arange(1200) % 5).astype(dtype)
    tensor = te.from_coords(points, values, shape, store=path, engine=tiny)
    for count, existing in ((200, "sum"), (80, "max"), (30, "keep"), (10, "replace"), (3, "min")):
        tensor = tensor.append(points[-count:], values[:count], existing=existing, shape=np.add(tensor.shape, 1))
    assert len(tensor._snapshot.manifest.layers) == 6
    assert read_tensor(path) == (tensor.shape, 0, entries_of(tensor))
    codecs = re.findall(r'"name":"(\w+)"', "".join(file.read_text() for file in path.rglob("zarr.json")))
    assert set(codecs) == {"regular", "default", "bytes"}


@pytest.mark.parametrize("dtype", ["i1", "u2", "f2", "i4", "f4", "u8", "f8", "c8"])
def test_the_documented_reader_on_long_blocks(engine, path, read_tensor, dtype):
    random = np.random.default_rng(0)
    keys = np.cumsum(random.zipf(1.5, 9000) % 2**30)
    values = np.append(random.zipf(2, 4096) % 100 - 3, random.random(4904) * 100).astype(dtype)
    tensor = te.from_coords(keys, values, 2**44, store=path, engine=engine)
    assert read_tensor(path)[2] == entries_of(tensor)


def test_the_documented_reader_after_a_deletion(engine, path, read_tensor, monkeypatch):
    monkeypatch.setattr(writing, "_PART_ENTRIES", (8, 8))
    tensor = te.asarray(np.arange(1, 61).reshape(10, 6), store=path, engine=engine).delete(
        dim_0=slice(5), keep_labels=True
    )
    te.vacuum(path, older_than=timedelta(0))
    assert read_tensor(path)[2] == entries_of(tensor) and tensor.nnz == 30


def rewrite(file, **members):
    file.write_bytes(documents.dump(json.loads(file.read_text())["content"] | members))


@pytest.mark.parametrize("where", ["zarr.json", "versions/1.json"])
def test_a_newer_format_is_refused(engine, path, where):
    tensor = te.from_coords([0], [1], 2, store=path, engine=engine)
    if where == "zarr.json":
        (path / where).write_text((path / where).read_text().replace(f'"format": {FORMAT}', f'"format": {FORMAT + 1}'))
    else:
        rewrite(path / where, format=FORMAT + 1)
    before = files_under(path)
    for call in (te.open, te.verify, te.vacuum, lambda path: tensor.save(path, overwrite=True)):
        with pytest.raises(te.FormatError, match=f"format {FORMAT + 1}.*Upgrade"):
            call(path)
    assert files_under(path) == before


def test_unknown_members_are_ignored(engine, path):
    te.from_coords([0], [1], 2, store=path, engine=engine)
    rewrite(path / "versions/1.json", note="from a later release")
    assert entries_of(te.open(path, engine=engine)) == {(0,): 1}


@pytest.mark.parametrize("parallel", [1, 16, 4000])
def test_a_billion_entries_take_few_files(engine, parallel):
    with Job(engine) as job:
        job.parallel = parallel
        assert 7 * 10**9 / (part_length(job, 10**9) * 7 / 8) < 2000
