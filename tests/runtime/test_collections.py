"""Callers' dask collections as inputs, which dask itself runs: on worker processes and on threads."""

import operator
import pickle
import uuid
from functools import partial

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import tensor_engine as te
from tensor_engine.runtime import schedulers
from tests.support import assert_same, distinct, random_points

CELLS = np.arange(40 * 30).reshape(40, 30)
POINTS = random_points(0, CELLS.shape, 2400)
FRAME = pd.DataFrame(POINTS, columns=["i", "j"])


@pytest.fixture(params=["on_cluster", "engine"])
def anywhere(request, client):
    """With the cluster as dask's default, so that it is there that collections are persisted."""
    with client.as_current(), dask.config.set(scheduler=client):
        engine = request.getfixturevalue("on_cluster")
        with engine if request.param == "on_cluster" else te.Engine(memory="16MiB", scheduler="threads") as engine:
            yield engine


def noted(folder, value):
    """Leaves a file for each call, in whichever process."""
    (folder / uuid.uuid4().hex).touch()
    return value


@pytest.mark.parametrize(
    "make",
    [
        lambda: dd.from_pandas(FRAME, 5).persist(),
        lambda: dd.from_pandas(FRAME, 5).drop_duplicates(shuffle_method="tasks"),
        lambda: dd.from_pandas(FRAME, 5).drop_duplicates(split_out=3).persist(),
        lambda: dd.from_pandas(FRAME, 5).sort_values("j"),
        lambda: da.from_array(POINTS, (500, 1)).persist(),
        lambda: tuple(da.from_array(POINTS, 700).persist().T),
        lambda: operator.itemgetter("i", "j")(dd.from_pandas(FRAME, 5).persist()),
    ],
)
def test_persisted_and_shuffled_coordinates(anywhere, make):
    coords, values = te.sorted_values(CELLS, make(), engine=anywhere).collect()
    assert_same(coords, distinct(POINTS))
    assert_same(values, CELLS[tuple(coords.T)])


def test_a_p2p_shuffle_runs_on_a_cluster_and_is_refused_on_threads(client, on_cluster):
    with client.as_current(), dask.config.set(scheduler=client):
        frame = dd.from_pandas(FRAME, 5).drop_duplicates()
    assert_same(te.sorted_coords(frame, CELLS.shape, engine=on_cluster).collect(), distinct(POINTS))
    with pytest.raises(te.TensorEngineError, match="p2p.*scheduler=client"):
        te.sorted_coords(frame, CELLS.shape, engine=te.Engine(scheduler="threads")).collect()


def test_persisted_arrays_as_sources_and_operands(anywhere):
    source, index = da.from_array(CELLS, (7, 9)).persist(), da.from_array(np.array([3, 0, 3]), 2).persist()
    frame = dd.from_pandas(FRAME, 5).persist()
    assert_same(te.gather(source, frame, engine=anywhere).collect(), CELLS[tuple(POINTS.T)])
    flat = te.open_dense(source).T.reshape(-1)
    assert_same(te.gather(flat, POINTS[:, 0] * 7, engine=anywhere).collect(), CELLS.T.ravel()[POINTS[:, 0] * 7])
    assert_same(te.sorted_coords(flat, CELLS.size, engine=anywhere).collect()[:, 0], np.arange(CELLS.size))
    t = te.asarray(source, engine=anywhere)
    assert_same((t * (source / 2))[index].todense(), (CELLS * (CELLS / 2))[[3, 0, 3]])
    assert_same(t @ source.T, CELLS @ CELLS.T)
    batches = te.JointLoader([source], batch_size=16, engine=anywhere)
    assert all((batch.inputs[0] == CELLS[batch.rows]).all() for batch in batches) and len(batches) == 3


@pytest.mark.parametrize("job", [te.sorted_values, te.gather])
def test_the_input_of_a_shuffle_is_read_once(anywhere, tmp_path, job):
    parts = [FRAME[start : start + 100] for start in range(0, 2400, 100)]
    frame = dd.from_map(partial(noted, tmp_path), parts, meta=FRAME[:0]).shuffle("j")
    result = job(CELLS, frame, engine=anywhere).collect()
    assert_same(np.unique(result if job is te.gather else result[1]), np.unique(CELLS[tuple(POINTS.T)]))
    assert len(list(tmp_path.iterdir())) == 24


def test_only_the_touched_chunks_of_many_are_computed(anywhere, tmp_path):
    source = da.arange(50_000, chunks=10).map_blocks(partial(noted, tmp_path), meta=np.empty(0, int))
    assert te.gather(source, [49_999, 5, 7], engine=anywhere).collect().tolist() == [49_999, 5, 7]
    assert len(list(tmp_path.iterdir())) == 2


def test_a_failing_chunk_is_reported(anywhere):
    source = da.arange(10, chunks=2).map_blocks(lambda chunk: 1 // 0, meta=np.empty(0, int))
    with pytest.raises(ZeroDivisionError):
        te.gather(source, [1, 9], engine=anywhere).collect()


def test_a_tensor_over_a_dask_operand_pickles(engine):
    lazy = te.asarray(CELLS, engine=engine) * da.from_array(CELLS, 9)
    assert_same(pickle.loads(pickle.dumps(lazy)).todense(), CELLS**2)


def test_an_adaptive_cluster_without_workers_scales_up(tmp_path, scratch):
    from distributed import Client, LocalCluster

    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": str(tmp_path)}
    with LocalCluster(n_workers=0, threads_per_worker=1, **loopback) as cluster:
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        with Client(cluster, set_as_default=False) as client, te.Engine(scratch=scratch, scheduler=client) as engine:
            assert_same(te.sorted_coords(POINTS, CELLS.shape, engine=engine).collect(), distinct(POINTS))


@pytest.mark.parametrize("use", [lambda t, dense: t @ dense, lambda t, dense: (t * dense[:, 0]).sum(axis=1).todense()])
def test_a_dense_operand_does_not_travel_with_the_tasks(on_cluster, tmp_path, monkeypatch, use):
    shape, sizes, submit = (50, 60_000), [], schedulers.Cluster.submit
    t = te.from_coords(random_points(0, shape, 200_000), 1, shape, store=tmp_path / "t", engine=on_cluster)
    dense = np.random.default_rng(0).integers(0, 9, (shape[1], 2))

    def weighed(cluster, name, call):
        sizes.append(len(pickle.dumps(call)))
        return submit(cluster, name, call)

    monkeypatch.setattr(schedulers.Cluster, "submit", weighed)
    product = use(t, dense)
    assert len(sizes) > 1 and max(sizes) < 20_000
    assert_same(product.reshape(50, -1)[:, 0], t.to_scipy() @ dense[:, 0])
