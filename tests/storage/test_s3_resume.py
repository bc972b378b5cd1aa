"""Resuming with inputs and outputs in a bucket."""

import numpy as np

import tensor_engine as te
from tests.runtime.reruns import Runs
from tests.storage.s3 import KEY
from tests.support import assert_same, files_under


def test_an_object_is_known_by_its_etag(s3, scratch, monkeypatch):
    runs, given = Runs(scratch, monkeypatch), {"storage_options": s3.options}
    dense = np.arange(1, 1201).reshape(30, 40) % 9 + 1

    def program(engine):
        t = te.read(f"{s3.url}/in.csv", store=f"{s3.url}/t", engine=engine, **given)
        te.write(t.T, f"{s3.url}/out.parquet", **given)

    te.write(te.asarray(dense), f"{s3.url}/in.csv", **given)
    runs.killed(program, 3, memory="16MiB")
    assert not any(KEY.encode() in file.read_bytes() for file in files_under(scratch))
    runs.killed(program, memory="16MiB")
    assert runs.skipped["write"]
    runs.killed(program, memory="16MiB")
    assert not runs.done
    te.write(te.asarray(10 - dense), f"{s3.url}/in.csv", overwrite=True, **given)  # of the same size
    runs.finished(program, memory="16MiB")
    assert_same(te.read(f"{s3.url}/out.parquet", **given).todense(), 10 - dense.T)
    assert not files_under(scratch)
