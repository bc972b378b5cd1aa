"""Numbering labels of several kilobytes."""

import sys

import numpy as np
import pytest

import tensor_engine as te
from tests.peaks import printed


@pytest.mark.parametrize("shared", [0, 63, 64, 700])
def test_labels_that_begin_alike_are_sorted(tiny, shared):
    random = np.random.default_rng(shared)
    ends = ["".join(random.choice(["\0", " ", "a"], random.integers(0, 8))) for _ in range(1500)]
    names = ["x" * shared + end + "y" * 300 * (len(end) % 2) for end in ends]
    t = te.from_table({"name": names}, "name", engine=tiny)
    assert t.labels["name"].tolist() == sorted(set(names))
    assert t.todense().tolist() == list(map(names.count, sorted(set(names))))


PEAK = """
    import sys, numpy as np, pyarrow as pa, pyarrow.parquet as pq, tensor_engine as te

    for count in (300, 16_000):
        letters = np.random.default_rng(0).integers(97, 123, (count, 5000), np.uint8)
        letters[::2, :-20] = 97
        table = pa.table({"name": pa.array(letters.view("S5000")[:, 0]).cast(pa.string())})
        pq.write_table(table, path := f"{sys.argv[1]}/{count}", row_group_size=1000, write_batch_size=100)
        engine = te.Engine(memory="64MiB", scratch=sys.argv[1], workers=int(sys.argv[2]))
        peak = watch()
        for number, rows in enumerate([path, table.to_reader(100)]):
            assert te.from_table(rows, "name", store=f"{path}-{number}.tensor", engine=engine).shape == (count,)
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("workers", [2, 8])
def test_more_labels_than_the_budget_stay_within_it(scratch, workers):
    assert max(printed(PEAK, scratch, workers)) <= 1.1 * 64
