import statistics
from collections import defaultdict
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.execute.flow import result_partitions
from tensor_engine.execute.sort import sorter
from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.model.block import Block, Schema, batches, concatenate
from tensor_engine.model.casts import checked_cast
from tensor_engine.model.duplicates import duplicates_aggregator
from tensor_engine.model.space import KeySpace
from tensor_engine.runtime.budget import Lifetime
from tensor_engine.runtime.job import Job
from tensor_engine.runtime.partition import Partition
from tensor_engine.runtime.schedulers import Threads
from tensor_engine.storage import LocalStorage
from tensor_engine.store import StoredPart, writing
from tensor_engine.store.blocks import codec
from tensor_engine.store.blocks.writer import deliver
from tests.plan.plans import counting
from tests.support import assert_same, distinct, random_points

SHAPES = [(70, 50), (2**20, 2**40), (2**62, 2**62, 3)]
MODELS = {
    "sum": sum,
    "min": min,
    "max": max,
    "mean": statistics.fmean,
    "count": len,
    "first": lambda values: values[0],
    "last": lambda values: values[-1],
}


def _read(block, task):
    return batches([block], 100)


def sort(engine, shape, points, values=None, duplicates="sum", dtype=None, length=None, known=True):
    """The points and values that come out, and the job's counts."""
    space = KeySpace(shape)
    block = Block(space.encode(np.asarray(points)))
    count = len(block) if known else None
    aggregator = None if values is None else duplicates_aggregator(duplicates, space, values.dtype, dtype, count)
    schema = Schema.of(space, *(aggregator.fields if aggregator else ()))
    block = aggregator.lift(Block(block.keys, values)) if aggregator else block
    with Job(engine) as job:
        sorter = Sorter(job, schema, aggregator and aggregator.combine, count)
        scan = sorter.sort(
            Partition(partial(_read, some), len(some)) for some in batches([block], length or sorter.run_length)
        )
        found = concatenate(list(deliver(job, "merge", result_partitions(job, scan, schema), schema)))
    return space.decode(found.keys), aggregator and aggregator.finish(found).values, job.counts


def repeated_points(seed, shape, count, skew):
    cells, random = random_points(seed, shape, count), np.random.default_rng(seed)
    points = cells[(random.zipf(1.3, count) if skew == "zipf" else random.integers(0, count // 2 + 1, count)) % count]
    return points[np.lexsort(points.T[::-1])] if skew == "sorted" else points


def model(points, values, duplicates):
    groups = defaultdict(list)
    for point, value in zip(map(tuple, points.tolist()), values.tolist(), strict=True):
        groups[point].append(value)
    return [MODELS[duplicates](groups[point]) for point in sorted(groups)]


@given(
    st.sampled_from(SHAPES),
    st.sampled_from([1, 300, 3000]),
    st.sampled_from(["uniform", "zipf", "sorted"]),
    st.sampled_from(list(MODELS)),
    st.sampled_from(["i4", "i8", "f8"]),
    st.booleans(),
)
def test_policies_match_a_dict(tiny, shape, count, skew, duplicates, dtype, known):
    points, values = repeated_points(0, shape, count, skew), np.random.default_rng(1).permutation(count).astype(dtype)
    coords, found, _ = sort(tiny, shape, points, values, duplicates, known=known)
    assert_same(coords, distinct(points))
    assert found.tolist() == model(points, values, duplicates)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("duplicates", ["first", "last"])
def test_several_passes_keep_the_input_order(tiny, shape, duplicates):
    points, values = repeated_points(0, shape, 3000, "uniform"), np.arange(3000)
    _, found, counts = sort(tiny, shape, points, values, duplicates, length=70)
    assert found.tolist() == model(points, values, duplicates)
    assert counts["merge_passes"] >= 3 and counts["runs"] == 43 and counts["bytes_spilled"]


@settings(max_examples=15)
@given(st.sampled_from(SHAPES), st.sampled_from(["uniform", "zipf", "sorted"]), st.integers(0, 9))
def test_keys_alone(tiny, shape, skew, seed):
    points = repeated_points(seed, shape, 8000, skew)
    assert_same(sort(tiny, shape, points)[0], distinct(points))


def test_sorted_input_is_not_merged(tiny):
    counts = sort(tiny, (10**6,), np.arange(30_000)[:, None])[2]
    assert counts["runs"] > 5 and counts["merge_passes"] == 0


def test_the_same_sort_on_worker_processes(on_cluster):
    points, values = repeated_points(0, SHAPES[2], 5000, "zipf"), np.arange(5000)
    _, found, counts = sort(on_cluster, SHAPES[2], points, values, "last", length=700)
    assert found.tolist() == model(points, values, "last") and counts["runs"] == 8


@pytest.mark.parametrize("length", [1, 3])
def test_only_an_integer_total_has_to_fit(tiny, length):
    total = partial(sort, tiny, (5, 5), [[1, 2]] * 3, length=length)
    assert_same(total(np.array([100, 100, -100], "i1"))[1], np.array([100], "i1"))
    assert total(np.array([2**63 - 1, 2**63 - 1, -(2**63)]))[1].tolist() == [2**63 - 2]
    assert total(np.array([200, 100, 0], "u1"), dtype=np.dtype("i8"))[1].tolist() == [300]
    for values in (np.array([200, 100, 0], "u1"), np.array([2**64 - 1, 1, 0], "u8"), np.array([-(2**63), -1, 0])):
        with pytest.raises(OverflowError, match=r"\(1, 2\).*dtype="):
            total(values)


def test_floats_are_summed_in_double_precision(tiny):
    assert sort(tiny, (1,), [[0]] * 3, np.array([2**24, 1, 1], "f4"), length=1)[1].tolist() == [2**24 + 2]


@pytest.mark.parametrize("length", [1, 3])
def test_a_refused_duplicate_is_named(tiny, length):
    with pytest.raises(te.DuplicateError, match=r"\(4, 2\)"):
        sort(tiny, (5, 5), [[4, 2], [0, 0], [4, 2]], np.ones(3), "error", length=length)


@pytest.mark.parametrize(
    ("value", "dtype"), [(256, "u1"), (-1, "u8"), (1.5, "i4"), (np.nan, "i4"), (2.0**63, "i8"), (1j, "f8")]
)
def test_a_cast_never_changes_a_value(value, dtype):
    with pytest.raises((ValueError, OverflowError), match="Value 1 is"):
        checked_cast(np.array([0, value]), np.dtype(dtype), "Value {}".format)


@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u4"])
def test_sums_of_short_integers_are_checked_against_their_type(tiny, dtype, known):
    limits, points = np.iinfo(dtype), np.zeros((2001, 1), int)
    values = np.full(2001, limits.max, dtype)
    assert sort(tiny, (5,), points, values, dtype=np.dtype("u8"), known=known)[1].tolist() == [2001 * limits.max]
    with pytest.raises(OverflowError, match=f"The sum at .0,. is {2001 * limits.max}"):
        sort(tiny, (5,), points, values, known=known)
    if limits.min:
        values[1001:] *= -1
        assert sort(tiny, (5,), points, values, known=known)[1].tolist() == [limits.max]
        with pytest.raises(OverflowError, match=f"is {-limits.max},"):
            sort(tiny, (5,), points, -values, dtype=np.dtype("u8"), known=known)


def test_values_beyond_their_declared_type_never_wrap():
    aggregator = duplicates_aggregator("sum", KeySpace((5,)), np.dtype("i4"), np.dtype("i8"), 4)
    with pytest.raises(ValueError, match="declared type"):
        aggregator.lift(Block(np.zeros(4, "u4"), np.full(4, 2**62)))


@pytest.fixture
def chunks_read(monkeypatch):
    """Collect the chunks of each read from a part. Compiled code is kept from reading any by itself."""
    check, found = codec.Chunks.check, []
    monkeypatch.setattr(LocalStorage, "local_path", lambda *_: None)
    monkeypatch.setattr(codec.Chunks, "check", lambda chunks: found.append(chunks._replace(data=None)) or check(chunks))
    return found


def test_cutting_the_merge_reads_no_block(scratch, chunks_read):
    """Each block is read for the merge, and one of each run is read again where a partition ends."""
    with te.Engine(memory="16MiB", scratch=scratch, workers=2) as engine:
        counts = sort(engine, SHAPES[1], random_points(0, SHAPES[1], 10**6))[2]
    assert (
        counts["bytes_spilled"]
        <= sum(chunks.places[:, 1].sum() for chunks in chunks_read)
        < 1.8 * counts["bytes_spilled"]
    )


@pytest.mark.parametrize(("runs", "passes"), [(10, 1), (140, 1), (200, 2), (600, 2)])
def test_the_longer_blocks_of_the_first_runs_fit_the_merge(scratch, runs, passes):
    space, points = KeySpace(SHAPES[1]), random_points(0, SHAPES[1], 16 * 2**17 + 40 * runs)
    keys, lengths = space.encode(points), [2**17] * min(16, runs) + [40] * (runs - 16)
    blocks = [Block(some) for some in np.split(keys, np.cumsum(lengths))[:-1]]
    with te.Engine(memory="128MiB", scratch=scratch, workers=2) as engine, Job(engine) as job:
        room = job.local_task().hold(job.room(Lifetime.JOB), Lifetime.JOB)
        sorter = Sorter(job, schema := Schema.of(space), None, None)
        scan = sorter.sort(Partition(lambda task, block=block: iter([block]), len(block)) for block in blocks)
        found = concatenate(list(deliver(job, "merge", result_partitions(job, scan, schema), schema)))
        assert room and scan.memory <= job.memory // 4 and job.counts["merge_passes"] == passes
    assert np.array_equal(found.keys, np.unique(keys[: sum(lengths)]))


def test_partitions_of_uneven_lengths_merge_in_one_pass(engine):
    space, points = KeySpace(SHAPES[1]), random_points(0, SHAPES[1], 10**6)
    with Job(engine) as job:
        sorter = Sorter(job, Schema.of(space), None, len(points))
        pairs = batches([Block(space.encode(points))], sorter.run_length)
        blocks = [some for pair in pairs for some in (pair[:-100], pair[-100:])]
        sorter.sort(Partition(lambda task, block=block: iter([block]), len(block)) for block in blocks)
    assert job.counts["runs"] == len(blocks) > 12 and job.counts["merge_passes"] == 1


def test_where_requests_are_slow_two_passes_read_many_blocks_at_once(scratch, monkeypatch):
    monkeypatch.setattr(Threads, "min_read", 2**9)
    monkeypatch.setattr(sorter, "_RUN_LENGTH", (3000, 3000))
    monkeypatch.setattr(sorter, "_FAN_IN", (256, 16))
    monkeypatch.setattr(sorter, "_BLOCK_BYTES", (2**9, 2**10))
    points, requests = random_points(0, SHAPES[1], 300_000), counting(monkeypatch, StoredPart, "_request")
    with te.Engine(memory="16MiB", scratch=scratch, workers=2) as engine:
        monkeypatch.setattr(Job, "room", lambda job, lifetime: 0)
        stream = te.sorted_coords(points, SHAPES[1], engine=engine)
        assert_same(stream.collect(), distinct(points))
    assert stream.stats.merge_passes == 2 and 0 < len(requests) < 2 * len(points) / 128 / 10


def test_tasks_that_store_a_wide_merge_read_little_in_vain(scratch, monkeypatch, chunks_read):
    """A part is far shorter here than the blocks of all runs together."""
    monkeypatch.setattr(writing, "_PART_ENTRIES", (2**12, 2**12))
    points = random_points(0, SHAPES[1], 10**6)
    with te.Engine(memory="16MiB", scratch=scratch, workers=2) as engine:
        t = te.from_coords(points, 1.0, SHAPES[1], store=scratch.parent / "wide.tensor", engine=engine)
        assert t.nnz <= sum(chunks.length for chunks in chunks_read) // 2 < 1.3 * len(points)
