"""From a log of events with string ids to similar items and CP factors, with a day appended.

    python events.py [HISTORY NEW_DAY]

Each is Parquet or CSV, or a folder or pattern of those, with the columns time, user and item. Without arguments, both
are generated.
"""

import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import tensor_engine as te


def generated(count=100_000):
    """Four weeks in which people buy office goods on weekdays, games at weekends, and ever more for the garden."""
    random, days, parts = np.random.default_rng(0), pd.date_range("2026-03-02", periods=28), []
    rates = pd.DataFrame({"office": days.weekday < 5, "game": days.weekday > 4, "garden": days.day}) + 0.1
    for kind in rates:
        time = random.choice(days, count, p=rates[kind] / rates[kind].sum())
        users = [f"user-{n}" for n in random.choice(random.integers(0, 3000, 500), count)]
        items = [f"{kind}-{n}" for n in random.geometric(0.05, count)]
        seconds = pd.to_timedelta(random.integers(0, 86_400, count), "s")
        parts.append(pd.DataFrame({"time": time + seconds, "user": users, "item": items}))
    log = pd.concat(parts, ignore_index=True)
    log[log.time < days[-1]].to_parquet("history.parquet")
    log[log.time >= days[-1]].to_parquet("new-day.parquet")
    return "history.parquet", "new-day.parquet"


paths = sys.argv[1:] or generated()
with te.Engine(memory="1GiB") as engine:
    history, day = (te.from_table(path, ["time", "user", "item"], bins={"time": "1D"}, engine=engine) for path in paths)
    events = history.save("events.tensor", overwrite=True)
    model = te.cp_als(events, 3, nonnegative=True, starts=2, seed=0)

    # The new day and new ids go to the end of their axes, so the next fit can start from this one.
    events = events.append(day, commit_id=paths[1])
    model = te.cp_als(events, 3, nonnegative=True, init=model)

    # The cosine of two items' columns. Each row of the product is cut down to its best three as it is made.
    counts = events.sum("time").persist()
    unit = counts / counts.norm(axis="user", keepdims=True)
    neighbours, cosines = te.argtopk(unit.T @ unit, 3, exclude="diagonal")

items, factors = model.labels["item"], model.to_xarray().sortby("time")
figure, ax = plt.subplots(figsize=(12, 4), layout="constrained")
for component, item in enumerate(model.factors[2].argmax(axis=0)):
    similar = ", ".join(items[neighbours[item][neighbours[item] >= 0]])
    ax.plot(factors.time, factors.time_factor[:, component], label=f"{items[item]} ({similar})")
ax.set(ylabel="factor of time", title=f"Three patterns in {events.shape[1]:,} users and {len(items):,} items")
figure.legend(title="leading item (its neighbours)", loc="outside right upper")
figure.savefig("events.png")
