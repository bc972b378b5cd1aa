"""Real files, against what their own libraries read."""

import json

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import tensor_engine as te
from tests.support import assert_same, entries_of


def test_frostt(samples):
    expected = json.loads((samples / "expected_stats.json").read_text())
    for path in samples.glob("tns/*/*.tns"):
        facts = expected[str(path.relative_to(samples))]
        tensor = te.read(path, index_base=1 if min(facts["min"]) else facts["min"])
        coords, values = tensor.blocks().collect()
        bases = np.minimum(facts["min"], 1)
        assert (coords.min(axis=0) + bases).tolist() == facts["min"]
        assert (tensor.shape + bases - 1).tolist() == facts["max"]
        assert (len(values), values.sum()) == (facts["unique"], pytest.approx(facts["sum"]))
    with pytest.raises(te.FormatError, match="index_base="):
        te.read(samples / "tns/splatt/small4_zeroidx.tns")


def test_matrix_market(samples):
    expected = json.loads((samples / "expected_stats.json").read_text())
    for path in samples.glob("mtx/**/*.mtx*"):
        cells = te.read(path).todense()
        if "scipy_error" not in expected[str(path.relative_to(samples))]:
            matrix = scipy.io.mmread(path)
            np.testing.assert_array_equal(
                cells, matrix if isinstance(matrix, np.ndarray) else matrix.toarray(), path.name
            )
        else:
            assert cells.real.tolist() == [101, 202, 0, 404]


def test_taco(samples):
    assert entries_of(te.read(samples / "ttx/d567.ttx")) == {(0, 0, 0): 1, (1, 2, 0): 2, (4, 0, 6): 3, (2, 5, 2): 4}
    for name in "d33.ttx", "theta.ttx":
        tensor = te.read(samples / "ttx" / name)
        assert_same(tensor.todense().ravel("F"), np.loadtxt(samples / "ttx" / name, comments="%", usecols=0)[1:])
    with pytest.raises(te.FormatError, match="declares 24 entries, but the file holds 32"):
        te.read(samples / "ttx/d432.ttx")


def test_tensor_toolbox(samples):
    for path in samples.glob("sptensor/*/*"):
        if "sptensor" not in path.name:
            with pytest.raises(te.FormatError, match=f"dense Tensor Toolbox {path.stem}"):
                te.read(path)
            continue
        rows = np.loadtxt(path, skiprows=4)
        points = map(tuple, rows[:, :-1].astype(int) - (path.name == "sptensor.tns"))
        assert entries_of(te.read(path)) == dict(zip(points, rows[:, -1], strict=True))


def test_binary_files(samples):
    afiro = scipy.io.mmread(samples / "mtx/suitesparse/lp_afiro.mtx").toarray()
    small = te.read(samples / "tns/splatt/small4.tns").todense()
    for folder in "scipy_npz", "pydata_npz", "binsparse", "anndata/generated":
        for path in (samples / folder).iterdir():
            cells = afiro if "afiro" in path.name else small + ("plus1" in path.name)
            assert_same(te.read(path).todense(), scipy.sparse.load_npz(path).toarray() if "_py" in path.name else cells)
            if folder.startswith("anndata"):
                assert_same(te.read(path, key="csc").todense(), afiro)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["adata.h5ad", "adata.zarr.zip"])
def test_old_anndata(samples, name):
    import anndata

    data, path = anndata.read_h5ad(samples / "anndata/v0.7.0/adata.h5ad"), samples / "anndata/v0.7.0" / name
    assert_same(te.read(path).todense(), data.X.toarray())
    assert_same(te.read(path, key="layers/array").todense(), data.layers["array"])
    assert_same(te.read(path, key="obsp/sparse").todense(), data.obsp["sparse"].toarray())
    with pytest.raises(te.FormatError, match="no matrix 'X'"):
        te.read(samples / "anndata/v0.11.4" / name)
