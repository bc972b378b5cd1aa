"""Each kind of file, written to a bucket and read from it."""

import gc
import itertools

import numpy as np
import pytest
from h5py._objects import phil

import tensor_engine as te
from tensor_engine.storage.reader import RangeReader
from tests.storage.s3 import KEY
from tests.support import assert_same, entries_of, random_points


@pytest.fixture
def options(s3):
    """With scratch space in the bucket too, so that nothing can count on a local one."""
    with te.Engine(memory="64MiB", scratch=f"{s3.url}/scratch", storage_options=s3.options) as engine:
        yield {"storage_options": s3.options, "engine": engine}


@pytest.mark.parametrize("name", ["t.tns", "t.tns.gz", "t.mtx", "t.csv", "t.parquet", "t.npz", "t.bsp.h5"])
def test_sparse_files(s3, options, name):
    tensor = te.from_coords(random_points(0, (40, 50), 500), 1.5, (40, 50), engine=options["engine"])
    te.write(tensor, f"{s3.url}/{name}", **options)
    assert entries_of(te.read(f"{s3.url}/{name}", shape=(40, 50), **options)) == entries_of(tensor)
    with pytest.raises(FileExistsError):
        te.write(tensor, f"{s3.url}/{name}", **options)


def test_no_thread_collects_garbage_while_h5py_waits_for_it(s3, options, monkeypatch):
    """It could free an h5py object, which takes the lock that the waiting thread holds."""
    tensor = te.from_coords(random_points(0, (40, 50), 500), 1.5, (40, 50), engine=options["engine"])
    te.write(tensor, f"{s3.url}/t.h5", **options)
    readinto, collecting = RangeReader.readinto, []

    def watched(self, buffer):
        if phil._is_owned():
            collecting.append(gc.isenabled())
        return readinto(self, buffer)

    monkeypatch.setattr(RangeReader, "readinto", watched)
    assert entries_of(te.read(f"{s3.url}/t.h5", **options)) == entries_of(tensor)
    assert collecting and not any(collecting) and gc.isenabled()


def test_embeddings_and_checkpoints(s3, options):
    matrix = np.arange(6, dtype="float32").reshape(3, 2)
    te.write_finalfusion(f"{s3.url}/words.fifu", matrix, ["a", "b", "c"], **options)
    for shards in (2, 1):
        te.write_checkpoint(f"{s3.url}/model", {"weights": matrix}, shards=shards, **options)
    assert len(s3.storage().children()) == 3
    embeddings = te.read_finalfusion(f"{s3.url}/words.fifu", storage_options=s3.options).matrix
    for source in (embeddings, te.read_checkpoint(f"{s3.url}/model", storage_options=s3.options)["weights"]):
        assert_same(te.gather(source, [[2], [0]], axes=(0,), engine=options["engine"]).collect(), matrix[[2, 0]])


@pytest.mark.parametrize("name", ["t.tns.gz", "t.parquet", "t.npz", "t.h5", "t.zarr"])
def test_a_failed_request_is_not_taken_for_a_damaged_file(s3, engine, name):
    url, options = f"{s3.url}/{name}", {"storage_options": s3.options, "engine": engine}
    te.write(te.from_coords([[1, 2]], 1.5, (4, 5)), url, **options)
    for allowed in (0, 1, 2, 3):
        gets = itertools.count()
        s3.fault = lambda method, path: "deny" if method == "GET" and next(gets) >= allowed else None  # noqa: B023
        with pytest.raises(OSError, match="storage_options") as caught:
            te.read(url, **options)
        assert KEY not in str(caught.value)
