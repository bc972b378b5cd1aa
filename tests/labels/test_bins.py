"""Bins of from_table: every row lies in its own bin, or is refused."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensor_engine as te

#: Times in UTC at which a zone's clock was changed, by half an hour, an hour, or a whole day in either direction.
CHANGES = [
    ("America/New_York", "2026-03-08 07:00"),
    ("America/New_York", "2026-11-01 06:00"),
    ("America/Sao_Paulo", "2017-10-15 03:00"),
    ("America/St_Johns", "2006-10-29 02:31"),
    ("Australia/Lord_Howe", "2026-04-04 15:00"),
    ("Australia/Lord_Howe", "2026-10-03 15:30"),
    ("Pacific/Apia", "2011-12-30 10:00"),
    ("Pacific/Kwajalein", "1969-09-30 13:00"),
    ("Asia/Kathmandu", "1985-12-31 18:30"),
    ("UTC", "2610-07-22 12:00"),
    ("Europe/Berlin", "1500-01-01 00:00"),
]


def binned(times, frequency, engine, **options):
    return te.from_table(pd.DataFrame({"time": times}), "time", bins={"time": frequency}, engine=engine, **options)


@settings(max_examples=150)
@given(
    change=st.sampled_from(CHANGES),
    frequency=st.sampled_from(["7min", "45min", "1h", "90min", "5h", "1D", "3D", "W", "MS", "QS-DEC", "YS"]),
    minutes=st.lists(st.integers(-150, 150) | st.integers(-3000, 3000), min_size=1, max_size=12),
)
def test_every_row_lies_in_its_own_bin(engine, change, frequency, minutes):
    zone, instant = change
    times = pd.DatetimeIndex(np.datetime64(instant, "s") + np.array(minutes, "m8[m]"), tz="UTC").tz_convert(zone)
    t = binned(times, frequency, engine)
    starts = t.labels["time"]
    assert starts.is_monotonic_increasing and starts.is_unique and starts[0] <= times.min()
    assert t.todense().tolist() == np.bincount(starts.searchsorted(times, "right") - 1).tolist()
    # Each label is the start of a bin, and no bin lies between two of them.
    inside = starts.append(starts[1:] - pd.Timedelta(1, "s").as_unit("s"))
    assert binned(inside, frequency, engine).todense().tolist() == [2] * (len(starts) - 1) + [1]


def test_a_day_that_was_skipped_has_no_bin(engine):
    times = pd.date_range("2011-12-29 12:00", periods=3, freq="24h", tz="Pacific/Apia")
    labels = binned(times, "1D", engine).labels["time"]
    assert labels.strftime("%d %H").tolist() == ["29 00", "31 00", "01 00"]


@pytest.mark.parametrize("frequency", ["QS-DEC", "YS-JUL", "QS", pd.offsets.YearBegin(), pd.offsets.MonthBegin()])
def test_calendar_frequencies_as_in_resample(engine, frequency):
    times = pd.date_range("2024-02-10", "2026-09-01", 40)
    expected, t = pd.Series(1, times).resample(frequency).sum(), binned(times, frequency, engine)
    assert (t.labels["time"].tolist(), t.todense().tolist()) == (expected.index.tolist(), expected.tolist())


@pytest.mark.parametrize("period", ["W", "W-WED", "Q-NOV", "Y-JUN", "M"])
def test_periods_are_labelled_by_their_start(engine, period):
    times = pd.date_range("1969-02-10", "1971-09-01", 200)
    assert binned(times, period, engine).labels["time"].tolist() == times.to_period(period).unique().start_time.tolist()


def test_times_of_another_unit_than_the_edges(engine):
    times = np.array(["2026-01-01T12", "2610-07-23T12"], "M8[s]")  # In nanoseconds, the second wraps around to 2026.
    with pytest.raises(te.CoordinateError, match="Row 1: 2610-07-23 12:00:00 is outside"):
        binned(times, pd.date_range("2026", periods=4), engine)
    edges = np.array(["1000", "2026-01-02", "9999"], "M8[s]")
    assert binned(pd.date_range("2026", periods=3), edges, engine).todense().tolist() == [1, 2]


@given(
    values=st.lists(st.sampled_from([0, 1, 2, 3, 2**53, 2**53 + 1, 2**63 - 1]), min_size=1),
    edges=st.sets(st.sampled_from([-np.inf, -1, 0.5, 1, 1.2, 1.8, 3, 2.0**53, 1e30]), min_size=2).map(sorted),
    dtype=st.sampled_from(["i8", "u8"]),
)
def test_integers_are_compared_exactly(engine, values, edges, dtype):
    t = te.from_table({"x": np.array(values, dtype)}, "x", bins={"x": edges}, unknown="drop", engine=engine)
    bins = [sum(edge <= value for edge in edges[1:-1]) for value in values if edges[0] <= value <= edges[-1]]
    assert t.todense().tolist() == [bins.count(number) for number in range(len(edges) - 1)]


def test_rows_beyond_the_bins(engine):
    def counts(values, edges=(-180, -90, 0, 90, 180), **options):
        return te.from_table({"lon": values}, "lon", bins={"lon": edges}, engine=engine, **options).todense().tolist()

    with pytest.raises(te.CoordinateError, match="Row 1: 200 is outside.*unknown='drop'.*period={'lon': 360}"):
        counts([10, 200, 350])
    assert counts([10, 200, 350], unknown="drop") == [0, 0, 1, 0]
    assert counts([10, 200, 350], period={"lon": 360}) == [1, 1, 1, 0]
    assert counts([180, -180, 540, -1e-20, -190.5], period={"lon": 360}) == [3, 1, 0, 1]
    assert counts([355.0, 5.0, 100.0, np.inf], (-10, 0, 10), period={"lon": 360}, unknown="drop") == [1, 1]
    for period, message in [({"lon": 180}, "overlap"), ({"lon": 0}, "positive"), ({"lat": 360}, "not among dims")]:
        with pytest.raises(ValueError, match=message):
            counts([10], period=period)
    with pytest.raises(ValueError, match="has none"):
        te.from_table({"lon": [10]}, "lon", period={"lon": 360}, engine=engine)


@pytest.mark.parametrize("option", ["bins", "labels"])
def test_too_many_bins_or_labels_are_refused_at_once(engine, option):
    with pytest.raises(te.BudgetError, match="'x'"):
        te.from_table({"x": [1]}, "x", engine=engine, **{option: {"x": range(10**10)}})
