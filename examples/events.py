"""Keep a daily log of events in a store, and compute rolling counts and ranked recommendations from it.

Each file is Parquet or CSV, with the columns time, user and item. Without any files, a log is generated.
"""

import argparse
from datetime import timedelta

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import tensor_engine as te


def generate(count=30_000):
    """Write five weeks of purchases: office goods on weekdays, games at weekends, and ever more for the garden."""
    random, days, parts = np.random.default_rng(0), pd.date_range("2026-03-02", periods=35), []
    rates = pd.DataFrame({"office": days.weekday < 5, "game": days.weekday > 4, "garden": np.arange(35) / 35}) + 0.4
    for kind in rates:
        time = random.choice(days, count, p=rates[kind] / rates[kind].sum())
        time += random.integers(0, 86_400, count).astype("m8[s]")
        users = [f"user-{n}" for n in random.choice(random.integers(0, 8000, 2000), count)]
        items = [f"{kind}-{n}" for n in random.geometric(0.04, count)]
        parts.append(pd.DataFrame({"time": time, "user": users, "item": items}))
    log = pd.concat(parts, ignore_index=True)
    day = log.time.dt.floor("D")
    files = {"history.parquet": log[day < days[-4]]} | {
        f"{each.date()}.parquet": log[day == each] for each in days[-4:]
    }
    files["2026-04-03.parquet"] = pd.concat([log[day == "2026-04-03"]] * 2)  # This day was delivered twice.
    for path, rows in (files | {"corrected.parquet": log[day == "2026-04-03"]}).items():
        rows.to_parquet(path, index=False)
    return [*files, "--corrected", "corrected.parquet", "--erase", log.user[0]]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="*", help="the history, and then a file for each further day")
parser.add_argument("--corrected", help="a file whose days replace the stored ones")
parser.add_argument("--erase", help="a user to remove from the store")
args = parser.parse_args()
if not args.files:
    args = parser.parse_args(generate())

# --8<-- [start:build]
engine = te.Engine(memory="1GiB")


def read(path):
    return te.from_table(path, ["time", "user", "item"], bins={"time": "1D"}, engine=engine)


events = read(args.files[0]).save("events.tensor", orders=["user"], overwrite=True)
for path in args.files[1:]:
    events = events.append(read(path), commit_id=path)
# --8<-- [end:build]
delivered = events.sum(("user", "item")).to_pandas()

# --8<-- [start:correct]
if args.corrected:
    corrected = read(args.corrected)
    events = events.append(corrected, replace={"time": corrected.labels["time"]}, commit_id=args.corrected)
if args.erase:
    events = events.delete(user=args.erase)
    te.vacuum("events.tensor", older_than=timedelta(0))
# --8<-- [end:correct]

# --8<-- [start:rolling]
weekly_events = events.sum("user").rolling(time="7D").sum()
weekly_users = events.rolling(time="7D").sum().count_nonzero("user")
# --8<-- [end:rolling]

# --8<-- [start:recommend]
used = events.sum("time").persist()
unit = used / used.norm(axis="user", keepdims=True).clip(min=1)
similar = te.topk(unit.T @ unit, 20, exclude="diagonal")
best = te.topk(used @ similar, 5, exclude=used)

table = best.to_table().to_pandas().set_axis(["user", "item", "score"], axis="columns")
table["rank"] = table.groupby("user").score.rank(method="first", ascending=False).astype(int)
table.sort_values(["user", "rank"]).to_parquet("recommendations.parquet", index=False)
# --8<-- [end:recommend]

figure, (left, middle, right) = plt.subplots(1, 3, figsize=(13, 3.8), width_ratios=[3, 3, 2], layout="constrained")
delivered.plot(ax=left, color="crimson", linestyle="--", label="as delivered", legend=True)
events.sum(("user", "item")).to_pandas().plot(ax=left, label="as corrected", legend=True)
left.set(xlabel="", ylim=0, title="Events on each day")

leading = weekly_events[-1].to_pandas().nlargest(5).index
weekly_users.sel(item=leading).to_pandas().plot(ax=middle, xlabel="", title="Distinct users in the last 7 days")

user = table.user.iloc[0]
table[table.user == user].sort_values("score").plot.barh("item", "score", ax=right, legend=False)
right.set(xlabel="score", ylabel="", title=f"Recommended to {user}")
figure.savefig("events.png")
