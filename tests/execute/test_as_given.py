"""Compressed rows that are kept without a sort, against SciPy."""

import numpy as np
import pytest
import scipy.sparse

import tensor_engine as te
from tensor_engine.execute import as_given
from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.store import writing
from tests.plan.plans import counting
from tests.support import entries_of


@pytest.mark.parametrize("width", [50, 2**40, 2**63 - 1])
@pytest.mark.parametrize("flaw", ["none", "repeat", "swap"])
def test_rows_are_kept_as_given_only_if_every_key_ascends(engine, monkeypatch, width, flaw):
    """The flaw is tried at each place, so it also falls between two parts."""
    monkeypatch.setattr(writing, "_PART_ENTRIES", (4, 4))
    monkeypatch.setattr(as_given, "_WORTH_OPENING", 4)
    sorts = counting(monkeypatch, Sorter, "finish")
    for place in range(1, 10):
        columns = np.array([*range(9), width - 1] * 2)
        columns[[place - 1, place]] = columns[
            {"none": [place - 1, place], "repeat": [place, place], "swap": [place, place - 1]}[flaw]
        ]
        given = scipy.sparse.csr_array((np.arange(1, 21), columns, [0, 10, 10, 20]), (3, width))
        sorts.clear()
        found = entries_of(te.asarray(given, engine=engine))
        given.sum_duplicates()
        assert found == dict(given.todok().items())
        assert bool(sorts) == (flaw != "none")
