"""Lazy tensors that a loop builds, each step on the one before."""

import pickle

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.plan.rules import slices

CELLS = np.array([[1.0, 0, 3], [0, 2, 0], [4, 2, 0]])


def repeated(step, start, count):
    result = start
    for _ in range(count):
        result = step(result, start)
    return result


@pytest.mark.parametrize(
    ("step", "count"),
    [
        (lambda x, first: (-x).T, 600),
        (lambda x, first: x @ (first / 4), 200),
        (lambda x, first: np.stack([x, first]).sum(axis=0), 200),
    ],
)
def test_a_chain_may_be_deeper_than_the_stack(engine, capsys, step, count):
    t, expected = repeated(step, te.asarray(CELLS, engine=engine), count), repeated(step, CELLS, count)
    np.testing.assert_allclose(t.todense(), expected)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(t))[2].todense(), expected[2])
    t.explain()
    assert "passes:" in capsys.readouterr().out


def test_many_tensors_are_added_up(engine):
    t = te.asarray(np.arange(1500)[:, None] * [1, 0], engine=engine)
    assert sum(t).todense().tolist() == [1499 * 750, 0]


@pytest.mark.parametrize(
    "step",
    [
        lambda x, first: x * (1 + x.sum(axis=1, keepdims=True)) ** -1,
        lambda x, first: (x.reshape(-1) * 0.5).reshape(3, 3) + x,
        lambda x, first: x + x.T,
    ],
)
def test_a_step_that_uses_its_input_twice_does_not_double_the_work(engine, tmp_path, monkeypatch, step):
    calls, original = iter(range(5000)), slices._push_box
    monkeypatch.setattr(slices, "_push_box", lambda *arguments: (next(calls), original(*arguments))[1])
    t = repeated(step, te.asarray(CELLS, store=tmp_path / "t", engine=engine), 30)
    expected = repeated(step, CELLS, 30)
    np.testing.assert_allclose(t.todense(), expected)
    np.testing.assert_allclose(t[0].todense(), expected[0])
    np.testing.assert_allclose(t[0, 2], expected[0, 2])
