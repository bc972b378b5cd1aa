"""What scipy, pydata/sparse, anndata, binsparse and pyarrow write."""

import io
import json
import pickle
import shutil
import zipfile

import anndata
import fsspec
import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.sparse
import sparse
import zarr

import tensor_engine as te
from tests.formats.entries import described, saved
from tests.support import assert_same, entries_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::scipy.sparse.SparseEfficiencyWarning")


def cells_of(shape, seed=0):
    """With runs of empty rows."""
    random = np.random.default_rng(seed)
    cells = random.integers(1, 9, shape) * (random.random(shape) < 0.4)
    cells[:3] = cells[10:25] = cells[-2:] = 0
    return cells.astype(np.float32)


@pytest.mark.parametrize("format", ["csr", "csc", "coo", "bsr", "dia"])
@pytest.mark.parametrize("compressed", [True, False])
def test_scipy(tmp_path, tiny, format, compressed):
    cells = cells_of((60, 45))
    matrix = scipy.sparse.bsr_array(cells, blocksize=(4, 3)) if format == "bsr" else scipy.sparse.coo_array(cells)
    scipy.sparse.save_npz(tmp_path / "m.npz", matrix.asformat(format), compressed)
    tensor = te.read(tmp_path / "m.npz", engine=tiny)
    assert_same(tensor.todense(), cells)
    assert tensor.nnz == np.count_nonzero(cells)


@pytest.mark.parametrize("make", [scipy.sparse.coo_array, scipy.sparse.csr_array])
def test_scipy_vectors(tmp_path, make):
    scipy.sparse.save_npz(tmp_path / "m.npz", make(cells := cells_of((40,))))
    assert_same(te.read(tmp_path / "m.npz").todense(), cells)


@pytest.mark.parametrize("order", "CF")
def test_coordinates_in_either_order_and_byte_order(tmp_path, tiny, order):
    cells = cells_of((30, 7, 9))
    coords = np.array(np.nonzero(cells), ">i4", order=order)
    np.savez(tmp_path / "m.npz", coords=coords, data=cells[cells != 0].astype(">f4"), shape=cells.shape, fill_value=0)
    assert_same(te.read(tmp_path / "m.npz", engine=tiny).todense(), cells)


@pytest.mark.parametrize("axes", [(0,), (1, 3), (2,)])
def test_pydata_gcxs(tmp_path, tiny, axes):
    cells = cells_of((30, 4, 5, 3))
    order = [*axes, *(axis for axis in range(4) if axis not in axes)]
    flat = scipy.sparse.csr_array(cells.transpose(order).reshape(np.prod([cells.shape[axis] for axis in axes]), -1))
    array = sparse.GCXS((flat.data + 1, flat.indices, flat.indptr), cells.shape, axes, fill_value=np.float32(1))
    sparse.save_npz(tmp_path / "m.npz", array)
    assert_same(te.read(tmp_path / "m.npz", engine=tiny).todense(), cells + 1)
    with pytest.raises(ValueError, match="fill value is 1"):
        te.read(tmp_path / "m.npz", fill_value=0)


CSR = {"format": b"csr", "shape": (3, 3), "indptr": [0, 1, 1, 2], "indices": [0, 2], "data": [1.0, 2.0]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indptr": [0, 2, 1, 2]}, "indptr"),
        ({"indptr": [1, 1, 1, 2]}, "indptr"),
        ({"indptr": [0, 1, 1, 1]}, "indptr"),
        ({"indptr": [0, 2]}, "indptr"),
        ({"indices": [0, 3]}, "outside"),
        ({"indices": [0, -1]}, "negative"),
        ({"indices": [0.0, 1.5]}, "not integers"),
        ({"data": [1.0]}, "data"),
        ({"data": ["a", "b"]}, "not numbers"),
        ({"shape": (3, -3)}, "shape"),
        ({"shape": (2**62, 3)}, "indptr"),
        ({"format": b"lil"}, "'lil'"),
        ({"data": None}, "no sparse array"),
    ],
)
def test_broken_npz(tmp_path, change, message):
    np.savez(tmp_path / "m.npz", **{name: value for name, value in (CSR | change).items() if value is not None})
    with pytest.raises(te.FormatError, match=message) as raised:
        te.read(tmp_path / "m.npz", store=tmp_path / "out")
    assert "m.npz" in str(raised.value) and not (tmp_path / "out").exists()


@pytest.mark.parametrize("member", ["data", "format", "shape"])
def test_nothing_is_unpickled(tmp_path, monkeypatch, member):
    np.savez(tmp_path / "m.npz", **CSR | {member: np.array(CSR[member], object)})
    for name in "load", "loads":
        monkeypatch.setattr(pickle, name, lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(te.FormatError, match="pickled"):
        te.read(tmp_path / "m.npz")


def test_a_member_that_claims_more_than_it_holds(tmp_path):
    np.savez(tmp_path / "m.npz", **{name: value for name, value in CSR.items() if name != "data"})
    np.lib.format.write_array_header_1_0(
        head := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (10**15,)}
    )
    with zipfile.ZipFile(tmp_path / "m.npz", "a") as archive:
        archive.writestr("data.npy", head.getvalue())
    with pytest.raises(te.FormatError, match="declares the shape"):
        te.read(tmp_path / "m.npz")


def test_a_changed_value_fails_the_checksum(tmp_path):
    values = np.arange(50_000.0)
    scipy.sparse.save_npz(path := tmp_path / "m.npz", scipy.sparse.coo_array(values[None]), compressed=False)
    path.write_bytes(path.read_bytes().replace(values[40_001].tobytes(), bytes(8)))
    with pytest.raises(te.FormatError, match="CRC"):
        te.read(path)


@pytest.mark.parametrize("name", ["a.h5ad", "a.zarr", "a.zip", "folder.zip"])
def test_anndata(tmp_path, engine, name):
    cells, square = cells_of((40, 30)), cells_of((40, 40), 1)
    layers = {"counts": scipy.sparse.csc_matrix(2 * cells), "dense": 3 * cells, "both": cells}
    pairs = {"near": scipy.sparse.csr_matrix(square), "both": square}
    data = anndata.AnnData(scipy.sparse.csr_matrix(cells), layers=layers, obsp=pairs)
    data.write_h5ad(tmp_path / name, compression="gzip") if name == "a.h5ad" else data.write_zarr(tmp_path / "a.zarr")
    if name.endswith(".zip"):
        shutil.make_archive(
            tmp_path / name[:-4], "zip", *([tmp_path / "a.zarr"] if name == "a.zip" else [tmp_path, "a.zarr"])
        )
    for key, expected in {None: cells, "counts": 2 * cells, "layers/dense": 3 * cells, "near": square}.items():
        assert_same(te.read(tmp_path / name, key=key, engine=engine).todense(), expected)
    with pytest.raises(te.FormatError, match="key= from layers/both, obsp/both"):
        te.read(tmp_path / name, key="both")
    with pytest.raises(te.FormatError, match="no matrix 'obs'.*X, layers/both"):
        te.read(tmp_path / name, key="obs")


def test_a_compressed_matrix_is_read_in_many_sections(tmp_path, tiny):
    matrix = scipy.sparse.csc_array(cells_of((120, 90)).T)
    group = zarr.create_group(store := zarr.storage.MemoryStore()).create_group("X")
    group.attrs.update({"h5sparse_format": "csc", "h5sparse_shape": [90, 120]})
    for name in "data", "indices", "indptr":
        group.create_array(name, data=getattr(matrix, name), chunks=(37,))
    assert_same(te.read(store, engine=tiny).todense(), matrix.toarray())


def binsparse_file(folder, format, shape, arrays, declared=None, **more):
    count = more.pop("count", len(arrays["values"]))
    types = {name: np.asarray(array).dtype.name for name, array in arrays.items()} | (declared or {})
    descriptor = {"version": "0.1", "format": format, "shape": shape, "number_of_stored_values": count}
    with h5py.File(folder / "b.h5", "w") as file:
        file.attrs["binsparse"] = json.dumps({"binsparse": {**descriptor, "data_types": types, **more}})
        file.update(arrays)
    return folder / "b.h5"


def level(kind, rank, below=None):
    return {"level_desc": kind, "rank": rank, "level": below or {"level_desc": "element"}}


DOUBLY = {"indices_0": [0, 2], "pointers_to_1": [0, 1, 3], "indices_1": [1, 0, 2], "values": [1, 2, 3]}
LOWER = {"indices_0": [1, 1], "indices_1": [0, 1], "values": [1.0, 2.0, 3.0, 0.0]}
COMPLEX = {"declared": {"values": "complex[float64]"}, "count": 2}


@pytest.mark.parametrize(
    ("format", "arrays", "more", "cells"),
    [
        ("DCSR", DOUBLY, {}, [[0, 1, 0], [0, 0, 0], [2, 0, 3]]),
        ("DCSC", DOUBLY, {}, [[0, 0, 2], [1, 0, 0], [0, 0, 3]]),
        ("COOC", {"indices_0": [2], "indices_1": [0], "values": [5]}, {}, [[0, 0, 5]]),
        ("DMATC", {"values": [1, 0, 3, 4, 5, 6]}, {}, [[1, 3, 5], [0, 4, 6]]),
        ("DVEC", {"values": np.uint8([1, 0])}, {"declared": {"values": "bint8"}}, [True, False]),
        ("CVEC", {"indices_0": [0, 2], "values": [7]}, {"declared": {"values": "iso[int64]"}, "count": 2}, [7, 0, 7]),
        ("CVEC", {"indices_0": [1], "values": [7], "fill_value": [2]}, {"fill": True}, [2, 7]),
        ("COO", LOWER, {**COMPLEX, "structure": "hermitian_lower"}, [[0, 1 - 2j], [1 + 2j, 3]]),
        ("COO", LOWER, {**COMPLEX, "structure": "symmetric_lower"}, [[0, 1 + 2j], [1 + 2j, 3]]),
        (
            "COO",
            {"indices_0": [0], "indices_1": [1], "values": [4]},
            {"structure": "skew_symmetric_upper"},
            [[0, 4], [-4, 0]],
        ),
        (
            "custom",
            {"pointers_to_1": [0, 0, 1], "indices_1": [0], "values": [1, 2, 3]},
            {"custom": {"level": level("dense", 1, level("sparse", 1, level("dense", 1))), "transpose": [2, 0, 1]}},
            [[[0, 1], [0, 2], [0, 3]]],
        ),
    ],
)
def test_binsparse(tmp_path, format, arrays, more, cells):
    assert_same(te.read(binsparse_file(tmp_path, format, np.shape(cells), arrays, **more)).todense(), np.array(cells))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"count": 10**15}, "declares"),
        ({"version": "2.0"}, "2.0"),
        ({"format": "ELL"}, "'ELL'"),
        ({"format": "CVEC"}, "levels"),
        ({"structure": "banded"}, "'banded'"),
        ({"declared": {"values": "int8"}}, "'int8'"),
        ({"fill": True}, "fill_value"),
    ],
)
def test_broken_binsparse(tmp_path, more, message):
    with pytest.raises(te.FormatError, match=message):
        te.read(binsparse_file(tmp_path, **{"format": "DCSR", "shape": (3, 3), "arrays": DOUBLY} | more))


def test_a_damaged_heap_of_strings_does_not_hang(tmp_path):
    data = bytearray((path := binsparse_file(tmp_path, "DCSR", (3, 3), DOUBLY)).read_bytes())
    start = data.index(b"GCOL") + 16
    data[start : start + 16] = bytes(16)
    path.write_bytes(data)
    with pytest.raises(te.FormatError, match="heap"):
        te.read(path)


def test_a_damaged_type_of_string_does_not_crash(tmp_path):
    data = (path := binsparse_file(tmp_path, "DCSR", (3, 3), DOUBLY)).read_bytes()
    string = b"\x19\x01\x01\x00\x10"
    assert data.count(string) == 1
    path.write_bytes(data.replace(string, b"\x19\x09" + string[2:]))
    with pytest.raises(te.FormatError):
        te.read(path)


def test_parquet_in_a_folder(tmp_path):
    first = pd.DataFrame({"I": np.uint8([1, 3]), "j": [2, 2**60], "n": np.int8([5, 6])}, index=[7, 2])
    first.to_parquet(tmp_path / "a.parquet")
    pq.write_table(pa.table({"j": [2], "i": [1.0], "n": [1]}), tmp_path / "b.parquet")
    for path in tmp_path, tmp_path / "*.parquet":
        assert described(te.read(path)) == ((4, 2**60 + 1), "int64", {(1, 2): 6, (3, 2**60): 6})
    assert entries_of(te.read(tmp_path, columns=["n", "i"], value_column="J", index_base=1, shape=(6, 3))) == {
        (0, 0): 2,
        (4, 0): 2,
        (5, 2): 2**60,
    }


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"i": [0, None], "v": [1, 2]}, {}, "Row 1.*missing"),
        ({"i": [0, 1], "v": [1, None]}, {}, "Row 1.*missing"),
        ({"i": ["a"], "v": [1]}, {}, "Row 0.*'a'"),
        ({"i": [-1], "v": [1]}, {}, "Row 0.*-1"),
        ({"i": np.uint8([1, 0]), "v": [1, 2]}, {"index_base": 1, "shape": 999}, "Row 1"),
        ({"i": [0], "v": ["a"]}, {}, "'v'.*not numbers"),
    ],
)
def test_broken_parquet(tmp_path, columns, options, message):
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    with pytest.raises(te.FormatError, match=message):
        te.read(tmp_path / "t.parquet", **options)


def test_dense_arrays_and_stored_tensors(tmp_path):
    np.save(tmp_path / "d.npy", cells := cells_of((30, 4)))
    zarr.create_array(tmp_path / "d.zarr", data=cells)
    te.asarray(cells, store=tmp_path / "t")
    for name in "d.npy", "d.zarr", "t":
        assert_same(te.read(tmp_path / name).todense(), cells)


@pytest.mark.parametrize(("name", "key"), [("d.zarr/heat", None), ("d.zarr", "heat"), ("d.h5", "heat")])
def test_packed_numbers_are_never_read_by_accident(tmp_path, name, key):
    cells = np.ones((2, 2), "int16")
    zarr.create_group(tmp_path / "d.zarr").create_array("heat", data=cells).attrs["scale_factor"] = 0.5
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("heat", data=cells).attrs["scale_factor"] = 0.5
    with pytest.raises(te.FormatError, match=r"heat are packed.*decode=True.*numbers\.$"):
        te.read(tmp_path / name, key=key)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_numbered_parts_are_read_in_their_order(tmp_path, suffix):
    for part in range(12):
        frame = pd.DataFrame({"i": [0], "part": [part]})
        getattr(frame, f"to_{suffix}")(tmp_path / f"part.{part}.{suffix}", index=False)
    assert entries_of(te.read(tmp_path, duplicates="last")) == {(0,): 11}
    assert_same(te.gather(np.arange(12), tmp_path, columns="part").collect(), np.arange(12))


def test_a_column_in_the_names_of_folders_is_not_dropped_silently(tmp_path):
    pd.DataFrame({"day": [0, 1], "i": [2, 2], "n": [3, 4]}).to_parquet(tmp_path, partition_cols=["day"])
    for path in tmp_path, tmp_path / "*/*.parquet":
        with pytest.raises(te.FormatError, match=r"day=0.*columns="):
            te.read(path)
    assert entries_of(te.read(tmp_path, columns="i")) == {(2,): 7}
    assert entries_of(te.read(tmp_path / "day=1")) == {(2,): 4}


def test_hdf5_as_a_source_by_its_path(tmp_path, engine):
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file.create_dataset("a", (10**4, 10**4), "f4", chunks=(1000, 700), fillvalue=3, compression="gzip")
    assert te.gather(tmp_path / "d.h5/a", [[0, 0]], engine=engine).collect().tolist() == [3]
    data = (tmp_path / "d.h5").read_bytes()
    with pytest.raises(te.FormatError, match=r"cut\.h5.*damaged or cut off"):
        te.open_dense(saved(tmp_path, "cut.h5", data[:100]))
    with fsspec.open(url := f"memory://{tmp_path.name}/d.h5", "wb") as remote:
        remote.write(data)
    with pytest.raises(te.FormatError, match="Copy it here"):
        te.open_dense(url)
