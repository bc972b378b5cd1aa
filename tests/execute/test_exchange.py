import dask.array as da
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st

import tensor_engine as te
from tensor_engine.execute.join import exchange
from tests.plan.plans import run_as_explained
from tests.sources.stores import Counted, in_zarr, numbered
from tests.support import assert_same, distinct, files_under, random_points


def windows(data, points, axes, window, fill):
    """From a copy with a wide margin."""
    data = np.moveaxis(data, axes, range(len(axes)))
    padded = np.pad(data, [(9, 9)] * len(axes) + [(0, 0)] * (data.ndim - len(axes)), constant_values=fill)
    cells = np.indices(window or [1] * len(axes))[:, None] + 9 + points.T.reshape(len(axes), -1, *[1] * len(axes))
    found = padded[tuple(cells)].astype(data.dtype.newbyteorder("="))
    return found if window else found.reshape(len(points), *data.shape[len(axes) :])


@given(st.lists(st.sampled_from([1, 4, 9]), min_size=1, max_size=3), st.data())
def test_windows_and_fills_match_numpy_and_read_each_chunk_once(tiny, shape, data):
    axes = data.draw(st.permutations(range(len(shape))))[: data.draw(st.integers(max(1, len(shape) - 1), len(shape)))]
    window = data.draw(st.none() | st.tuples(*[st.integers(1, 3 if len(shape) > 2 else 5)] * len(axes)))
    arrays = {name: numbered(shape, data.draw(st.sampled_from(["u1", ">i2", "f8", "c16"]))) for name in "ab"}
    chunks = [[data.draw(st.sampled_from([2, 5])) for _ in shape] for _ in range(data.draw(st.integers(1, 2)))]
    sources = {"a": Counted(arrays["a"], chunks[0]), "b": Counted(arrays["b"], chunks[-1])}
    points = random_points(1, [shape[axis] + 6 for axis in axes], data.draw(st.sampled_from([0, 1, 60]))) - 3
    with te.Engine(memory="512KiB", workers=2) as engine:
        stream = te.gather(sources, points, axes=axes, window=window, outside="fill", fill_value=7, engine=engine)
        found, _ = run_as_explained(stream)
    for name, source in sources.items():
        assert_same(found[name], windows(arrays[name], points, axes, window, 7))
        assert set(source.reads.values()) <= {1}


@pytest.mark.parametrize("in_dask", [False, True])
def test_crowded_buckets_are_divided_again(tiny, scratch, monkeypatch, in_dask):
    monkeypatch.setattr(exchange, "_BUCKETS", (3, 3))
    source, points = Counted(numbered((40, 40)), (8, 8)), random_points(0, (40, 40), 2000)
    points[::2] %= 8
    given = da.from_array(source.data, ((3, 0, 20, 17), 8)) if in_dask else source
    assert_same(te.gather(given, points, engine=tiny).collect(), source.data[tuple(points.T)])
    assert in_dask or set(source.reads.values()) == {1}
    assert not files_under(scratch)


@pytest.mark.parametrize("kind", ["tensor", "dask", "array", "view"])
@pytest.mark.parametrize("window", [None, (2, 6)])
def test_windows_of_other_sources(engine, kind, window):
    data, points = numbered((12, 10), "f4"), random_points(0, (16, 14), 50) - 2
    source = {
        "tensor": lambda: te.asarray(data, engine=engine),
        "dask": lambda: da.from_array(data, ((5, 7), (1, 0, 2, 4, 3))),
        "array": lambda: np.asfortranarray(data),
        "view": lambda: te.open_dense(in_zarr(data.reshape(8, 15), (3, 4))).reshape(12, 10),
    }[kind]()
    stream = te.gather(source, points, window=window, outside="fill", fill_value=-1, engine=engine)
    assert_same(run_as_explained(stream)[0], windows(data, points, (0, 1), window, -1))


def test_windows_of_a_vast_source(engine):
    array = zarr.create_array({}, shape=(2**40, 2**40), chunks=(8, 8), dtype="i2", fill_value=3)
    found = te.gather(array, [[2**40 - 1, -1]], window=2, outside="fill", fill_value=0, engine=engine).collect()
    assert found.tolist() == [[[0, 3], [0, 0]]]


def test_missing_and_far_points_are_outside(engine, tmp_path):
    frame = pd.DataFrame({"i": pd.array([1, None, -(2**63), 0]), "j": [1, 0, 0, np.nan]})
    assert_same(te.gather(np.eye(2), frame, outside="fill", engine=engine).collect(), np.array([1] + [np.nan] * 3))
    (tmp_path / "p.csv").write_text("i,j\n-1,0\n1,1\n0,99\n")
    found = te.gather(np.eye(2), tmp_path / "p.csv", outside="fill", fill_value=5, engine=engine).collect()
    assert found.tolist() == [5, 1, 5]


def test_sorted_points_are_dropped_or_filled(tiny):
    data, points = numbered((20, 20), "f4"), random_points(0, (26, 26), 900) - 3
    source, inside = in_zarr(data, (6, 6)), ((points >= 0) & (points < 20)).all(axis=1)
    for outside, expected in ("drop", distinct(points[inside])), ("fill", distinct(points)):
        coords, values = te.sorted_values(source, points, outside=outside, engine=tiny).collect()
        assert_same(coords, expected)
        assert_same(values, windows(data, expected, (0, 1), None, np.nan))


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        ([[0, 0], [3, 1]], {"window": (2, 2)}, "Row 1: .* axis 0 is 3, so a window of 2 ends beyond"),
        ([[0, -1]], {"window": (2, 2)}, "never negative"),
        ([[0, 0.5]], {"outside": "fill", "fill_value": 0}, "not a whole number"),
        ([[0, 0]], {"window": (2,)}, "each of the 2 indexed axes"),
        ([[0, 0]], {"outside": "drop"}, "raise, fill"),
        ([[0, 0]], {"outside": "fill"}, "has no NaN"),
        ([[0, 0]], {"outside": "fill", "fill_value": 0.5}, "one value of that type"),
        ([[0, 0]], {"fill_value": 0}, 'outside="fill"'),
    ],
)
def test_refusals(engine, points, options, message):
    with pytest.raises(ValueError, match=message):
        te.gather(numbered((4, 4)), points, engine=engine, **options).collect()


def test_damaged_scratch_space_is_noticed(tiny, scratch):
    stream = iter(te.gather(in_zarr(numbered((40, 40)), (8, 8)), random_points(0, (40, 40), 3000), engine=tiny))
    next(stream)
    for path in files_under(scratch):
        path.write_bytes(b"\1" * path.stat().st_size)
    with pytest.raises(te.CorruptionError):
        list(stream)
