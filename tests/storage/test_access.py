"""Buckets that allow less than S3 usually does, and processes that fork."""

import threading
from datetime import timedelta

import numpy as np
import pytest
import zarr
from obstore.store import AzureStore
from werkzeug.serving import make_server
from werkzeug.utils import send_from_directory
from werkzeug.wrappers import Request

import tensor_engine as te
from tensor_engine.storage import open_storage, zarr_store
from tests.storage.s3 import KEY, SECRET
from tests.support import run_python

R = np.array([[0, 0, 5], [3, 4, 0]])
POINTS = [[0, 2], [1, 0], [0, 0]]
DENIED = "<Code>AccessDenied</Code>"


def upload_array(s3, name, **layout):
    store, path = zarr_store(f"{s3.url}/{name}", s3.options)
    zarr.create_array(store, name=path, data=R, **layout)
    return f"{s3.url}/{name}"


def test_reading_without_the_right_to_list(s3, engine):
    options = {"storage_options": s3.options, "engine": engine}
    names = ["t.mtx", "t.parquet", "t.npz", "t.csv", "t.h5ad", "t.binsparse.zarr"]
    for name in names:
        te.write(te.asarray(R), f"{s3.url}/{name}", **options)
    sources = [upload_array(s3, f"{number}.zarr", zarr_format=number) for number in (2, 3)]
    s3.refusal = DENIED
    for url in [f"{s3.url}/{name}" for name in names] + sources:
        assert te.read(url, **options).todense().tolist() == R.tolist()
    for url in sources:
        assert te.gather(url, f"{s3.url}/t.parquet", columns=[0, 1], **options).collect().tolist() == [5, 3, 4]
    with pytest.raises(OSError, match="s3:ListBucket"):
        te.read(f"{s3.url}/absent.csv", **options)


@pytest.mark.filterwarnings("ignore:Numcodecs codecs")
@pytest.mark.parametrize("compressors", ["auto", {"name": "numcodecs.bz2", "configuration": {}}])
def test_a_refused_chunk_is_fill_only_if_it_is_surely_missing(s3, compressors):
    url = upload_array(s3, "a.zarr", chunks=(1, 1), compressors=compressors)

    def gather():
        return te.gather(url, POINTS, storage_options=s3.options).collect().tolist()

    s3.refusal = DENIED
    with pytest.raises(OSError, match=r"c/0/0.*s3:ListBucket"):
        gather()
    s3.refusal = f"{DENIED}<Message>User is not authorized to perform: s3:ListBucket on resource</Message>"
    assert gather() == [5, 3, 0]
    s3.refusal, s3.lists_folders = DENIED, True
    assert gather() == [5, 3, 0]
    s3.fault = lambda method, path: "deny" if path.endswith("c/1/0") else None
    with pytest.raises(OSError, match=r"Cannot read .*c/1/0"):
        gather()


def test_a_stored_tensor_without_the_right_to_list(s3, engine, monkeypatch):
    url, options = f"{s3.url}/t", {"storage_options": s3.options, "engine": engine}
    tensor = te.from_coords([0], [1], 2, store=url, **options)
    for version in range(1, 7):
        s3.refusal = DENIED
        assert te.open(url, **options).version == te.read(url, **options).sum() == version
        s3.refusal, newest = None, version + 1
        tensor = tensor.append([0], [1])
    te.vacuum(url, older_than=timedelta(0), **options)
    s3.refusal = DENIED
    assert te.open(url, **options).sum() == newest
    monkeypatch.setattr("tensor_engine.store.versions._PROBED", 3)
    with pytest.raises(OSError, match="Give version="):
        te.open(url, **options)
    assert te.open(url, version=newest, **options).sum() == newest
    for refused in lambda: te.open(f"{s3.url}/absent", **options), lambda: tensor.append([0], [1]):
        with pytest.raises(OSError, match="s3:ListBucket"):
            refused()


def test_wrong_credentials_are_not_taken_for_a_missing_file(s3):
    s3.refusal = "<Code>InvalidAccessKeyId</Code>"
    with pytest.raises(OSError, match="credentials.*InvalidAccessKeyId"):
        te.open_dense(f"{s3.url}/a.zarr", storage_options=s3.options)


def test_a_store_without_ranges_from_the_end(tmp_path):
    zarr.create_array(tmp_path / "box/a", data=R, chunks=(1, 1), shards=(2, 3))
    (tmp_path / "box/digits").write_bytes(b"0123456789")
    serve = Request.application(lambda request: send_from_directory(tmp_path, request.path[1:], request.environ))
    server = make_server("127.0.0.1", 0, serve, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        settings = {"account_name": "dummy", "account_key": "ZHVtbXk=", "client_options": {"allow_http": True}}
        store = zarr.storage.ObjectStore(
            AzureStore("box", endpoint=f"http://127.0.0.1:{server.server_port}", **settings), read_only=True
        )
        storage = open_storage(store, to_read=True)
        assert (storage.read("digits", -3), storage.read("digits", -99)) == (b"789", b"0123456789")
        with pytest.raises(FileNotFoundError):
            storage.read("absent", -3)
        assert te.gather(zarr.open_array(store, path="a", mode="r"), POINTS).collect().tolist() == [5, 3, 0]
    finally:
        server.shutdown()


FORKING = """
    import multiprocessing, os, sys, warnings
    import numpy as np, tensor_engine as te, zarr
    from tensor_engine.storage import File, whole_file

    warnings.simplefilter("ignore")
    url, endpoint, key, secret = sys.argv[1:]
    options = {"storage_options": {"endpoint": endpoint, "region": "us-east-1", "key": key, "secret": secret}}
    tensor = te.from_coords([[0, 2]], [5], (2, 3), store=f"{url}/t", **options)
    dense = te.open_dense(f"{url}/a.zarr", **options)
    te.write(tensor, f"{url}/t.parquet", **options)
    long = File(f"{url}/long", options["storage_options"])

    def read():
        assert tensor.sum() == te.open(f"{url}/t", **options).sum() == te.read(f"{url}/t.parquet", **options).sum() == 5
        assert np.asarray(dense).sum() == np.asarray(te.open_dense(f"{url}/a.zarr", **options)).sum() == 12

    def read_and_write():
        read()
        tensor.save(f"{url}/copy", **options)
        with whole_file(long, False) as stream:
            stream.write(bytes(6 * 2**20))
        if not os.fork():
            read()
            os._exit(0)
        assert os.wait()[1] == 0
        read()

    read()
    child = multiprocessing.get_context("fork").Process(target=read_and_write, daemon=True)
    child.start()
    read()
    child.join(60)
    read()
    print(child.exitcode, te.open(f"{url}/copy", **options).sum(), long.size())
"""


@pytest.mark.filterwarnings("ignore:Numcodecs codecs")
def test_both_processes_go_on_after_a_fork(s3):
    upload_array(s3, "a.zarr", chunks=(1, 1), compressors={"name": "numcodecs.bz2", "configuration": {}})
    assert run_python(FORKING, s3.url, s3.endpoint, KEY, SECRET).split() == ["0", "5", str(6 * 2**20)]
