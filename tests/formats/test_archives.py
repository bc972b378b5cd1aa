"""Matrices in archives, MATLAB's files, and files that are not read."""

import gzip
import io
import pickle
import tarfile
import zipfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest
import scipy.io
import scipy.sparse

import tensor_engine as te
from tests.formats.entries import COMPRESS, assert_same_entries, random_tensor, saved

R = [[0, 0, 5], [3, 4, 0]]
MATRIX = b"%%MatrixMarket matrix coordinate integer general\n2 3 3\n1 3 5\n2 1 3\n2 2 4\n"
VECTOR = b"%%MatrixMarket matrix array integer general\n2 1\n7\n8\n"


def tarred(members):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return stream.getvalue()


def zipped(members):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return stream.getvalue()


PACKERS = {
    "tar": tarred,
    "zip": zipped,
    **{f"tar.{name}": lambda members, pack=pack: pack(tarred(members)) for name, pack in COMPRESS.items()},
}
HOLDINGS = {
    "SuiteSparse": {"ash/ash_b.mtx": VECTOR, "ash/ash.mtx": MATRIX, "ash/ash_names.txt": b"a\n"},
    "10x": {"./hg19/genes.tsv": b"a\tb\n", "./hg19/._matrix.mtx": b"\0", "./hg19/matrix.mtx.gz": gzip.compress(MATRIX)},
    "a table": {"README": b"Hello", "data": b"i,j,v\n0,2,5\n1,0,3\n1,1,4\n"},
}


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("holding", HOLDINGS)
def test_an_archive_that_holds_one_matrix(tmp_path, suffix, holding):
    assert te.read(saved(tmp_path, f"a.{suffix}", PACKERS[suffix](HOLDINGS[holding]))).todense().tolist() == R


@pytest.mark.parametrize("suffix", ["tar.gz", "zip"])
def test_a_key_picks_a_member(tmp_path, suffix):
    path = saved(tmp_path, f"a.{suffix}", PACKERS[suffix]({"a/a.mtx": MATRIX, "b/b.mtx": VECTOR, "c.csv": b"1,1\n1,x"}))
    with pytest.raises(te.FormatError, match="2 files.*key= from: a/a.mtx, b/b.mtx"):
        te.read(path)
    assert te.read(path, key="a/a.mtx").todense().tolist() == R
    assert te.read(path, key="b.mtx").todense().tolist() == [[7], [8]]
    with pytest.raises(te.FormatError, match=r"\(c.csv\), line 2"):
        te.read(path, key="c.csv")
    with pytest.raises(te.FormatError, match="no single file named 'd'"):
        te.read(path, key="d")


def test_a_large_member_and_a_damaged_archive(tmp_path, tiny):
    te.write(tensor := random_tensor((90, 80), 3000), tmp_path / "m.mtx")
    content = gzip.compress(tarred({"m/m.mtx": (tmp_path / "m.mtx").read_bytes()}))
    assert_same_entries(te.read(saved(tmp_path, "m.tgz", content), engine=tiny), tensor)
    for damaged in content[:-3], content[:9000], content[:-8] + bytes(8):
        with pytest.raises(te.FormatError, match="damaged or cut off"):
            te.read(saved(tmp_path, "m.tgz", damaged))


def matlab_73(path, **variables):
    """As MATLAB lays it out: HDF5 after a user block, with sparse matrices by column and arrays transposed."""
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            if scipy.sparse.issparse(value):
                node = file.create_group(name)
                node.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
                node["jc"] = value.indptr.astype("u8")
                if value.nnz:
                    node["ir"], node["data"] = value.indices.astype("u8"), value.data
            else:
                node = file.create_dataset(name, data=value.T)
            node.attrs["MATLAB_class"] = np.bytes_("double")
            if node.parent.name != "/":
                node.parent.attrs["MATLAB_class"] = np.bytes_("struct")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file, Platform: GLNXA64".ljust(124) + b"\x00\x02IM")
    return path


def test_matlab_73(tmp_path):
    dense, path = np.array(R, float), tmp_path / "m.mat"
    sparse = scipy.sparse.csc_array(dense)
    assert te.read(matlab_73(path, A=dense)).todense().tolist() == R
    assert te.read(matlab_73(path, A=scipy.sparse.csc_array((2, 3)))).todense().tolist() == [[0] * 3] * 2
    assert te.read(matlab_73(path, **{"Problem/A": sparse, "Problem/b": dense[:1]})).todense().tolist() == R
    assert te.read(path, key="Problem.b").todense().tolist() == R[:1]
    with pytest.raises(te.FormatError, match="MATLAB.*2 matrices.*key= from: A, B"):
        te.read(matlab_73(path, A=sparse, B=sparse))


@pytest.mark.parametrize("size", [512, 1024, 2**20])
def test_hdf5_after_a_user_block(tmp_path, size):
    with h5py.File(tmp_path / "data", "w", userblock_size=size) as file:
        file["X"] = R
    assert te.read(tmp_path / "data").todense().tolist() == R


@pytest.mark.parametrize("options", [{"format": "4"}, {}, {"do_compression": True}])
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csc_array])
def test_older_matlab_files_get_advice_that_works(tmp_path, options, form):
    scipy.io.savemat(path := tmp_path / "m.mat", {"A": form(np.array(R, float))}, **options)
    with pytest.raises(te.FormatError, match="MATLAB.*scipy.io.loadmat.*te.asarray"):
        te.read(path)
    assert te.asarray(scipy.io.loadmat(path)["A"]).todense().tolist() == R


def written(write):
    write(stream := io.BytesIO())
    return stream.getvalue()


OTHERS = {
    "m.rds": (gzip.compress(b"X\n\0\0\0\3\0\4\3\1"), "R object.*readRDS"),
    "m.RData": (COMPRESS["xz"](b"RDX3\nX\n\0\0\0\3"), "R workspace"),
    "m.xlsx": (zipped({"[Content_Types].xml": b"", "xl/workbook.xml": b""}), "Excel.*CSV"),
    "m.xls": (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Excel.*CSV"),
    "m.ods": (zipped({"mimetype": b"", "META-INF/manifest.xml": b""}), "OpenDocument"),
    "m.pt": (zipped({"m/data.pkl": b"", "m/version": b"3"}), "PyTorch"),
    "m.pkl": (pickle.dumps(R), "pickle"),
    "m.feather": (written(lambda stream: pyarrow.feather.write_feather(pa.table({"a": [1]}), stream)), "Arrow"),
    "m.npy.gz": (gzip.compress(written(lambda stream: np.save(stream, R))), "npy.*unpack"),
    "m.tar": (tarred({"m.h5": b"\x89HDF\r\n\x1a\n"}), "HDF5.*unpack"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_another_kind_of_file_is_named(tmp_path, name):
    content, message = OTHERS[name]
    with pytest.raises(te.FormatError, match=f"{name}.* is .*{message}"):
        te.read(saved(tmp_path, name, content))


def test_harwell_boeing_is_named(tmp_path):
    scipy.io.hb_write(path := tmp_path / "m.rua", scipy.sparse.csc_array(np.array(R, float)))
    with pytest.raises(te.FormatError, match="Harwell-Boeing.*hb_read"):
        te.read(path)
