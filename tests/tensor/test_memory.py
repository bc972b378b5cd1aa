"""The memory promise on skewed input, in a fresh process. benchmarks/memory.py measures it at full size."""

import sys

import pytest

import tensor_engine as te
from tests.peaks import printed

CODE = """
    import sys, numpy as np, zarr, tensor_engine as te

    def jobs(blocks):
        random, engine = np.random.default_rng(0), te.Engine(memory="16MiB", scratch=sys.argv[1])
        one = np.full((10_000, 2), 5)
        yield te.sorted_coords((one for _ in range(4 * blocks)), (9, 9), engine=engine)
        row = (one * [1, 0] + random.integers(0, [1, 2**40], one.shape) for _ in range(blocks))
        yield te.sorted_coords(row, (9, 2**40), engine=engine)
        source = zarr.create_array({}, shape=(1000, 4000), chunks=(1000, 100), dtype="f8")
        points = (random.integers(0, source.shape, one.shape) for _ in range(blocks // 2))
        yield te.sorted_values(source, points, engine=engine)

    for blocks in (90, 400):
        peak = watch()
        for stream in jobs(blocks):
            for _ in stream:
                pass
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_point_one_row_and_one_slab_stay_within_the_budget(scratch):
    assert max(printed(CODE, scratch)) <= 1.1 * 16


SHORT_RUNS = """
    import sys, numpy as np, tensor_engine as te

    shape, random = (2000, 5000, 1000), np.random.default_rng(0)
    te.from_coords(random.integers(0, shape, (5 * 10**5, 3)), np.float32(1), shape, store=sys.argv[1] + "/t")
    column = te.open(sys.argv[1] + "/t", engine=te.Engine(memory="16MiB", scratch=sys.argv[1]))[..., 0].reshape(-1, 1)
    for _ in range(2):
        peak = watch()
        for _ in (column @ column.T).blocks():
            pass
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_short_runs_do_not_grow_the_heap(scratch):
    assert max(printed(SHORT_RUNS, scratch)) <= 1.1 * 16


MANY = """
    import sys, threading, numpy as np, tensor_engine as te

    shape = (2000, 5000, 1000)
    points = np.random.default_rng(0).integers(0, shape, (200_000, 3))
    te.from_coords(points, np.float32(1), shape, store=sys.argv[1] + "/t")
    engine = te.Engine(memory="16MiB", scratch=sys.argv[1])
    t = te.open(sys.argv[1] + "/t", engine=engine)
    makers = [t.blocks, t.T.blocks, lambda: te.sorted_coords(iter(np.split(points, 40)), shape, engine=engine)]

    def opened(make, count):
        streams = []
        for _ in range(count):
            streams.append(iter(make()))
            next(streams[-1])

    def in_turn(make, count):
        streams = [iter(make()) for _ in range(count)]
        while streams := [stream for stream in streams if next(stream, None) is not None]:
            pass

    def in_threads(make, count):
        threads = [threading.Thread(target=in_turn, args=(make, 1)) for _ in range(count)]
        for step in threading.Thread.start, threading.Thread.join:
            list(map(step, threads))

    for count in 1, int(sys.argv[3]):
        peak = watch()
        for make in makers:
            globals()[sys.argv[2]](make, count)
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("way", "count"), [("opened", 80), ("in_turn", 16), ("in_threads", 8)])
def test_one_budget_covers_all_the_streams_of_an_engine(scratch, way, count):
    assert max(printed(MANY, scratch, way, count)) <= 1.1 * 16


def test_more_open_streams_than_the_budget_covers_are_refused(engine):
    t = te.asarray([1, 2], engine=engine)
    streams = [iter(t.blocks()) for _ in range(128)]
    with pytest.raises(te.BudgetError, match="128 streams and jobs are open"):
        t.todense()
    assert len(list(streams.pop())) == 1
    assert t.todense().tolist() == [1, 2]
