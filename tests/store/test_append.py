import dataclasses
import math
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import tensor_engine as te
from tests.store.model import SETTLE, Watched, columns, settled
from tests.support import entries_of, files_under, random_points

pytestmark = pytest.mark.usefixtures("no_fsync")


def test_against_a_dict(serial, tmp_path):
    batches = st.dictionaries(st.tuples(st.integers(0, 3), st.integers(0, 3)), st.integers(-90, 90), max_size=6)

    class Machine(RuleBasedStateMachine):
        @initialize(dtype=st.sampled_from(["int8", "int64", "float32"]), large=st.booleans())
        def build(self, dtype, large):
            self.path, self.dtype, self.ids = tempfile.mkdtemp(dir=tmp_path), dtype, {}
            self.cells = dict.fromkeys(np.ndindex(4, 12), 50) if large else {}
            self.tensor = te.from_coords(*columns(self.cells), (4, 12), dtype=dtype, store=self.path, engine=serial)
            self.history, self.oldest = {}, 1

        @rule(
            batch=batches,
            existing=st.sampled_from(["sum", "sum", *SETTLE, "error"]),
            growth=st.sampled_from([(0, 0), (0, 0), (1, 0), (0, 1), (2**31, 0), (0, 2**40)]),
            commit_id=st.sampled_from([None, None, None, "a", "b", "c"]),
        )
        def append(self, batch, existing, growth, commit_id):
            shape = tuple(np.add(self.tensor.shape, growth).tolist())
            if any(growth):
                batch = batch | {(shape[0] - 1, shape[1] - 1): 1}

            def call():
                return self.tensor.append(*columns(batch), existing=existing, shape=shape, commit_id=commit_id)

            cells = settled(self.cells, batch, existing.replace("error", "keep"))
            if self.ids.get(commit_id) == batch:
                assert call().version == self.tensor.version
            elif commit_id in self.ids:
                with pytest.raises(ValueError, match="for other data"):
                    call()
            elif existing == "error" and batch.keys() & self.cells.keys():
                with pytest.raises(te.DuplicateError):
                    call()
            elif self.dtype == "int8" and not all(-128 <= value < 128 for value in cells.values()):
                with pytest.raises(OverflowError):
                    call()
            else:
                self.tensor, self.cells = call(), cells
                self.ids |= {commit_id: batch} if commit_id else {}
                assert self.tensor.shape == shape

        @rule(batches=st.lists(batches, min_size=2, max_size=4), existing=st.sampled_from(list(SETTLE)))
        def append_several(self, batches, existing):
            for batch in batches:
                self.append(batch, existing, (0, 0), None)

        @rule(batch=st.none() | batches)
        def overwrite(self, batch):
            if batch is not None:
                self.tensor = te.from_coords(*columns(batch), (4, 12), dtype=self.dtype, engine=serial)
                self.cells, self.ids = batch, {}
            self.tensor = self.tensor.save(self.path, overwrite=True)

        @rule(pick=st.integers(0, 20))
        def reopen(self, pick):
            self.tensor = te.open(self.path, engine=serial)
            version = list(self.history)[pick % len(self.history)]
            if version < self.oldest:
                with pytest.raises(te.ConflictError):
                    te.open(self.path, version=version)
            else:
                assert entries_of(te.open(self.path, version=version, engine=serial)) == self.history[version]

        @rule(days=st.integers(0, 1))
        def vacuum(self, days):
            te.vacuum(self.path, older_than=timedelta(days))
            self.oldest = self.oldest if days else self.tensor.version
            te.verify(self.path, engine=serial)

        @invariant()
        def agrees(self):
            assert entries_of(self.tensor) == self.cells
            self.history[self.tensor.version] = self.cells

    run_state_machine_as_test(Machine, settings=settings(stateful_step_count=12))


@pytest.mark.parametrize("ways", [["sum"], ["min"], ["keep"], list(SETTLE)])
@pytest.mark.parametrize("step", [1, 2**61 // 100])
def test_layers_of_many_blocks(tiny, path, ways, step):
    random = np.random.default_rng(0)
    cells, tensor = {}, te.from_coords([], [], (1, 1), dtype="int32", store=path, engine=tiny)
    for number, count in enumerate([1500, 400, 100, 100, 30, 200, 10, 500]):
        shape, existing = (60 + number, 70 + number), ways[number % len(ways)]
        points = (random_points(number, shape, count) * [1, step]).tolist()
        batch = dict(zip(map(tuple, points), random.integers(-99, 99, count).tolist(), strict=True))
        tensor = tensor.append(*columns(batch), existing=existing, shape=(shape[0], shape[1] * step))
        cells = settled(cells, batch, existing)
        assert entries_of(tensor) == cells


def test_duplicates_are_settled_before_stored_values(engine, path):
    tensor = te.from_coords([[0], [1]], [10, 10], 3, store=path, engine=engine)
    assert tensor.append([[0], [0], [2]], [3, 5, 1], duplicates="max").todense().tolist() == [15, 10, 1]


def test_booleans_and_nan(engine, tmp_path):
    flags = te.from_coords([0, 1, 2], [True, False, False], 3, store=tmp_path / "a", engine=engine)
    assert flags.append([0, 1], [True, True]).todense().tolist() == [True, True, False]
    numbers = te.from_coords([0, 1, 2], [np.nan, 1, 2], 3, store=tmp_path / "b", engine=engine)
    np.testing.assert_equal(numbers.append([0, 1], [0, np.nan], existing="max").todense(), [np.nan, np.nan, 2])


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_sums_reach_the_limit_of_their_type_and_no_further(engine, path, dtype):
    most = np.iinfo(dtype).max
    tensor = te.from_coords(np.arange(9), np.full(9, most - 1, dtype), 9, store=path, engine=engine).append([4], [1])
    with pytest.raises(OverflowError, match=r"\(4,\)"):
        tensor.append([4], [1])
    assert entries_of(te.open(path, engine=engine))[4,] == most


@pytest.mark.slow
def test_a_thousand_small_appends_leave_few_layers(serial, path):
    tensor = te.from_coords(np.arange(0, 10**5, 5), 1, 10**5, store=path, engine=serial)
    dense, written = tensor.todense(), 0
    for number, points in enumerate(batches := np.random.default_rng(0).integers(0, 10**5, (1000, 4))):
        tensor = tensor.append(points, 1, commit_id=str(number))
        np.add.at(dense, points, 1)
        layers = tensor._snapshot.manifest.layers
        written += layers[-1].entries
        assert len(layers) <= 2 + math.log2(4000)
        if number % 100 == 99:
            te.vacuum(path, older_than=timedelta(0))
    assert written < 4000 * math.log2(1000)
    assert (tensor.todense() == dense).all()
    assert len(files_under(path)) < 120
    assert [tensor.append(batches[old], 1, commit_id=str(old)).version for old in (0, 500, 999)] == [1001] * 3
    te.verify(path, engine=serial)


def test_opening_and_appending_read_no_stored_entries(engine, path):
    te.from_coords(np.arange(10**5), 1.0, 10**5, store=path, engine=engine)
    read = []

    class Recording(Watched):
        def around(self, operation, name, call):
            read.extend([name] * (operation == "read"))
            return call()

    te.open(Recording(path), engine=engine).append([5, 50_000], [1.0, 2.0])
    assert set(read) == {"zarr.json", "versions/1.json"}


def test_a_retry_counts_once(engine, path):
    first = te.from_coords([[0]], [1], 2, store=path, engine=engine)
    second = first.append([[0]], [5], commit_id="monday")
    third = second.append([[1]], [7])

    for base in (first, second, third):
        again = base.append(iter([[[0]]]), 5, commit_id="monday")
        assert (again.version, entries_of(again)) == (3, {(0,): 6, (1,): 7})


def test_the_count_passes_two_to_the_31(engine, path):
    node = te.from_coords([[0], [1]], [1, 2], 2**40, store=path, engine=engine)._snapshot
    layers = [dataclasses.replace(node.manifest.layers[0], entries=2**31 - 1)]
    (path / "versions/1.json").write_bytes(dataclasses.replace(node.manifest, entries=2**31 - 1, layers=layers).dump())
    apart = te.open(path, engine=engine).append([[2**35], [2**36]], [3, 4])
    assert te.open(path).nnz == 2**31 + 1
    overlapping = apart.append([[1], [7]], [5, 6])
    assert overlapping.nnz == 2**31 + 2
    assert overlapping.blocks().collect()[1].tolist() == [1, 7, 6, 3, 4]


@pytest.mark.parametrize(
    ("coords", "values", "options", "error", "message"),
    [
        ([[0, 0]], [1], {"shape": (1, 9)}, ValueError, "only grow"),
        ([[0, 0]], [1], {"shape": (2, 2, 2)}, ValueError, "only grow"),
        ([[0, 0]], [1], {"existing": "add"}, ValueError, "existing must be"),
        ([[0, 0]], [1], {"commit_id": 7}, TypeError, "string"),
        ([[1, 1]], [1], {"existing": "error"}, te.DuplicateError, r"\(1, 1\)"),
        ([[0, 2]], [1], {}, te.CoordinateError, "axis 1"),
        ([[0, 0]], [1.5], {}, ValueError, "1.5"),
        ([[0, 0]], [1, 2], {}, ValueError, "one value per point"),
    ],
)
def test_a_bad_append_changes_nothing(engine, path, coords, values, options, error, message):
    tensor = te.from_coords([[1, 1]], [1], (2, 2), store=path, engine=engine)
    before = files_under(path)
    with pytest.raises(error, match=message):
        tensor.append(coords, values, **options)
    assert files_under(path) == before


def test_only_a_stored_tensor_takes_appends(engine):
    with pytest.raises(ValueError, match="save"):
        te.from_coords([[1]], [1], 2, engine=engine).append([[0]], [1])


@pytest.mark.parametrize("is_retry", [False, True])
def test_appends_to_different_stores_do_not_wait_for_each_other(engine, tmp_path, is_retry):
    both = threading.Barrier(2)

    def batch():
        both.wait(30)
        yield np.array([1])

    def append(name):
        tensor = te.from_coords([0], [1], 2, store=tmp_path / name, engine=engine)
        if is_retry:  # Then the batch is read for its checksum.
            tensor = tensor.append([1], 5, commit_id="day")
        return entries_of(tensor.append(batch(), 5, commit_id="day"))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(append, "ab")) == [{(0,): 1, (1,): 5}] * 2
