"""Adding up the tasks' accumulators as arrays gives what merging their entries gives."""

import numpy as np
import pytest

import tensor_engine as te
from tensor_engine.execute import shared_pass
from tensor_engine.runtime import Job

GROUPS = np.arange(900) % 7
JOBS = {
    "sums": lambda t: t.sum(axis=0),
    "means": lambda t: np.nanmean(t.with_fill_value(np.nan), axis=0),
    "sums with a fill value": lambda t: (t + 1).sum(axis=0),
    "groups": lambda t: t.groupby(0, GROUPS).sum(),
    "some of the groups": lambda t: t.groupby(0, GROUPS).sum()[2:5, 100:],
    "as an operand": lambda t: t * t.sum(axis=0),
    "a product": lambda t: te.asarray(t.T @ np.arange(2700.0).reshape(900, 3)),
}


@pytest.mark.parametrize("dtype", ["f8", "i8", "c16"])
@pytest.mark.parametrize("job", JOBS)
def test_added_totals_have_the_entries_of_a_merge(monkeypatch, job, dtype):
    random, added, make = np.random.default_rng(0), [], shared_pass.AddedTotals
    cells = (random.normal(0, 9, (900, 700)) * (random.random((900, 700)) < 0.6)).astype(dtype)
    cells[:, :30] = 0
    cells[[0, -1], 3], cells[[0, 1], 4], cells[-1, 5] = (2, -2), (2, -2), 1  # These cancel across tasks, or in one.
    monkeypatch.setattr(shared_pass, "AddedTotals", lambda *given: added.append(given) or make(*given))
    with te.Engine(memory="256MiB", workers=3) as engine:
        t = te.asarray(cells, engine=engine).persist()
        t = t.astype(complex if dtype == "c16" else float) if job == "means" else t
        found, calls = JOBS[job](t).blocks().collect(), len(added)
        monkeypatch.setattr(Job, "hold", lambda *_: None)
        expected = JOBS[job](t).blocks().collect()
    assert 0 < calls == len(added)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
