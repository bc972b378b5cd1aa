"""A damaged file gives a tensor or FormatError, and never another exception or a hang."""

from contextlib import suppress

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import tensor_engine as te
from tests.formats.entries import random_tensor
from tests.support import files_under

TOKENS = [*(bytes([byte]) for byte in b'0 9\n\r\t,;."#%-+ex\x00\xff[}'), b"9" * 20, b"nan", b"1e999", b"\xef\xbb\xbf"]
CHANGES = st.lists(
    st.tuples(st.sampled_from(["put", "insert", "delete", "cut", "repeat"]), st.floats(0, 1), st.sampled_from(TOKENS)),
    min_size=1,
    max_size=3,
)
SUFFIXES = """tns sptensor ttx csv mtx txt svm tsv.gz tns.bz2 tns.xz tns.zst
    parquet npz csr.npz binsparse.npz zarr binsparse.zarr h5 h5ad"""
TEXTS = {
    "t.mtx": "%%MatrixMarket matrix array complex hermitian\n2 2\n1 0\n2 1.5\n3 0\n",
    "t.svm": "1 qid:2 3:5\n-1,2 1:3 2:0.5 # note\n1\n",
    "t.txt": '\ufeffTitle\n"i";"j";"v"\r\n1;2;0,5\r\n;;\r\n3;4;7\r\n',
}


def mutated(data, changes):
    for change, where, token in changes:
        at = int(where * len(data))
        ending = {
            "put": token + data[at + len(token) :],
            "insert": token + data[at:],
            "delete": data[at + len(token) :],
            "cut": b"",
            "repeat": data[at // 2 :],
        }
        data = data[:at] + ending[change]
    return data


@pytest.fixture(scope="module", params=SUFFIXES.split())
def valid(request, tmp_path_factory):
    path, tensor = tmp_path_factory.mktemp("valid") / f"t.{request.param}", random_tensor((9, 8), 12)
    if path.name in TEXTS:
        path.write_bytes(TEXTS[path.name].encode())
    elif path.name == "t.csr.npz":
        scipy.sparse.save_npz(path, tensor.to_scipy().tocsr())
    else:
        te.write(tensor, path)
    assert te.read(path).nnz
    return path


@given(changes=CHANGES, choice=st.integers(0, 999))
def test_a_tensor_or_format_error(valid, changes, choice):
    files = [file for file in files_under(valid) if not {"obs", "var"} & set(file.parts)] or [valid]
    file = files[choice % len(files)]
    original = file.read_bytes()
    file.write_bytes(mutated(original, changes))
    try:
        with suppress(te.FormatError):
            tensor = te.read(valid)
            coords, values = tensor.blocks().collect()
            assert len(values) == tensor.nnz and np.all((coords >= 0) & (coords < tensor.shape))
    finally:
        file.write_bytes(original)
