import io
import itertools
import logging
import pickle
import threading
import traceback
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import tensor_engine as te
from tensor_engine.cli import run
from tensor_engine.storage import File, whole_file, zarr_store
from tests.storage.s3 import KEY, SECRET
from tests.store.model import assert_race_was_settled
from tests.support import assert_same, distinct, entries_of, random_points

SHAPE = (40, 50)


def flaky(every):
    """Of the failed requests, half have taken effect."""
    faults = itertools.cycle([*[None] * (every - 1), "before", *[None] * (every - 1), "after"])
    return lambda method, path: next(faults)


def parquet(points):
    pq.write_table(pa.table(list(points.T.copy()), ["i", "j"]), sink := io.BytesIO(), row_group_size=300)
    return sink.getvalue()


def test_the_life_of_a_store_under_5xx_replies(s3, engine):
    s3.fault = flaky(4)
    url, options = f"{s3.url}/a/t.tensor", {"storage_options": s3.options, "engine": engine}
    tensor = te.from_coords(np.arange(10**5), 1, 10**5, store=url, **options)
    tensor = tensor.append([5], [2], commit_id="x").append([6], [3])
    assert te.open(url, **options).append([5], [2], commit_id="x").version == 3
    te.vacuum(url, older_than=timedelta(0), **options)
    te.verify(url, **options)
    assert pickle.loads(pickle.dumps(tensor)).todense().sum() == 10**5 + 5
    assert len(list(s3.storage().walk(""))) == 19
    with pytest.raises(FileExistsError):
        tensor.save(f"{s3.url}/a", **options)


def test_a_store_with_a_further_order(s3, engine):
    options = {"storage_options": s3.options, "engine": engine}
    tensor = te.asarray([[1, 2], [3, 0]]).save(s3.url, orders=[1], **options).append([[1, 1]], [4])
    te.verify(s3.url, **options)
    assert tensor[:, 1].todense().tolist() == [2, 4]


def test_a_commit_whose_reply_is_lost_has_won(s3, engine):
    tensor = te.from_coords([0], [1], 2, store=s3.url, storage_options=s3.options, engine=engine)
    lost = ["after"]
    s3.fault = lambda method, path: lost.pop() if lost and method == "PUT" and path.endswith("2.json") else None
    assert entries_of(tensor.append([0], [1])) == {(0,): 2}
    assert not lost


@pytest.mark.parametrize("existing", ["sum", "replace"])
def test_racing_committers(s3, engine, existing):
    url, both = f"{s3.url}/t", threading.Barrier(2)
    te.from_coords([0], [0], 2, store=url, storage_options=s3.options, engine=engine)

    def commit(value):
        tensor = te.open(url, storage_options=s3.options, engine=engine)
        storage = tensor._snapshot.store.storage
        create = storage.create

        def together(name, data):
            if name == "versions/2.json":
                both.wait(30)
            return create(name, data)

        storage.create = together
        return tensor.append([0], [value], existing=existing)

    with ThreadPoolExecutor(2) as pool:
        errors = [attempt.exception() for attempt in [pool.submit(commit, value) for value in (1, 2)]]
    layers = {name.split("/")[2] for name in s3.storage().walk("t/layers")}
    assert_race_was_settled(te.open(url, storage_options=s3.options), existing, errors, layers)


def test_a_server_that_ignores_conditions_needs_a_single_writer(s3, engine):
    s3.conditional, tensor = False, te.from_coords([0], [1], 2, engine=engine)
    with pytest.raises(OSError, match="single_writer"):
        tensor.save(s3.url, storage_options=s3.options)
    stored = tensor.save(s3.url, storage_options=s3.options | {"single_writer": True})
    assert entries_of(stored.append([1], [2])) == {(0,): 1, (1,): 2}


@pytest.mark.parametrize("fault", ["before", "deny"])
def test_lasting_errors_are_not_taken_for_damage_and_show_no_credentials(s3, engine, caplog, fault):
    caplog.set_level(logging.DEBUG, "tensor_engine")
    tensor = te.from_coords([0], [1], 2, store=f"{s3.url}/t", storage_options=s3.options, engine=engine)
    s3.fault = lambda method, path: fault if "layers" in path else None
    shown = [repr(tensor), tensor._repr_html_(), repr(File(f"{s3.url}/t", s3.options))]
    for use in (tensor.todense, lambda: tensor.append([1], [1])):
        with pytest.raises(OSError, match=f"Cannot .* {s3.url}/t/layers") as caught:
            use()
        assert not isinstance(caught.value, te.CorruptionError)
        shown += traceback.format_exception(pickle.loads(pickle.dumps(caught.value)))
    s3.reset()
    assert entries_of(tensor.append([1], [1])) == {(0,): 1, (1,): 1}
    storage = s3.storage()
    text = "".join([*shown, caplog.text, *(storage.read(name).decode("latin1") for name in storage.walk(""))])
    assert KEY not in text and SECRET not in text


def test_damage_is_named(s3, engine):
    tensor = te.from_coords([0], [1], 2, store=f"{s3.url}/t", storage_options=s3.options, engine=engine)
    storage = s3.storage()
    (name,) = (name for name in storage.walk("") if name.endswith("values/c.0"))
    for damage in (lambda: storage.put(name, b""), lambda: storage.delete(name)):
        damage()
        with pytest.raises(te.CorruptionError, match=f"{s3.url}/{name}"):
            tensor.todense()


def test_bad_urls_and_options(s3):
    with pytest.raises(ValueError, match="storage_options") as caught:
        te.open(f"s3://{KEY}:{SECRET}@bucket/t", storage_options=s3.options)
    assert SECRET not in str(caught.value)
    with pytest.raises(ValueError, match="colour") as caught:
        te.open(s3.url, storage_options=s3.options | {"colour": "red"})
    assert SECRET not in str(caught.value)
    with pytest.raises(OSError, match="Check the bucket"):
        te.open("s3://absent-bucket/t", storage_options=s3.options)
    with pytest.raises(FileNotFoundError, match="No stored tensor"):
        te.open(f"{s3.url}/absent", storage_options=s3.options)


def test_other_ways_to_name_a_store(s3, engine, monkeypatch, capsys):
    from obstore.store import S3Store

    store = S3Store(s3.url[5:], prefix="p", client_options={"allow_http": True}, **s3.options)
    tensor = te.from_coords([0], [7], 2, store=zarr.storage.ObjectStore(store), engine=engine)
    assert f"store={s3.url}/p>" in repr(tensor)
    like_s3fs = {"key": KEY, "secret": SECRET, "client_kwargs": {"endpoint_url": s3.endpoint, "region_name": "eu-1"}}
    assert entries_of(te.open(f"{s3.url}/p/", storage_options=like_s3fs)) == {(0,): 7}
    assert entries_of(te.open(zarr.storage.ObjectStore(store, read_only=True))) == {(0,): 7}
    variables = {"ENDPOINT_URL": s3.endpoint, "REGION": "us-east-1", "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    assert (run(["verify", f"{s3.url}/p"]), capsys.readouterr().out) == (0, "ok\n")


def upload_job(s3, count):
    """The input and the source of a join, and its result."""
    points, source = random_points(0, SHAPE, count), np.arange(2000.0).reshape(SHAPE)
    halves = {f"points/{i}.parquet": parquet(half) for i, half in enumerate(np.array_split(points, 2))}
    s3.storage().put_all(halves | {"points/_SUCCESS": b""})
    store, path = zarr_store(f"{s3.url}/source.zarr", s3.options)
    zarr.create_array(store, name=path, data=source, chunks=(10, 25), shards=(20, 50))
    return points, source


def test_input_files_and_sources(s3, engine):
    points, source = upload_job(s3, 1000)
    for name, array in {"points.npy": points, "source.npy": source}.items():
        with whole_file(File(f"{s3.url}/{name}", s3.options), False) as stream:
            np.save(stream, array)
    s3.fault = flaky(5)
    for coords, values in (
        ("points", "source.zarr"),
        ("points/*.parquet", "source.npy"),
        ("points.npy", "source.zarr"),
    ):
        stream = te.gather(f"{s3.url}/{values}", f"{s3.url}/{coords}", storage_options=s3.options, engine=engine)
        assert_same(stream.collect(), source[tuple(points.T)])
    with pytest.raises(FileNotFoundError, match="absent.npy"):
        te.sorted_coords(f"{s3.url}/absent.npy", SHAPE, storage_options=s3.options, engine=engine).collect()


def test_scratch_space(s3):
    points, s3.fault = random_points(0, (2**30, 2**30), 800_000), flaky(7)
    with te.Engine(memory="16MiB", scratch=f"{s3.url}/scratch", storage_options=s3.options) as engine:
        stream = te.sorted_coords(points, (2**30, 2**30), engine=engine)
        assert_same(stream.collect(), points[np.lexsort(points.T[::-1])])
        assert stream.stats.bytes_spilled and not s3.storage().children()
        lazy = te.sorted_coords(points[:9], (2**30, 2**30), engine=engine).to_dask()
        assert_same(lazy.compute(scheduler="threads"), distinct(points[:9]))
        assert s3.storage().children() == ["scratch"]
    assert not s3.storage().children()


def test_a_cluster_with_nothing_in_common_but_the_bucket(s3, client):
    points, source = upload_job(s3, 3000)
    s3.fault, options = flaky(9), {"storage_options": s3.options}
    with te.Engine(memory="16MiB", scratch=f"{s3.url}/scratch", scheduler=client, **options) as engine:
        stream = te.sorted_values(f"{s3.url}/source.zarr", f"{s3.url}/points", engine=engine, **options)
        tensor = te.from_blocks(stream, SHAPE, store=f"{s3.url}/t", **options).append([[0, 0]], [5])
        assert entries_of(tensor) == {(i, j): source[i, j] for i, j in points.tolist()} | {(0, 0): 5}
    assert "scratch" not in s3.storage().children()


def test_large_files_are_read_by_concurrent_ranges(s3):
    data, file = np.random.default_rng(0).bytes(11 * 2**20), File(f"{s3.url}/a b/large", s3.options)
    with whole_file(file, False) as stream:
        stream.write(data)
    s3.delay = 0.05
    for read in (lambda: s3.storage().read("a b/large", 5, 2**24), lambda: file.open().read(2**24)[5:]):
        s3.most_active = 0
        assert read() == data[5:]
        assert s3.most_active > 1
    with file.open() as stream:
        assert (stream.seek(-3, 2), stream.read(), stream.read(1)) == (len(data) - 3, data[-3:], b"")


def test_a_long_upload_is_not_held_in_memory(s3):
    upload, piece = (storage := s3.storage()).upload("long"), bytes(range(256)) * 2**12
    # Only what this test's calls hold: the server and a cluster's client have threads in this process.
    own, held = [tracemalloc.Filter(True, __file__, all_frames=True)], []
    tracemalloc.start(10)
    for _ in range(16):
        upload.write(bytearray(piece))
        held.append(sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(own).traces))
    tracemalloc.stop()
    upload.finish()
    assert max(held) < 8 * 2**20
    assert storage.read("long") == piece * 16


def test_an_output_appears_whole_or_not_at_all(s3):
    file = File(f"{s3.url}/out", s3.options)
    with pytest.raises(KeyError), whole_file(file, False) as stream:
        stream.write(b"half")
        raise KeyError
    assert not file.is_file()
    with pytest.raises(FileExistsError), whole_file(file, False) as stream:
        s3.storage().put("out", b"another writer's")
    with whole_file(file, True) as stream:
        stream.write(b"whole")
        stream.close()
    assert (file.size(), file.open().read()) == (5, b"whole")
    file.delete()
    assert file.expand() == []
