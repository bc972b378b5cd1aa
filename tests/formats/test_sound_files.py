"""A sound file with a part that cannot be read here is never called damaged, and is never replaced unnoticed."""

import json
import re

import h5py
import numpy as np
import pandas as pd
import pytest
import zarr

import tensor_engine as te

#: These are changes to the description of an array in zarr's format 2.
PICKLED = {"dtype": "|O", "filters": [{"id": "pickle", "protocol": 5}], "fill_value": None}
OTHER_CODEC = {"compressor": {"id": "imagecodecs_lz4"}}


@pytest.fixture
def t(engine):
    t = te.asarray(np.eye(3), engine=engine).with_labels({"obs": list("abc"), "var": list("xyz")})
    return t.with_labels(annotations={"obs": pd.DataFrame({"size": [1.0, 2.0, 3.0]})})


def write_zarr(t, path, member, changes, is_consolidated):
    te.write(t, path, format="anndata")
    zarr.open_group(path).require_group("uns").create_array("odd", shape=(3,), dtype="f8")
    if is_consolidated:
        zarr.consolidate_metadata(path)
        whole = json.loads((path / ".zmetadata").read_text())
        whole["metadata"][f"{member}/.zarray"] |= changes
        (path / ".zmetadata").write_text(json.dumps(whole))
    own = path / member / ".zarray"
    own.write_text(json.dumps(json.loads(own.read_text()) | changes))


@pytest.mark.parametrize("is_consolidated", [False, True])
@pytest.mark.parametrize("changes", [PICKLED, OTHER_CODEC], ids=["type", "codec"])
def test_an_odd_member_of_uns_is_left_alone(t, engine, tmp_path, changes, is_consolidated):
    write_zarr(t, path := tmp_path / "a.zarr", "uns/odd", changes, is_consolidated)
    found = te.read(path, labels=True, engine=engine)
    assert np.array_equal(found.todense(), np.eye(3)) and found.labels["obs"].tolist() == list("abc")
    with pytest.warns(UserWarning, match="not carried along: uns"):
        te.write(found, tmp_path / "b.h5ad", carry=path)
    with pytest.raises(FileExistsError, match="uns/odd"):
        te.write(t, path, format="anndata", overwrite=True)


@pytest.mark.parametrize(("changes", "cause"), [(PICKLED, "this type of data"), (OTHER_CODEC, "has this codec")])
def test_an_odd_member_that_is_needed_is_named(t, engine, tmp_path, changes, cause):
    write_zarr(t, path := tmp_path / "a.zarr", "obs/_index", changes, True)
    with pytest.raises(te.FormatError, match=f"a.zarr/obs/_index: .*{cause}"):
        te.read(path, labels=True, engine=engine)
    with pytest.raises(FileExistsError, match="parts that cannot be read here"):
        te.write(t, path, format="anndata", overwrite=True)


COLUMNS = {
    "Latin-1": ({"data": np.array([b"\xe9", b"a", b"b"])}, "obs/size is not a column of UTF-8"),
    "lists": ({"shape": (3,), "dtype": h5py.vlen_dtype("i4")}, "obs/size is not a column"),
    "filter": ({"shape": (3,), "dtype": "f8", "compression": 32123, "allow_unknown_filter": True}, "hdf5plugin"),
}


@pytest.mark.parametrize("name", COLUMNS)
def test_odd_columns_of_hdf5(t, engine, tmp_path, name):
    te.write(t, path := tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        del file["obs/size"]
        if (column := file.create_dataset("obs/size", **COLUMNS[name][0])).chunks:
            column.id.write_direct_chunk((0,), bytes(24))
    with pytest.raises(te.FormatError, match=COLUMNS[name][1]):
        te.read(path, labels=True, engine=engine)
    assert te.read(path, engine=engine).nnz == 3


@pytest.mark.parametrize(("field", "value", "cause"), [(8, 1, "its password"), (10, 9, "Unpack it, or")])
def test_encrypted_and_deflate64_archives(engine, tmp_path, field, value, cause):
    te.write(te.asarray(np.eye(3), engine=engine), path := tmp_path / "a.npz")
    content = bytearray(path.read_bytes())
    for entry in re.finditer(b"PK\x01\x02", bytes(content)):
        content[entry.start() + field] = value
    path.write_bytes(content)
    with pytest.raises(te.FormatError, match=cause):
        te.read(path, engine=engine)
