import numpy as np
import pytest
import scipy.io
import scipy.sparse

import tensor_engine as te
from tests.formats.entries import described, saved
from tests.support import assert_same


def market(folder, keywords, body):
    return saved(folder, "m.mtx", f"%%MatrixMarket {keywords}\n{body}")


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("dtype", ["int64", "float64", "complex128"])
def test_what_scipy_writes(tmp_path, tiny, form, symmetry, dtype):
    random = np.random.default_rng(0)
    cells = random.integers(-2, 3, (40, 40)) * {"i": 1, "f": 0.1, "c": 0.5 + 1j}[dtype[0]]
    cells = (
        cells + {"general": 0, "symmetric": cells.T, "skew-symmetric": -cells.T, "hermitian": cells.T.conj()}[symmetry]
    )
    scipy.io.mmwrite(tmp_path / "m.mtx", form(cells), symmetry=symmetry)
    tensor = te.read(tmp_path / "m.mtx", engine=tiny)
    assert_same(tensor.todense(), cells)
    assert tensor.nnz == np.count_nonzero(cells)


@pytest.mark.parametrize(
    ("keywords", "body", "dtype", "cells"),
    [
        ("matrix coordinate real general", "1 2 2\n1 1 1.5D+02\n1 2 +1.5", "float64", [[150, 1.5]]),
        ("matrix coordinate real general", "1 1 1\n1 1 3", "float64", [[3]]),
        (
            "matrix coordinate integer general",
            "1 2 2\n1 1 9123456789012345\n1 2 1e3",
            "int64",
            [[9123456789012345, 1000]],
        ),
        ("matrix coordinate unsigned-integer general", "1 1 1\n1 1 3", "uint64", [[3]]),
        ("MATRIX Coordinate Pattern Symmetric", "%\n\n 2 2 2\n% so\n2 1\r\n\n2 2", "float64", [[0, 1], [1, 1]]),
        ("matrix coordinate complex general", "1 1 0\n", "complex128", [[0]]),
        ("vector coordinate integer general", "3 2\n3 1\n3 1\n", "int64", [0, 0, 2]),
        ("vector array real general", "2\n0\n-.82\n", "float64", [0, -0.82]),
        ("tensor array integer general", "2 1 2\n1\n2\n3\n4\n", "int64", [[[1, 3]], [[2, 4]]]),
        ("tensor coordinate integer general", "1 1 2 1\n1 1 2 9\n", "int64", [[[0, 9]]]),
    ],
)
def test_fields_and_objects(tmp_path, keywords, body, dtype, cells):
    assert_same(te.read(market(tmp_path, keywords, body)).todense(), np.array(cells, dtype))


def test_options(tmp_path):
    path = market(tmp_path, "matrix coordinate integer general", "2 2 1\n0 1 5\n")
    assert described(te.read(path, index_base=0, shape=(1, 9), dtype="int8")) == ((1, 9), "int8", {(0, 1): 5})
    path = market(tmp_path, "vector array integer general", "3\n0\n1\n2\n")
    assert described(te.read(path, fill_value=1)) == ((3,), "int64", {(0,): 0, (2,): 2})


@pytest.mark.parametrize(
    ("keywords", "body", "message"),
    [
        ("matrix coordinate real general", "3 3 3\n1 1 1.00000000000000\n", "line 2.*3 entries.*holds 1"),
        ("matrix coordinate real general", "3 3 1\n1 1 1\n2 2 2\n", "line 2.*holds 2"),
        ("matrix coordinate real general", "3 3 1\n0 1 1\n", "line 3.*index_base"),
        ("matrix coordinate real general", "3 3 1\n1 4 1\n", "line 3.*size 3"),
        ("matrix coordinate real general", "3 3 1\n1 1 1 1\n", "line 3.*4 cells"),
        ("matrix coordinate real general", "3 3\n", "line 2"),
        ("matrix coordinate real general", "-3 3 0\n", "line 2"),
        ("matrix coordinate real general", f"{2**63} 3 0\n", "line 2.*shape"),
        ("matrix coordinate real general", "% no size\n", "cut off"),
        ("matrix coordinate integer general", "3 3 1\n1 1 1.5\n", "line 3.*whole"),
        ("matrix coordinate integer skew-symmetric", f"3 3 1\n2 1 {-(2**63)}\n", "negative"),
        ("matrix coordinate real symmetric", "3 4 0\n", "square"),
        ("matrix coordinate quaternion general", "3 3 0\n", "line 1.*'quaternion'"),
        ("matrix array real general", f"{10**9} {10**9}\n1\n", "more than the file can hold"),
        ("matrix array pattern general", "1 1\n", "pattern"),
        ("", "1 1 0\n", "line 1"),
    ],
)
def test_broken_files(tmp_path, keywords, body, message):
    with pytest.raises(te.FormatError, match=message):
        te.read(market(tmp_path, keywords, body))


R = [[0, 0, 5], [3, 4, 0]]
BODY = "2 3 3\n1 3 5\n2 1 3\n2 2 4\n"


@pytest.mark.parametrize(
    "banner",
    [
        "",
        "%%\n%\n",
        "%MatrixMarket matrix coordinate integer general\n",
        "%%MatrixMarket_ matrix coordinate float general\n",
        "%%MatrixMarket\tmatrix\tcoordinate\tdouble\tgeneral%\n",
        "%%MatrixMarket matrix coordinate int asymmetric\n",
        "%%MatrixMarket matrix coordinate unsigned_integer general by an aligner\n",
    ],
)
@pytest.mark.parametrize("gap", [" ", "\t"])
def test_banners_of_aligners_and_older_tools(tmp_path, banner, gap):
    assert te.read(saved(tmp_path, "m.mtx", banner + BODY.replace(" ", gap))).todense().tolist() == R


@pytest.mark.parametrize(
    ("content", "dtype", "cells"),
    [
        ("1 3 1\n1 1 1\n", "int64", [[1, 0, 0]]),
        ("1 2 2\n1 1 1\n1 2 0.5\n", "float64", [[1, 0.5]]),
        ("1 2 1\n1 2\n", "float64", [[0, 1]]),
        ("1 2 1\n1 2 3 4\n", "complex128", [[0, 3 + 4j]]),
        ("2 2\n1\n2\n3\n4\n", "int64", [[1, 3], [2, 4]]),
        ("1 2 0\n", "float64", [[0, 0]]),
    ],
)
def test_without_a_banner_the_lines_tell_the_field(tmp_path, content, dtype, cells):
    assert_same(te.read(saved(tmp_path, "m.mtx", content)).todense(), np.array(cells, dtype))


def test_advice_never_turns_the_size_into_an_entry(tmp_path):
    with pytest.raises(te.FormatError, match="3 entries") as raised:
        te.read(saved(tmp_path, "m.mtx", BODY[:-6]))
    assert "tns" not in str(raised.value)
    with pytest.raises(te.FormatError, match="line 1.*banner.*format='tns'"):
        te.read(path := saved(tmp_path, "m.mtx", BODY[6:]))
    assert te.read(path, format="tns").todense().tolist() == R
    with pytest.raises(te.FormatError, match='format="mtx"'):
        te.read(path := saved(tmp_path, "m.txt", BODY))
    assert te.read(path, format="mtx").todense().tolist() == R
    assert te.read(market(tmp_path, "matrix coordinate real general", BODY), format="tns").todense().tolist() == R


@pytest.mark.parametrize("title", ["rows cols nnz\n", "My matrix\n%%MatrixMarket matrix coordinate real general\n"])
def test_a_title_above_the_size(tmp_path, title):
    with pytest.raises(te.FormatError, match="line 1.*start it with %") as raised:
        te.read(saved(tmp_path, "m.mtx", title + BODY))
    assert "tns" not in str(raised.value)
    assert te.read(saved(tmp_path, "m.mtx", f"%{title}{BODY}")).todense().tolist() == R
    with pytest.raises(te.FormatError, match="size line"):
        te.read(saved(tmp_path, "m.txt", title + BODY))


def test_a_lower_triangle_with_no_banner_may_be_symmetric(tmp_path):
    with pytest.warns(UserWarning, match="symmetric"):
        te.read(saved(tmp_path, "m.mtx", "12 12 12\n" + "".join(f"{i} 1 1\n" for i in range(1, 13))))


def test_fractions_under_a_banner_of_integers(tmp_path):
    path = market(tmp_path, "matrix coordinate integer general", "1 2 1\n1 2 0.5\n")
    with pytest.raises(te.FormatError, match='line 3.*dtype="float64"'):
        te.read(path)
    assert te.read(path, dtype="float64").todense().tolist() == [[0, 0.5]]
