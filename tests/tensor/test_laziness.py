"""What work the operations do, and what they leave undone."""

import pickle

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.runtime.job import _Call
from tensor_engine.store.blocks.parts import StoredPart
from tests.plan.plans import counting
from tests.support import assert_same, entries_of, random_points, run_python

SHAPE = (500, 400, 300)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("laziness") / "t"
    te.from_coords(random_points(0, SHAPE, 600_000), 1.0, SHAPE, store=path)
    return path


@pytest.fixture
def t(store, engine):
    return te.open(store, engine=engine)


def test_operations_read_nothing(t, monkeypatch):
    reads = counting(monkeypatch, StoredPart, "_load")
    assert "lazy" in repr((np.exp(t.T[::2]) + 1).sum(axis=0) * t[0, 0, :150, None].sum(axis=1)[:, None][:1])
    assert not reads


@pytest.mark.parametrize(
    "select",
    [
        lambda t: t[250, 3, 4:5].todense(),
        lambda t: t[250:252].todense(),
        lambda t: t[[3, 497]].todense(),
        lambda t: t[[3, 497], [1, 2], [0, 0]].todense(),
        lambda t: (t.T * 2)[..., 250].todense(),
        lambda t: t.sum(axis=1)[250].todense(),
        lambda t: t[::-1][5].todense(),
        lambda t: np.stack([t, t + t], axis=1)[7, 1].todense(),
    ],
)
def test_a_few_rows_read_a_few_blocks(t, monkeypatch, select):
    blocks = counting(monkeypatch, StoredPart, "_block")
    select(t)
    assert 1 <= len(blocks) <= 4


@pytest.mark.parametrize(
    ("chain", "sorts"),
    [
        (lambda t: (np.sqrt(t[10:, ::2]) * np.ones(300) + t[10:, 1::2]).sum(axis=2).reshape(-1), 0),
        (lambda t: t[:, np.arange(400) % 3 == 0].astype("float32").prune(), 0),
        (lambda t: np.concatenate([t, t], axis=1).T.T, 0),
        (lambda t: t.map_stored(np.divide, t.sum(axis=2, keepdims=True)), 0),
        (lambda t: (t.T * 2).swapaxes(0, 1).flip(0).reshape(400, -1).T[::2], 1),
        (lambda t: t.T.sum(axis=1), 0),
        (lambda t: (lambda u: u + u[::1] * u)(t.T), 1),
    ],
)
def test_sorts_are_as_few_as_explained(t, monkeypatch, capsys, chain, sorts):
    made = counting(monkeypatch, Sorter, "sort")
    stream = chain(t).blocks()
    assert sum(len(values) for _, values in stream)
    assert len(made) == sorts
    assert sorts or not stream.stats.bytes_spilled
    chain(t).explain()
    assert f"passes: {sorts + 1}, sorts: {sorts}, scratch: {'up to' if sorts else 'none'}" in capsys.readouterr().out


def test_one_entry_is_one_task(engine, monkeypatch):
    t = te.from_coords([[5, 7]], [1], (10**6, 10**6), engine=engine)
    tasks = counting(monkeypatch, _Call, "__call__")
    assert (t * 2).blocks().collect()[1].tolist() == [2]
    assert len(tasks) == 1 and t.to_dask().npartitions == 1


def test_a_lazy_tensor_pickles_small_and_runs_elsewhere(t, tmp_path):
    lazy = (t[:20].T * 2 + t[:20].T[:1]).max(axis=1)[[0, 0, 5]]
    (tmp_path / "t").write_bytes(data := pickle.dumps(lazy))
    assert len(data) < 20_000
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).sum())"
    assert float(run_python(code, tmp_path / "t")) == lazy.sum()


def test_a_store_can_be_replaced_by_its_own_transpose(engine, tmp_path):
    old = te.from_coords([[0, 1]], [5], (2, 3), store=tmp_path / "t", engine=engine)
    assert entries_of(old.T.save(tmp_path / "t", overwrite=True)) == {(1, 0): 5}
    assert_same(old.todense(), te.open(tmp_path / "t").todense().T)


def test_a_result_takes_its_first_operands_engine(engine):
    own, other = te.asarray([1], engine=engine), te.asarray([1])
    assert (own + other)._engine is engine is not (other + own)._engine
