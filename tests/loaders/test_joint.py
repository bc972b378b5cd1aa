import pickle
import tracemalloc

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tensor_engine as te
from tests.support import assert_same, run_python

ORDERS = ["sequential", "shuffle", "bootstrap"]


def sparse_values(shape, density=0.3, dtype="f4"):
    random = np.random.default_rng(0)
    return (random.integers(1, 100, shape) * (random.random(shape) < density)).astype(dtype)


def mapped(folder, array):
    np.save(folder / "array.npy", array)
    return np.load(folder / "array.npy", mmap_mode="r")


def drawn(loader):
    return np.concatenate([np.empty(0, np.int64), *(batch.rows for batch in loader)])


def chunked(array, rows):
    return zarr.create_array({}, data=array, chunks=(rows, *(-(-size // 2) for size in array.shape[1:])))


KINDS = {
    "numpy": lambda array, folder, engine: array,
    "fortran": lambda array, folder, engine: np.asfortranarray(array).astype(">f4"),
    "memmap": lambda array, folder, engine: mapped(folder, array),
    "fortran memmap": lambda array, folder, engine: mapped(folder, np.asfortranarray(array).astype(">f4")),
    "zarr": lambda array, folder, engine: chunked(array, 37),
    "one chunk": lambda array, folder, engine: chunked(array, len(array)),
    "dask": lambda array, folder, engine: da.from_array(array, ((7, 293, 1700), 5)),
    "view": lambda array, folder, engine: te.open_dense(chunked(array.reshape(-1, 5), 99)).reshape(array.shape),
    "csr": lambda array, folder, engine: sp.csr_array(array),
    "coo matrix": lambda array, folder, engine: sp.coo_matrix(array),
    "tensor": lambda array, folder, engine: te.asarray(array, engine=engine),
    "stored": lambda array, folder, engine: te.asarray(array, engine=engine).save(folder / "store"),
    "appended": lambda array, folder, engine: (
        te.asarray(array[:900], engine=engine)
        .save(folder / "store")
        .append(np.argwhere(array[900:]) + np.array([900, 0]), array[900:][array[900:] != 0], shape=array.shape)
    ),
}


@pytest.fixture
def small(scratch, tiny):
    """A few hundred short rows make a window."""
    with te.Engine(memory="256KiB", scratch=scratch, workers=2) as engine:
        yield engine


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", KINDS)
def test_batches_hold_the_rows_that_they_name(tmp_path, small, kind, order):
    array, labels = sparse_values((2000, 12 if kind != "view" else 15)), np.arange(2000)
    if kind in ("memmap", "fortran memmap", "view", "one chunk"):  # their chunks need more
        small = te.Engine(memory="3MiB" if kind == "view" else "1MiB", scratch=tmp_path, workers=2)
    source = KINDS[kind](array, tmp_path, small)
    loader = te.JointLoader([source], outputs=[labels], batch_size=96, order=order, seed=1, engine=small)
    batches = list(loader)
    assert [len(batch.rows) for batch in batches] == [96] * 20 + [96 if order == "bootstrap" else 80]
    assert len(loader) == 21
    for batch in batches:
        assert_same(batch.inputs[0], array[batch.rows])
        assert_same(batch.outputs[0], batch.rows)
    rows = drawn(batches)
    assert np.array_equal(rows, labels) == (order == "sequential")
    assert np.array_equal(np.sort(rows), labels) == (order != "bootstrap")


def test_modalities_stay_aligned(tmp_path, small):
    counts, image, mask = (
        sparse_values((1500, 30)),
        sparse_values((1500, 2, 3), 1, "i2"),
        sparse_values((1500, 30)) > 50,
    )
    loader = te.JointLoader(
        [te.asarray(counts, engine=small), chunked(image, 64)],
        input_nulls=[sp.csc_array(mask), None],
        output_nulls=(None, te.asarray(image > 90, engine=small)),
        batch_size=700,  # longer than a window
        sparse_format="csr",
    )
    for batch in loader:
        assert batch.outputs == [None, None] and batch.input_nulls[1] is batch.output_nulls[0] is None
        assert_same(batch.inputs[1], image[batch.rows])
        expected = counts, mask, image.reshape(-1, 6) > 90
        for actual, array in zip((batch.inputs[0], batch.input_nulls[0], batch.output_nulls[1]), expected, strict=True):
            assert isinstance(actual, sp.csr_array) and actual.indices.dtype == np.int32
            actual.check_format()
            assert_same(actual.toarray(), array[batch.rows])


@pytest.mark.parametrize("dtype", ["?", "u1", "f2", "i8", "c16"])
@pytest.mark.parametrize("shape", [(50,), (50, 3, 4), (50, 0)])
def test_types_axes_and_fill_values(engine, shape, dtype):
    array = sparse_values(shape, dtype=dtype)
    tensor = te.from_coords(
        np.argwhere(array), array[array != 0], shape, fill_value=1, duplicates="last", engine=engine
    )
    (batch,) = te.JointLoader([tensor], batch_size=50)
    assert_same(batch.inputs[0], np.where(array, array, np.ones_like(array))[batch.rows])


@pytest.mark.parametrize("width", [2**31 - 1, 2**31, 2**62])
def test_wide_rows(engine, width):
    points = [[0, width - 1], [4, 0], [4, 7], [99, width - 2]]
    (batch,) = te.JointLoader(
        [te.from_coords(points, [1, 2, 3, 4], (100, width), engine=engine)], batch_size=100, sparse_format="csr"
    )
    found = batch.inputs[0].tocoo()
    entries = zip(batch.rows[found.row].tolist(), found.col.tolist(), found.data.tolist(), strict=True)
    assert sorted(entries) == [(*point, value) for value, point in enumerate(points, 1)]


def test_scipy_duplicates_are_summed_and_the_input_is_kept():
    matrix = sp.csr_array(([1, 2, 4], [1, 0, 1], [0, 3]), shape=(1, 2))
    assert next(iter(te.JointLoader([matrix], batch_size=1))).inputs[0].tolist() == [[2, 5]]
    assert matrix.data.tolist() == [1, 2, 4]


@given(
    st.integers(0, 12) | st.integers(500, 1500),
    st.sampled_from([1, 3, 64, 2000]),
    st.integers(1, 5),
    st.sampled_from(ORDERS),
    st.booleans(),
    st.booleans(),
)
def test_ranks_share_an_epoch_evenly(small, count, size, ranks, order, drop_last, on_disk):
    size, array = max(size, count // 50), np.arange(1, count + 1)
    source = te.asarray(array, engine=small) if on_disk else array
    options = {"batch_size": size, "order": order, "seed": 3, "drop_last": drop_last, "world_size": ranks}
    engines = [small, None]  # ranks agree even if their budgets differ
    loaders = [te.JointLoader([source], rank=r, engine=engines[r % 2] or te.Engine(), **options) for r in range(ranks)]
    epochs = [list(loader) for loader in loaders]
    share = -(-count // ranks)
    if order == "bootstrap":
        lengths = [size] * -(-share // size)
    elif drop_last:
        lengths = [size] * (count // ranks // size)
    else:
        lengths = [min(size, share - start) for start in range(0, share, size)]
    for loader, batches in zip(loaders, epochs, strict=True):
        assert [len(batch.rows) for batch in batches] == lengths and len(loader) == len(lengths)
        assert all(np.array_equal(batch.inputs[0], batch.rows + 1) for batch in batches)
    rows = np.concatenate(list(map(drawn, epochs)))
    if order != "bootstrap":
        assert len(set(rows)) == (len(rows) if drop_last else count)
    if order == "sequential" and not drop_last:
        assert np.array_equal(rows, np.arange(len(rows)) % max(count, 1))


def test_five_rows_on_two_ranks():
    loaders = [te.JointLoader([np.arange(5)], batch_size=1, seed=0, rank=rank, world_size=2) for rank in (0, 1)]
    assert [len(list(loader)) for loader in loaders] == [3, 3]


@pytest.mark.parametrize("order", ["shuffle", "bootstrap"])
@pytest.mark.parametrize("kind", ["numpy", "zarr", "tensor"])
def test_the_seed_and_the_epoch_decide_the_order(tmp_path, small, kind, order):
    usual = KINDS[kind](sparse_values((2000, 12)), tmp_path, small)

    def loader(seed, engine):
        source = KINDS[kind](sparse_values((2000, 12)), tmp_path, engine) if engine is not small else usual
        return te.JointLoader([source], batch_size=100, order=order, seed=seed, engine=small if seed else engine)

    first = loader(7, small)
    epochs = [drawn(first) for _ in range(3)]
    assert not np.array_equal(epochs[0], epochs[1]) and not np.array_equal(epochs[0], drawn(loader(8, small)))
    with te.Engine() as roomy:  # under which a tensor is laid out in another way
        again = loader(7, roomy)
        again.set_epoch(1)
        assert_same(drawn(again), epochs[1])
        assert_same(drawn(pickle.loads(pickle.dumps(again))), epochs[2])
    assert not np.array_equal(*(next(iter(loader(None, small))).rows for _ in range(2)))


def test_threads_and_clusters_do_not_change_the_order(tmp_path, on_cluster):
    array = sparse_values((30_000, 40), 0.8)
    sources = [te.asarray(array).save(tmp_path / "store"), mapped(tmp_path, array)]
    orders = []
    for engine in (
        on_cluster,
        te.Engine(memory="16MiB", workers=4),
        te.Engine(memory="16MiB", scheduler="synchronous"),
    ):
        batches = list(te.JointLoader(sources, batch_size=1000, seed=0, engine=engine))
        assert all(np.array_equal(each, array[batch.rows]) for batch in batches for each in batch.inputs)
        orders.append(drawn(batches).tolist())
    assert orders[0] == orders[1] == orders[2]


def test_rows_on_disk_are_mixed_and_the_bootstrap_is_fair(tmp_path, engine):
    source = mapped(tmp_path, np.zeros((100_000, 50), "f4"))
    batches = list(te.JointLoader([source], batch_size=500, seed=0, engine=engine))
    assert np.mean([len(set(batch.rows // 10_000)) for batch in batches]) > 9.5  # of ten classes that lie in turn
    assert abs(np.corrcoef(drawn(batches), np.arange(100_000))[0, 1]) < 0.15
    rows = drawn(te.JointLoader([source], batch_size=500, order="bootstrap", seed=0, engine=engine))
    repeats = np.bincount(np.bincount(rows, minlength=100_000))[:4] / 100_000
    np.testing.assert_allclose(repeats, np.exp(-1) / np.array([1, 1, 2, 6]), atol=0.005)  # Poisson


def test_each_chunk_is_read_once_in_an_epoch(small):
    reads = []

    def read(block):
        reads.append(int(block[0, 0]))
        return block

    source = da.from_array(np.arange(3000)[:, None], 50).map_blocks(read, meta=np.empty((0, 0), int))
    assert len(drawn(te.JointLoader([source], batch_size=64, seed=0, engine=small))) == 3000
    assert sorted(reads) == list(range(0, 3000, 50))


@pytest.mark.parametrize("order", ORDERS)
def test_skewed_rows_stay_within_the_budget(tmp_path, engine, order):
    lengths = np.append(np.full(60, 50_000), np.ones(100_000, int))
    columns = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    coords = np.repeat(np.arange(len(lengths)), lengths), columns
    tensor = te.from_coords(coords, 1.0, (len(lengths), 50_000), store=tmp_path / "store")
    size = 4 if order == "sequential" else 64
    loader = te.JointLoader([tensor], batch_size=size, order=order, seed=0, sparse_format="csr", engine=engine)
    next(iter(loader))
    tracemalloc.start()
    for batch, _ in zip(loader, range(1600 if size > 4 else 30), strict=False):
        assert np.array_equal(np.diff(batch.inputs[0].indptr), lengths[batch.rows])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < engine.memory + 64 * 50_000 * 12 * (size > 4) / 4


def test_resident_memory_over_a_mapped_file_stays_within_the_budget(tmp_path):
    program = """
        import re, sys, numpy as np, tensor_engine as te

        def status(field):
            return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

        def epoch(count):
            data = te.RecordDataset.from_file(sys.argv[1], 255, (), "float32", num_samples=count)
            loader = te.JointLoader([data.features], outputs=[data.labels], batch_size=256, engine=engine)
            assert sum(len(batch.rows) for batch in loader) == count

        engine = te.Engine(memory="32MiB")
        epoch(10)
        idle = status("VmRSS")
        open("/proc/self/clear_refs", "w").write("5")
        epoch(100_000)
        print(status("VmHWM") - idle)
    """
    (tmp_path / "records").write_bytes(bytes(1024 * 100_000))
    assert int(run_python(program, tmp_path / "records")) < 1.1 * 32 * 2**20
    (tmp_path / "records").unlink()


def test_a_row_that_cannot_fit_is_a_budget_error(engine):
    tensor = te.from_coords((np.ones(10**6, int), np.arange(10**6)), 1.0, (3, 10**6))
    with pytest.raises(te.BudgetError, match="Row 1 takes about .* memory='4.MiB'"):
        list(te.JointLoader([tensor], batch_size=1, engine=engine))


def test_passes_can_nest_and_be_abandoned(small):
    array = sparse_values((1200, 12))
    loader = te.JointLoader([te.asarray(array, engine=small)], batch_size=600)
    for outer in loader:
        for batch in (outer, *loader, next(iter(loader))):
            assert_same(batch.inputs[0], array[batch.rows])
    assert all(job._stopped.is_set() for job in small._jobs)
    started = iter(loader)
    next(started)
    small.close()
    with pytest.raises(te.TensorEngineError, match="closed"):
        list(started)


ONES = np.ones((4, 2))


@pytest.mark.parametrize(
    ("inputs", "options", "error", "message"),
    [
        ([], {}, ValueError, "at least one modality"),
        (ONES, {}, TypeError, r"write inputs=\[array\]"),
        ([ONES], {"outputs": ONES}, TypeError, r"write outputs=\[array\]"),
        ([ONES, None], {}, ValueError, r"inputs\[1\] is None"),
        ([ONES], {"input_nulls": []}, ValueError, "input_nulls has length 0 and inputs has length 1"),
        ([ONES], {"outputs": [ONES[:3]]}, ValueError, r"outputs\[0\] has 3 rows and inputs\[0\] has 4"),
        ([np.array(1)], {}, ValueError, "no axes"),
        (["file.npy"], {}, TypeError, "Open it first"),
        ([ONES], {"batch_size": 0}, ValueError, "batch_size must be at least 1"),
        ([ONES], {"batch_size": 1.5}, TypeError, "batch_size must be an integer"),
        ([ONES], {"order": "random"}, ValueError, "order must be"),
        ([ONES], {"sparse_format": "coo"}, ValueError, "sparse_format must be"),
        ([ONES], {"world_size": 2}, ValueError, "same seed"),
        ([ONES], {"world_size": 2, "rank": 2, "seed": 0}, ValueError, "rank must be below"),
        ([ONES], {"seed": -1}, ValueError, "seed must be at least 0"),
    ],
)
def test_bad_arguments(inputs, options, error, message):
    with pytest.raises(error, match=message):
        te.JointLoader(inputs, **{"batch_size": 2, **options})


def test_what_csr_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="CSR can only leave out zeros"):
        te.JointLoader([te.from_coords([[0, 0]], 1.0, (2, 2), fill_value=np.nan)], batch_size=1, sparse_format="csr")
    with pytest.raises(TypeError, match="float16, which scipy cannot hold"):
        te.JointLoader([te.asarray(ONES.astype("f2"))], batch_size=1, sparse_format="csr")


def test_one_input_and_two_targets():
    first, second = np.arange(4), np.arange(4.0) / 2
    (batch,) = te.JointLoader([ONES], outputs=[first, second], output_nulls=[None, first > 1], batch_size=4, seed=0)
    assert (len(batch.inputs), batch.input_nulls, batch.output_nulls[0]) == (1, [None], None)
    for actual, array in zip((*batch.outputs, batch.output_nulls[1]), (first, second, first > 1), strict=True):
        assert_same(actual, array[batch.rows])
    (batch,) = te.JointLoader([ONES, second], outputs=[first], batch_size=4, order="sequential")
    assert (batch.outputs[0].tolist(), batch.output_nulls) == ([0, 1, 2, 3], [None])
    with pytest.raises(ValueError, match="output_nulls has length 1 and outputs has length 2"):
        te.JointLoader([ONES], outputs=[first, second], output_nulls=[None], batch_size=4)


@pytest.mark.parametrize("form", [lambda labels: labels, pd.Series, pd.Index, pd.DataFrame])
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (pd.Categorical(["B", "T", None, "B"], ["T", "NK", "B"]), [2, 0, -1, 2]),
        (pd.Categorical(pd.array(list("baab"), "string")), [1, 0, 0, 1]),
        (pd.cut([0, 9, 9, 0], 2), [0, 1, 1, 0]),
        (pd.Categorical([10, 30, 10, 20]), [10, 30, 10, 20]),
    ],
)
def test_categories_that_are_not_numbers_come_as_codes(form, labels, expected):
    (batch,) = te.JointLoader([ONES], outputs=[form(labels)], batch_size=4, seed=0)
    assert_same(batch.outputs[0].ravel(), np.array(expected)[batch.rows])
