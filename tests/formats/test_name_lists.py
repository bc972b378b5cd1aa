"""The lists of names beside a matrix of 10x Genomics, as other programs write them."""

import csv

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse

import tensor_engine as te

BARCODES = [f"AAAC-{number}" for number in range(150)]
GENES = pd.DataFrame({"id": ["E7", "E8", "E9"], "symbol": ["CD4", "5 prime", "a,b"], "type": "Gene Expression"})
COUNTS = np.random.default_rng(0).integers(0, 3, (3, 150))


def write_sample(folder, prefix="", features="features.tsv"):
    scipy.io.mmwrite(folder / f"{prefix}matrix.mtx", scipy.sparse.coo_array(COUNTS))
    (folder / f"{prefix}barcodes.tsv").write_text("\n".join(BARCODES))
    if features:
        GENES.to_csv(folder / features, sep="\t", header=False, index=False)


def as_r(sep, has_header, has_numbers, corner=()):
    def write(frame, path):
        names = ["x"] if frame.shape[1] == 1 else ["V1", "V2", "V3"]
        rows = [[number] * has_numbers + row for number, row in enumerate(frame.values.tolist(), 1)]
        with open(path, "w", newline="") as file:
            csv.writer(file, delimiter=sep, quoting=csv.QUOTE_ALL).writerows([[*corner, *names]] * has_header + rows)

    return write


WRITERS = {
    "quotes": as_r("\t", False, False),
    "quotes and numbers": as_r("\t", False, True),
    "quotes and a header": as_r("\t", True, False),
    "write.table with tabs": as_r("\t", True, True),
    "write.table": as_r(" ", True, True),
    "write.csv": as_r(",", True, True, [""]),
    "pandas": lambda frame, path: frame.to_csv(path, sep="\t"),
    "pandas with commas": lambda frame, path: frame.to_csv(path),
    "pandas without a header": lambda frame, path: frame.to_csv(path, sep="\t", header=False),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_lists_that_were_written_again(tiny, tmp_path, writer):
    write_sample(tmp_path)
    WRITERS[writer](pd.DataFrame(BARCODES), tmp_path / "barcodes.tsv")
    WRITERS[writer](GENES, tmp_path / "features.tsv")
    t = te.read(tmp_path, labels=True, engine=tiny)
    assert t.labels["obs"].tolist() == BARCODES and np.array_equal(t.todense(), COUNTS.T)
    assert t.annotations["var"].reset_index().values.tolist() == GENES[["symbol", "id", "type"]].values.tolist()


@pytest.mark.parametrize("kind", ["", "\tGene Expression", "\tAntibody Capture"])
def test_numbers_can_be_the_ids_of_genes(engine, tmp_path, kind):
    write_sample(tmp_path)
    (tmp_path / "features.tsv").write_text(f'1\tx{kind}\n2\t5" end{kind}\n3\tc{kind}\n')
    found = te.read(tmp_path, labels=True, engine=engine).annotations["var"].gene_ids
    assert found.to_dict() == {"x": "1", '5" end': "2", "c": "3"}


@pytest.mark.parametrize("names", ["x y z", "0 1 2", "V1 V2 V3"])
def test_names_that_look_like_a_header(engine, tmp_path, names):
    write_sample(tmp_path)
    (tmp_path / "features.tsv").write_text(names.replace(" ", "\n"))
    assert te.read(tmp_path, labels=True, engine=engine).labels["var"].tolist() == names.split()


def test_peaks(engine, tmp_path):
    write_sample(tmp_path, features=None)
    (tmp_path / "peaks.bed").write_text("1\t10\t20\n2\t30\t45\n3\t5\t9\n")
    assert te.read(tmp_path, labels=True, engine=engine).labels["var"].tolist() == ["1:10-20", "2:30-45", "3:5-9"]
    (tmp_path / "peaks.bed").write_text("chr1\t10\t20\nchr1\t30\nchrX\t5\t9\n")
    with pytest.raises(te.FormatError, match="peaks.bed.*line 2.*fewer than 3"):
        te.read(tmp_path, labels=True, engine=engine)


@pytest.mark.parametrize("shared", ["features.tsv", "GSE9_genes.tsv.gz"])
def test_samples_share_a_list_of_features(engine, tmp_path, shared):
    write_sample(tmp_path, "GSM1_", None)
    write_sample(tmp_path, "GSM2_", shared)
    write_sample(tmp_path, "GSM3_", None)
    (tmp_path / "GSM3_features.tsv").write_text("a\nb\nc\n")
    for key, names in {"GSM1": GENES.symbol, "GSM2": GENES.symbol, "GSM3": "abc"}.items():
        assert te.read(tmp_path, key=key, labels=True, engine=engine).labels["var"].tolist() == list(names)


def test_a_list_that_may_be_the_wrong_one_is_refused(engine, tmp_path):
    write_sample(tmp_path, "GSM1_", "human_features.tsv")
    (tmp_path / "mouse_features.tsv").write_text("a\nb\nc\n")
    with pytest.raises(te.FormatError, match="human_features.tsv or mouse_features.tsv"):
        te.read(tmp_path, labels=True, engine=engine)
    (tmp_path / "mouse_features.tsv").rename(tmp_path / "GSM1_features.tsv")
    (tmp_path / "human_features.tsv").unlink()
    write_sample(tmp_path, "GSM2_", None)
    with pytest.raises(te.FormatError, match="Copy the right list to GSM2_features.tsv"):
        te.read(tmp_path, key="GSM2", labels=True, engine=engine)
    (tmp_path / "GSM1_barcodes.tsv").write_text("\n".join(["one more", *BARCODES]))
    with pytest.raises(te.FormatError, match="barcodes.tsv has 151"):
        te.read(tmp_path, key="GSM1", labels=True, engine=engine)
