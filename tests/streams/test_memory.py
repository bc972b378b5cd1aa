"""The memory promise on skewed input, in a fresh process. benchmarks/memory.py measures it at full size."""

import sys

import pytest

from tests.support import run_python

CODE = """
    import re, sys, numpy as np, zarr, tensor_engine as te
    from tensor_engine.runtime.machine import return_freed_memory

    def status(field):
        return int(re.findall(field + r":\\s*(\\d+)", open("/proc/self/status").read())[0]) / 1024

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
        return_freed_memory()
        idle = status("VmRSS")
        open("/proc/self/clear_refs", "w").write("5")
        for stream in jobs(blocks):
            for _ in stream:
                pass
    print(status("VmHWM") - idle)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_one_point_one_row_and_one_slab_stay_within_the_budget(scratch):
    assert float(run_python(CODE, scratch)) <= 1.1 * 16


SHORT_RUNS = """
    import re, sys, numpy as np, tensor_engine as te
    from tensor_engine.runtime.machine import return_freed_memory

    def status(field):
        return int(re.findall(field + r":\\s*(\\d+)", open("/proc/self/status").read())[0]) / 1024

    shape, random = (2000, 5000, 1000), np.random.default_rng(0)
    te.from_coords(random.integers(0, shape, (5 * 10**5, 3)), np.float32(1), shape, store=sys.argv[1] + "/t")
    column = te.open(sys.argv[1] + "/t", engine=te.Engine(memory="16MiB", scratch=sys.argv[1]))[..., 0].reshape(-1, 1)
    for _ in range(2):
        return_freed_memory()
        idle = status("VmRSS")
        open("/proc/self/clear_refs", "w").write("5")
        for _ in (column @ column.T).blocks():
            pass
    print(status("VmHWM") - idle)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_short_runs_do_not_grow_the_heap(scratch):
    assert float(run_python(SHORT_RUNS, scratch)) <= 1.1 * 16
