"""The peak memory of operations on a stored tensor, beside the promise of 1.1 times the budget."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import zarr

import tensor_engine as te
from benchmarks import data as make
from benchmarks.data import Data
from benchmarks.harness import MIB, Contender, arguments, measure, workspace
from benchmarks.stored import new_store

SHAPE, BUDGETS = (20011, 5003, 1009), (16, 128)

OPERATIONS = {
    "transpose": lambda t, data: t.T,
    "t + flipped t": lambda t, data: t + t[::-1],
    "variance over axis 0": lambda t, data: t.var(axis=0),
    "argmax over axis 1": lambda t, data: t.argmax(axis=1),
    "times its sum over axis 0": lambda t, data: t * t.sum(axis=0),
    "times a matrix on disk": lambda t, data: t * zarr.open_array(data / "dense"),
    "index array on axis 1": lambda t, data: t[:, np.arange(SHAPE[1]) * 7 % SHAPE[1]],
    "sparse product, one heavy key": lambda t, data: (column := t[:, :, 0].reshape(-1, 1)[: 10**7]) @ column.T,
    "product with a dense vector": lambda t, data: t @ np.ones(SHAPE[2]),
}


def prepare(folder: Path, count: int) -> Data:
    data = Data(folder, SHAPE, count)
    te.from_coords(make.points(SHAPE, count), np.float32(1), SHAPE, store=data / "tensor")
    make.write_source(data / "dense", SHAPE[1:], (256, 256))
    return data


def run(name: str, budget: int, data: Data) -> None:
    with te.Engine(memory=budget * MIB, scratch=data.folder, progress=False) as engine:
        OPERATIONS[name](te.open(data / "tensor", engine=engine), data).save(store := new_store(data))
    shutil.rmtree(store)


def main() -> None:
    options = arguments(__doc__, 5e6)
    with workspace(options.folder) as folder:
        warm_up, data = prepare(folder / "warm-up", 300_000), prepare(folder / "data", options.entries)
        print(f"Peak MiB beyond the idle process, for {data.count:,} entries in {SHAPE}\n")
        print("| |" + "".join(f" at {budget} MiB |" for budget in BUDGETS) + "\n|---|" + "---|" * len(BUDGETS))
        for name in OPERATIONS:
            runs = [measure(Contender(name, partial(run, name, budget)), warm_up, data) for budget in BUDGETS]
            print(
                f"| {name} |" + "".join(f" {each.peak / MIB:.0f} ({each.seconds:.1f} s) |" for each in runs), flush=True
            )


if __name__ == "__main__":
    main()
