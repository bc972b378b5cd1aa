"""Nothing in a plan is read or computed twice, and what is spent is freed."""

import numpy as np
import pytest
from hypothesis import given, settings

import tensor_engine as te
from tensor_engine.execute.executor import Executor
from tensor_engine.store.blocks.parts import StoredPart
from tests.plan.plans import counting
from tests.support import entries_of, files_under, random_points
from tests.tensor import models
from tests.tensor.test_chains import seeds

SHAPE = (3000, 400)


@pytest.fixture
def t(engine, tmp_path):
    return te.from_coords(random_points(0, SHAPE, 100_000), 1.0, SHAPE, store=tmp_path / "t", engine=engine)


def test_persist_reads_a_shared_input_once(t, monkeypatch):
    def statistics(x):
        logged = np.log1p(x)
        return logged.mean(axis=0), logged.var(axis=0), x.sum(axis=1), x.T.max(axis=1), logged.T, x.sum(keepdims=True)

    expected, reads = statistics(t.todense()), counting(monkeypatch, StoredPart, "_block")
    t.sum(axis=0).persist()
    once = len(reads)
    results = te.persist(*statistics(t))
    stored = len(reads) - once
    assert stored <= 1.5 * once + 8  # A block at the end of a partition is read twice, and the transpose may spill.
    for result, cells in zip(results, expected, strict=True):
        assert "lazy" not in repr(result)
        np.testing.assert_allclose(result.todense(), cells)


def check_persist(engine, seed, longest):
    random = np.random.default_rng(seed)
    pairs = [models.random_tensor(random, engine, models.random_shape(random, longest, 3), "int64", 0)]
    for _ in range(5):
        tensor, cells = models.pick(random, pairs)
        name, operation = models.pick(random, models.OPERATIONS)(random, engine, cells)
        try:
            with models.quietly():
                expected = operation(cells)
        except (ValueError, IndexError, TypeError, OverflowError):
            continue
        is_exact = np.asarray(expected).dtype.kind in "biu" and not (name.startswith("times") and tensor.fill_value)
        if is_exact and 0 < np.ndim(expected) <= 5 and np.size(expected) < 20_000:
            pairs.append((operation(tensor), expected))
    for result, (_, cells) in zip(te.persist(*(tensor for tensor, _ in pairs)), pairs, strict=True):
        models.check(result, cells)


@given(seeds)
def test_persisting_together_matches_numpy(engine, seed):
    check_persist(engine, seed, 5)


@given(seeds)
@settings(max_examples=settings().max_examples // 2)
def test_persisting_together_matches_numpy_when_it_spills(tiny, seed):
    check_persist(tiny, seed, 16)


def test_persist_takes_any_tensors(t, on_cluster):
    assert te.persist() == () and te.persist(t)[0] is t
    first, second, third = te.persist(t.sum(axis=0), t.sum(axis=0), t.T, engine=on_cluster)
    assert entries_of(first) == entries_of(second) == entries_of(third.sum(axis=1))
    with pytest.raises(TypeError, match="Argument 0 of persist is a list"):
        te.persist([t])


@pytest.mark.parametrize(
    "use",
    [
        lambda t, test: (t - test) * test,
        lambda t, test: (t.T - test.T).T * test,
        lambda t, test: (t - test)[5:] * test[5:],
        lambda t, test: (t - test).reshape(-1) * test.reshape(-1),
        lambda t, test: np.concatenate([test, t - test]).reshape(2, *SHAPE).min(axis=0),
        lambda t, test: np.multiply(*te.persist(t - test, test)),
    ],
)
def test_a_tensor_that_a_plan_uses_twice_is_computed_once(t, use):
    seen = []
    test = t.map_stored(lambda values: seen.append(len(values)) or values * (values % 2 < 1))
    seen.clear()
    assert not use(t, test).todense().any()
    assert 0 < sum(seen) < 1.2 * t.nnz  # A few entries are given again, to check that the function is elementwise.


@pytest.mark.slow
def test_a_long_chain_frees_its_stages(tiny, scratch, tmp_path, monkeypatch):
    points, sizes, run = random_points(0, (10**6,), 1500), [], Executor._stage
    cells = np.random.default_rng(0).random(len(points))
    parts = [te.from_coords(points, cells + i, 10**6, store=tmp_path / str(i), engine=tiny) for i in range(60)]

    def measured(executor, stage):
        result = run(executor, stage)
        sizes.append(sum(path.stat().st_size for path in files_under(scratch)))
        return result

    monkeypatch.setattr(Executor, "_stage", measured)
    total = parts[0]
    for part in parts[1:]:
        total = total + part
    assert np.isclose(total.sum(), 60 * cells.sum() + len(cells) * sum(range(60)))
    assert len(sizes) > 7 and 0 < max(sizes) < 1.25 * sizes[1]
