"""A labelled log that gets a day at a time: what an append costs as the store grows, and what corrections cost.

`--entries` is the number of rows in a day. Users and items are popular by a power law, so new ones come every day.
"""

import shutil
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import tensor_engine as te
from benchmarks.data import Data, Popularity
from benchmarks.harness import MIB, Contender, arguments, measure, workspace
from benchmarks.labels import identifiers
from benchmarks.stored import seconds

DAYS, USERS, ITEMS = 300, 200_003, 50_021
FIRST_DAY = np.datetime64("2026-01-01")
SMALL_MEMORY = 64 * MIB
build = partial(te.from_table, dims=["time", "user", "item"], bins={"time": "1D"})


def days(rows: int, ids: str) -> Iterator[Any]:
    random = np.random.default_rng(0)
    users, items = Popularity(USERS, random), Popularity(ITEMS, random)
    for day in range(DAYS + 1):
        columns = {"user": users.draw(rows), "item": items.draw(rows)}
        if ids == "text":
            columns = {name: identifiers(f"{name}-", numbers) for name, numbers in columns.items()}
        yield pa.table({"time": FIRST_DAY + day + random.integers(0, 86_400, rows).astype("m8[s]"), **columns})


def appends(store: str, rows: int, ids: str) -> None:
    """Time daily appends, a correction and an erasure.

    Each append opens the store, and has a commit id. Its batch is built beforehand.
    """
    tables = days(rows, ids)
    build(next(tables), store=store)

    def append(batch: te.SparseTensor, **options: Any) -> None:
        te.open(store).append(batch, **options)

    times = [seconds(append, batch := build(table), commit_id=str(day)) for day, table in enumerate(tables)]
    whole, stored = te.align(build(pa.concat_tables(days(rows, ids))), te.open(store))
    assert whole.shape == te.open(store).shape and not (whole != stored).any()
    correction = seconds(append, batch, replace={"time": FIRST_DAY + DAYS})
    erasure = seconds(te.open(store).delete, user=stored.labels["user"][0])
    medians = (statistics.median(times[start : start + 30]) for start in (0, 135, 270))
    figures = " | ".join(f"{1e3 * each:.0f}" for each in (*medians, statistics.mean(times), correction, erasure))
    print(f"| {ids} | {stored.nnz:,} | {figures} |")


def _update(data: Data) -> None:
    with te.Engine(memory=SMALL_MEMORY, scratch=data.folder, progress=False) as engine:
        t = te.open(data / "store", engine=engine)
        batch = build({"time": [FIRST_DAY - 1], "user": ["new"], "item": [0]}, engine=engine)
        t = t.append(batch, commit_id="early").delete(user="user-00000001")
        t = t.append(batch, replace={"time": [FIRST_DAY - 1, FIRST_DAY]})
        assert t.shape[1] == data.shape[1] and t.drop(user="new").sum() == data.count - data.shape[1] - 2


def _many_users(folder: Path, count: int) -> Data:
    """Store a log in which each of `count` users has a row on each of three days."""
    data, rows = Data(folder, (3, count, 1), 3 * count), np.arange(3 * count)
    table = {"time": FIRST_DAY + rows // count, "user": identifiers("user-", rows % count), "item": rows * 0}
    build(table, store=data / "store")
    return data


def main() -> None:
    options = arguments(__doc__, 5e4)
    with workspace(options.folder) as folder:
        print("\n| ids | entries | appends 1-30, ms | 136-165 | 271-300 | mean of all | replace | delete |")
        for ids in ("text", "integers"):
            appends(str(folder / ids), options.entries, ids)
            shutil.rmtree(folder / ids)
        data = _many_users(folder / "data", 100 * options.entries)
        run = measure(Contender("tensor_engine", _update), _many_users(folder / "warm-up", 20_000), data)
        print(f"\nUpdates of {data.shape[1]:,} users: {run.seconds:.1f} s, peak {run.peak / MIB:.0f} of 64 MiB")


if __name__ == "__main__":
    main()
