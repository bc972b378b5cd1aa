"""A file that has its matrix by columns is read in that order."""

import json
import os
import pickle
import sys

import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr

import tensor_engine as te
from tensor_engine.errors import UsageError
from tensor_engine.runtime import Job
from tensor_engine.sources.hdf5_source import Hdf5Source
from tensor_engine.tensor import by_columns
from tests.boundaries import check_scan
from tests.peaks import printed
from tests.plan.plans import counting, explained
from tests.runtime.reruns import Runs
from tests.tensor.models import check

MATRIX = scipy.sparse.csc_array(np.random.default_rng(0).poisson(0.4, (70, 50)) * (np.arange(50) % 9 > 0))
CELLS = MATRIX.toarray()


@pytest.fixture(autouse=True)
def small_files_too(monkeypatch):
    monkeypatch.setattr(by_columns, "_FEW_ENTRIES", 1)


def write(path, matrix=MATRIX):
    arrays = {"indptr": matrix.indptr, "indices": matrix.indices, "data": matrix.data}
    attributes = {"encoding-type": "csc_matrix", "shape": list(matrix.shape)}
    if path.suffix == ".npz":
        scipy.sparse.save_npz(path, matrix)
    elif path.suffix == ".zarr":
        group = zarr.open_group(path, mode="w").create_group("X", attributes=attributes)
        for name, array in arrays.items():
            group.create_array(name, data=array)
    elif path.suffix == ".h5ad":
        with h5py.File(path, "w") as file:
            file.create_group("X").attrs.update(attributes)
            for name, array in arrays.items():
                file["X"].create_dataset(name, data=array)
    else:
        with h5py.File(path, "w") as file:
            file["values"], file["indices_1"] = matrix.data, matrix.indices
            if path.stem == "CSC":
                file["pointers_to_1"] = matrix.indptr
            else:
                file["indices_0"] = matrix.tocoo().col
            described = {"version": "0.1", "format": path.stem, "shape": matrix.shape}
            counts = {"number_of_stored_values": matrix.nnz, "data_types": {"values": "int64"}}
            file.attrs["binsparse"] = json.dumps({"binsparse": described | counts})
    return path


@pytest.mark.parametrize("name", ["x.h5ad", "x.zarr", "x.npz", "CSC.h5", "COOC.h5"])
def test_columns_are_read_without_a_sort_and_rows_are_sorted_once(engine, tmp_path, monkeypatch, name):
    sorts, t = counting(monkeypatch, by_columns, "materialize"), te.read(write(tmp_path / name), engine=engine)
    for expression in (lambda t: t[:, 3], lambda t: np.square(t)[:, 4:6], lambda t: t.T, lambda t: t.max(axis=1)):
        assert f"{name}, in its order by columns" in explained(expression(t))
        check(expression(t), expression(CELLS))
    assert (t[5, 3], t.nnz, len(sorts)) == (CELLS[5, 3], MATRIX.nnz, 0)
    assert "first sorted by rows" in explained(t[5])
    for expression in (lambda t: t[5], lambda t: t, lambda t: t @ t.T, lambda t: t[:, 3]):
        check(expression(t), expression(CELLS))
    assert len(sorts) == 1
    check(pickle.loads(pickle.dumps(t))[:, 3], CELLS[:, 3])


def test_a_column_costs_its_own_chunks(engine, tmp_path, monkeypatch):
    matrix = scipy.sparse.csc_array(np.ones((1000, 2000)))
    chunks = counting(monkeypatch, Hdf5Source, "_read")
    assert te.read(write(tmp_path / "x.h5ad", matrix), engine=engine)[:, 1234].sum() == 1000
    assert len(chunks) <= 5


@pytest.mark.parametrize("seed", range(6))
def test_indices_may_be_out_of_order_and_repeat(tiny, tmp_path, seed):
    """Some columns are longer than a task can hold."""
    random, shape = np.random.default_rng(seed), (2**33 if seed % 2 else 300, 12)
    lengths = random.choice([0, 0, 1, 5, 20, 250], shape[1])
    columns = [random.integers(0, 300, length) * (shape[0] // 300) for length in lengths]
    columns = [np.unique(each) if random.random() < 0.4 else each for each in columns]
    indices, pointers = np.concatenate(columns), np.cumsum([0, *map(len, columns)])
    matrix = scipy.sparse.csc_array((random.integers(1, 9, len(indices)), indices, pointers), shape)
    data = te.read(write(tmp_path / "x.h5ad", matrix), engine=te.Engine())._node.data
    cells = {(int(j), int(i)): int(value) for (i, j), value in matrix.todok().items()}
    with Job(tiny) as job:
        check_scan(random, job.local_task(), data.transposes[1, 0].scan(job), shape[::-1], cells, f"seed {seed}")


@pytest.mark.parametrize("name", ["x.h5ad", "x.zarr"])
def test_a_file_that_changes_is_never_read_in_part(engine, tmp_path, name):
    path = write(tmp_path / name)
    unread, sorted_once, kept = (te.read(path, engine=engine) for _ in range(3))
    sorted_once[0].todense(), (kept := kept.persist())
    write(path, MATRIX * 2)
    for call in (unread[:, 3].todense, unread.persist, unread.sum):
        with pytest.raises(UsageError, match=f"{name} was changed.*persist"):
            call()
    for t in (sorted_once, kept):
        check(t[:, 3], CELLS[:, 3])


def test_a_file_may_be_written_over_itself_and_a_copied_one_removed(engine, tmp_path):
    t = te.read(path := write(tmp_path / "x.h5ad"), engine=engine)
    te.write(t * 2, path, overwrite=True)
    check(te.read(path), 2 * CELLS)
    t = te.read(path := write(tmp_path / "x.npz"), engine=engine)
    os.remove(path)
    check(t, CELLS)


@pytest.mark.parametrize("name", ["x.h5ad", "x.npz"])
@pytest.mark.parametrize(("member", "value"), [("indices", 70), ("indices", -1), ("indptr", 0)])
def test_wrong_indices_are_an_error(engine, tmp_path, name, member, value):
    matrix = MATRIX.copy()
    getattr(matrix, member)[5] = value
    with pytest.raises(te.FormatError, match=name):
        te.read(write(tmp_path / name, matrix), engine=engine).sum()


def test_options_that_change_values_apply_at_once(engine, tmp_path):
    path = write(tmp_path / "x.h5ad")
    check(te.read(path, dtype="f4", engine=engine), CELLS.astype("f4"))
    check(te.read(path, duplicates="count", engine=engine), (CELLS > 0).astype(np.int64))
    check(te.read(path, shape=(70, 52), engine=engine), np.pad(CELLS, [(0, 0), (0, 2)]))
    check(te.read(path, fill_value=-1, engine=engine)[:, 3], np.where(CELLS, CELLS, -1)[:, 3])


def test_columns_on_a_cluster(on_cluster, tmp_path):
    t = te.read(write(tmp_path / "x.h5ad"), engine=on_cluster)
    for expression in (lambda t: t[:, 3], lambda t: t.sum(axis=0), lambda t: t[2:9]):
        check(expression(t), expression(CELLS))


def test_work_on_a_file_resumes_until_the_file_changes(tiny, scratch, monkeypatch, tmp_path):
    runs, path = Runs(scratch, monkeypatch), write(tmp_path / "x.h5ad")

    def program(engine):
        return te.read(path, engine=engine).T.save(tmp_path / "t", overwrite=True).todense()

    for factor in (1, 2):
        runs.killed(program, 1, memory="512KiB")
        if factor > 1:
            write(path, MATRIX * factor)
        np.testing.assert_array_equal(runs.finished(program, memory="512KiB"), factor * CELLS.T)
        assert runs.skipped.total() == (factor == 1)


PEAK = """
    import sys, tensor_engine as te

    for name in ("warm-up", "x"):
        peak = watch()
        t = te.read(f"{sys.argv[1]}/{name}.h5ad", engine=te.Engine(memory="64MiB", scratch=sys.argv[1]))
        assert t[:, 1].sum() == t.shape[0] and t.sum() == t[5].sum() * t.shape[0]
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_long_columns_are_read_within_the_budget(scratch):
    for name, rows in (("warm-up", 200_000), ("x", 3_000_000)):
        indices = np.tile(np.arange(rows, dtype=np.int32), 2)
        write(scratch / f"{name}.h5ad", scipy.sparse.csc_array((np.ones(2 * rows), indices, [0, rows, 2 * rows])))
    assert max(printed(PEAK, scratch)) <= 1.1 * 64
