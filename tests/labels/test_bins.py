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


def longitudes(engine, first=-180, **options):
    """Return bins of 30 degrees, each of which holds the number of its left edge from 0 to 330, plus 1."""
    frame = pd.DataFrame({"lon": np.arange(0, 360, 30), "n": np.arange(0, 360, 30) + 1})
    bins = {"lon": np.arange(first, first + 361, 30)}
    return te.from_table(frame, "lon", "n", bins=bins, period={"lon": 360}, engine=engine, **options)


@pytest.mark.parametrize("first", [-180, 0])
def test_selections_go_round_with_the_period(engine, tmp_path, first):
    longitudes(engine, first, store=tmp_path / "t")
    t = te.open(tmp_path / "t", engine=engine)
    for value in (-190, -10, 0, 180, 350, 360, 725.5):
        assert t.sel(lon=value) == t.sel(lon=[value]).sum() == value % 360 // 30 * 30 + 1
    for ends, expected in [
        ((-40, 10), [300, 330, 0]),
        ((320, 10), [300, 330, 0]),
        ((170, 190), [150, 180]),
        ((170, -170), [150, 180]),
        ((200, 250), [180, 210, 240]),
        ((0, 360), list(range(0, 360, 30))),
    ]:
        assert (t.sel(lon=slice(*ends)).todense() - 1).tolist() == expected
    assert t.sel(lon=slice(None, first + 360)).shape == t.sel(lon=slice(-np.inf, np.inf)).shape == (12,)
    assert t.flip().sel(lon=slice(70, 10)).todense().tolist() == [61, 31, 1]
    assert t.coarsen(lon=2).sum().sel(lon=[-10, 350]).todense().tolist() == [632, 632]
    assert te.diff(t.sel(lon=slice(100, 200))).todense().tolist() == [30] * 3
    batch = te.from_table({"lon": [350]}, "lon", bins={"lon": t.labels["lon"]}, period={"lon": 360}, engine=engine)
    assert t.append(batch, replace={"lon": slice(340, 10)}).sum() == t.sum() - 331 - 1 + 1


@pytest.mark.parametrize("edges", [[0, 90, 180], [0, 0.05, 0.1], pd.date_range("2026", periods=3, tz="Asia/Tokyo")])
def test_the_last_edge_selects_the_last_bin(engine, tmp_path, edges):
    t = te.from_table(pd.DataFrame({"k": edges}), "k", bins={"k": edges}, engine=engine, store=tmp_path / "t")
    assert t.sel(k=edges[-1]) == t.sel(k=[edges[-1]]).sum() == t.sel(k=slice(edges[-1], None)).sum() == 2
    with pytest.raises(KeyError, match="is not a label"):
        t[:1].sel(k=edges[1])


def test_intervals_as_bins(engine):
    def counts(bins):
        return te.from_table({"x": [0, 1, 1.5]}, "x", bins={"x": bins}, engine=engine).todense().tolist()

    assert counts(pd.interval_range(0, 2, closed="left")) == [1, 2]
    for bins in (pd.interval_range(0, 2), pd.IntervalIndex.from_tuples([(0, 1), (2, 3)], "left")):
        with pytest.raises(ValueError, match="Give their edges.*closed='left'"):
            counts(bins)


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_a_time_selects_the_bin_that_holds_it(engine, zone):
    t = binned(pd.DatetimeIndex(["2026-03-02", "2026-03-10", "2026-03-11", "2026-03-31"], tz=zone), "W", engine)
    for time in ("2026-03-15", "2026-03-09 10:00", pd.Timestamp("2026-03-15 23:59:59.5", tz=zone)):
        assert t.sel(time=time) == 2 and t.sel(time=[time, "2026-03-08"]).todense().tolist() == [2, 1]
        assert t.drop(time=time).sum() == 2
    for time in ("2026-04-06", ["2026-03-01"], "2026-04"):
        with pytest.raises(KeyError, match="is not a label"):
            t.sel(time=time)


def test_windows_do_not_run_across_gaps(tiny):
    days = binned(pd.date_range("2026-03-01", periods=70, tz="America/New_York"), "1D", tiny)
    sizes = te.from_table({"time": np.arange(70)}, "time", bins={"time": range(71)}, engine=tiny)
    for t in (days, sizes):
        assert t.flip().coarsen(time=7).sum().todense().tolist() == [7] * 10 and not te.diff(t).any()
        for gap in (1, 32, 33, 68):
            holed = t.drop(time=np.arange(70) == gap)
            for call in (te.diff, lambda t: t.coarsen(time=69), lambda t: t.flip().coarsen(time=69)):
                with pytest.raises(ValueError, match="not its neighbour.*with_labels"):
                    call(holed)
        assert holed.with_labels({"time": holed.labels["time"]}).coarsen(time=69).sum().sum() == 69
        assert t.sel(time=np.arange(70) % 7 < 5).coarsen(time=5).sum().todense().tolist() == [5] * 10


def test_concatenating_adds_the_empty_bins_between(engine):
    frame = pd.DataFrame({"time": pd.to_datetime([f"2026-01-0{day}" for day in "12589"]), "user": list("abbca")})

    def build(rows):
        return te.from_table(rows, ["user", "time"], bins={"time": "1D"}, engine=engine)

    whole, parts = build(frame), [build(frame[rows]) for rows in (slice(2), slice(0), slice(2, 3), slice(3, 5))]
    found = te.concatenate(parts, "time", keys=list("pqrs"))
    assert found.labels["time"].equals(whole.labels["time"]) and np.array_equal(found.todense(), whole.todense())
    assert found.annotations["time"].source.astype(object).fillna("-").tolist() == list("pp--r--ss")
    assert np.concatenate([part.sum("user") for part in parts]).shape == (5,)
    assert te.concatenate([whole[:, :2], whole[:, 5:]], "time").shape == (3, 6)
    assert te.concatenate(parts[::-1], "time").shape == (3, 5)
