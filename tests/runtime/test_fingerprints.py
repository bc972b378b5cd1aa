"""Inputs that differ in any way never have one fingerprint, so resuming never gives the result of another input."""

import datetime
import enum
import functools
import operator
import os
import pickle
import sys

import fsspec
import h5py
import numpy as np
import pandas as pd
import polars as pl
import pytest

import tensor_engine as te
from tensor_engine.algorithms.factors import Factor
from tensor_engine.runtime import Fingerprints, NotFingerprintable
from tensor_engine.storage import File
from tests.runtime.reruns import Runs
from tests.support import assert_same

DAYS = pd.date_range("2026-01-01", periods=3)


@pytest.fixture
def runs(tiny, scratch, monkeypatch):
    return Runs(scratch, monkeypatch)


def changed(value, **attributes):
    for name, each in attributes.items():
        setattr(value, name, each)
    return value


def long_array(middle):
    return np.where(np.arange(5000) == 2500, middle, 0)


#: Each makes two values that differ in one detail, from 0 and from 1.
DETAILS = {
    "index": lambda i: pd.Series([1.0, 2.0], [["EUR", "USD"], ["USD", "EUR"]][i]),
    "index name": lambda i: pd.Series([1.0]).rename_axis("ab"[i]),
    "attrs": lambda i: changed(pd.Series([1.0]), attrs={"scale": i}),
    "frame attrs": lambda i: changed(pd.DataFrame({"a": [1]}), attrs={"scale": i}),
    "attribute": lambda i: changed(pd.Series([1.0]), scale=i),
    "name of columns": lambda i: pd.DataFrame({"a": [1]}).rename_axis(columns="ab"[i]),
    "frequency": lambda i: pd.DatetimeIndex(list(DAYS), freq=["D", None][i]),
    "numbers as objects": lambda i: pd.Series([[1, 1.0][i], 2.0], dtype=object),
    "missing text": lambda i: pd.Series(["a", [None, np.nan][i]], dtype=object),
    "string storage": lambda i: pd.Series(["a"], dtype=pd.StringDtype(["python", "pyarrow"][i])),
    "zone": lambda i: DAYS.tz_localize("UTC").tz_convert(["UTC", "Asia/Tokyo"][i]),
    "unit": lambda i: DAYS[0].as_unit(["s", "ns"][i]),
    "fill value": lambda i: np.ma.MaskedArray([1, 2], [True, False], fill_value=i),
    "dtype metadata": lambda i: np.zeros(2, np.dtype("i1", metadata={"scale": i})),
    "sign of NaN": lambda i: [float("nan"), -float("nan")][i],
    "factor": lambda i: [np.full((2, 2), i).view(Factor)],
    "keyword of a method": lambda i: operator.methodcaller("clip", max=long_array(i)),
    "polars categories": lambda i: pl.DataFrame({"a": ["x"]}, {"a": [pl.Categorical, pl.Enum(["x"])][i]}),
}


@pytest.mark.parametrize("name", DETAILS)
def test_each_detail_counts(name):
    first, again, second = (Fingerprints()(DETAILS[name](i)) for i in (0, 0, 1))
    assert first == again != second


def test_a_type_counts_the_same_after_it_was_kept():
    values = np.dtype("i8"), np.float32(1), np.arange(3), np.dtype([("a", "u1")])
    assert Fingerprints()(pickle.loads(pickle.dumps(values))) == Fingerprints()(values)
    assert len({Fingerprints()(value) for value in (np.int8(1), np.uint8(1), np.True_, 1, True)}) == 5


def test_what_may_hold_more_than_can_be_seen_has_no_fingerprint():
    class Mode(enum.Enum):
        FAST = 1

    class Money(np.float64):
        pass

    class Zone(datetime.tzinfo):
        pass

    readers = [te.open]
    for value in (
        Mode.FAST,
        Money(1),
        datetime.datetime(2026, 1, 1, tzinfo=Zone()),
        pd.offsets.CustomBusinessDay(holidays=["2026-01-01"]),
        pd.Series([0, 1], dtype="Sparse[int]"),
        lambda v: v * readers[0]("t").nnz,
        lambda v, read=te.open: v * read("t").nnz,
        functools.partial(lambda read, v: v * read("t").nnz, te.open),
    ):
        with pytest.raises(NotFingerprintable):
            Fingerprints()(value)


def test_a_function_of_a_series_whose_index_changed_is_computed_again(runs, tmp_path):
    def program(engine, currencies):
        rates = pd.Series([2.0, 3.0], currencies)
        return (
            te.asarray(np.eye(3), engine=engine).map_stored(lambda v: v * rates["EUR"]).save(tmp_path / "t").todense()
        )

    runs.killed(functools.partial(program, currencies=["EUR", "USD"]))
    assert_same(runs.finished(functools.partial(program, currencies=["USD", "EUR"])), 3 * np.eye(3))


def write_points(path, shift):
    """The files for all shifts have one size, and the same first and last rows."""
    points = np.zeros((3000, 1), int)
    points[1500] = shift
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["points"] = points
    else:
        np.save(path, points) if path.suffix == ".npy" else np.savetxt(path, points, "%d")


@pytest.mark.parametrize("is_in_place", [False, True])
@pytest.mark.parametrize("suffix", [".csv", ".npy", ".h5"])
def test_an_input_of_equal_size_and_modification_time_is_read_again(runs, tmp_path, suffix, is_in_place):
    write_points(path := tmp_path / f"points{suffix}", 1)

    def program(engine):
        return te.from_coords(path, 1, (3,), store=tmp_path / "t", engine=engine).todense().tolist()

    runs.killed(program)
    before = path.stat()
    write_points(new := path if is_in_place else tmp_path / f"new{suffix}", 2)
    os.utime(new, ns=(before.st_atime_ns, before.st_mtime_ns))
    new.replace(path)
    assert path.stat().st_size == before.st_size
    assert runs.finished(program) == [2999, 0, 1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which file is mapped")
def test_a_file_that_was_replaced_after_it_was_mapped_has_no_fingerprint(tmp_path):
    write_points(tmp_path / "a.npy", 1)
    mapped = np.load(tmp_path / "a.npy", "r")
    assert Fingerprints()(mapped)
    write_points(tmp_path / "b.npy", 2)
    (tmp_path / "b.npy").replace(tmp_path / "a.npy")
    with pytest.raises(NotFingerprintable, match="replaced after it was mapped"):
        Fingerprints()(mapped)


def test_a_url_needs_an_etag(monkeypatch):
    info = {"size": 5, "mtime": 17.0}
    monkeypatch.setattr(type(fsspec.filesystem("memory")), "info", lambda *arguments: info)
    with pytest.raises(NotFingerprintable, match="no ETag"):
        Fingerprints()(File("memory://points.csv"))
    info["ETag"] = "abc"
    assert Fingerprints()(File("memory://points.csv"))
