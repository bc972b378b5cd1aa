"""Whole jobs on a counts matrix the size of a cell atlas, and on one of more than 2**32 entries, in 2 GiB.

Each phase runs once, in a fresh process. Making the input is part of the time of storing it.
"""

import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np

import tensor_engine as te
from benchmarks import floors
from benchmarks.data import Data
from benchmarks.harness import MIB, Contender, arguments, measure, workspace

MEMORY = "2GiB"
GENES, PER_CELL, KINDS = 28_000, 2_000, 24
CHOSEN, COMPONENTS = 2_000, 50
_ROWS = 256


@numba.njit(nogil=True, cache=True)
def _draw(first: int, depths: np.ndarray, rates: np.ndarray, coords: np.ndarray, values: np.ndarray) -> int:
    """Write the entries of some rows, and return their number.

    A cell has an entry if a hash of its place falls below its rate. The lower it falls, the larger the count.
    """
    levels, found, count = np.empty(GENES, np.float32), np.empty(GENES + 1, np.int32), 0
    for row in range(len(depths)):
        own, seed = rates[(first + row) * 7919 % KINDS], np.uint32((first + row + 1) * 0x9E3779B97F4A7C1 >> 20)
        for gene in range(GENES):
            bits = np.uint32((np.uint32(gene) ^ seed) * np.uint32(0x85EBCA6B))
            bits = np.uint32(np.uint32(bits ^ bits >> np.uint32(15)) * np.uint32(0xC2B2AE35) + seed)
            bits = np.uint32(np.uint32(bits ^ bits >> np.uint32(13)) * np.uint32(0x27D4EB2F))
            levels[gene] = own[gene] * depths[row] / np.float32(np.int32(bits >> np.uint32(8) | np.uint32(1)))
        hits = 0
        for gene in range(GENES):
            found[np.uint32(hits)] = gene
            hits += levels[gene] > 1
        for gene in found[:hits]:
            coords[count, 0], coords[count, 1] = first + row, gene
            values[count] = np.int32(np.sqrt(np.sqrt(levels[gene])) + np.float32(0.25))
            count += 1
    return count


def cells(data: Data) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of rows of 24 kinds, with popular columns, uneven depths and about 2,000 entries each."""
    random = np.random.default_rng(0)
    rates = random.permutation(np.arange(1, GENES + 1) ** -0.8) * random.lognormal(0, 0.5, (KINDS, GENES))
    depths = random.lognormal(0, 0.6, data.shape[0]).astype(np.float32)
    for _ in range(12):  # A cell has at most one entry, so popular columns give fewer than their rates.
        rates *= (
            PER_CELL
            / np.minimum(1, rates[:4, None] * np.quantile(depths, np.arange(0.5, 40) / 40)[:, None]).sum(2).mean()
        )
    rates = (rates * 2**24).astype(np.float32)
    for first in range(0, data.shape[0], _ROWS):
        coords, values = np.empty((_ROWS * GENES, 2), np.int32), np.empty(_ROWS * GENES, np.float32)
        count = _draw(first, depths[first : first + _ROWS], rates, coords, values)
        yield coords[:count], values[:count]


def new_engine(data: Data) -> te.Engine:
    return te.Engine(memory=MEMORY, scratch=data / "scratch", progress=False)


def store(data: Data) -> None:
    """Generate and store the counts. Also add up each row and column with NumPy, for the checks."""
    rows, columns = [], np.zeros(GENES)

    def summed() -> Iterator[Any]:
        for coords, values in cells(data):
            rows.append(
                np.add.reduceat(
                    values, coords[:, 0].searchsorted(np.arange(coords[0, 0], coords[-1, 0] + 1, dtype="i4"))
                )
            )
            np.add(columns, np.bincount(coords[:, 1], values, GENES), out=columns)
            yield coords, values

    with new_engine(data) as engine:
        te.from_blocks(summed(), data.shape, store=data / "counts", engine=engine)
    np.savez(data / "sums.npz", np.concatenate(rows), columns)


def logged(data: Data, engine: te.Engine) -> Any:
    counts = te.open(data / "counts", engine=engine)
    return np.log1p(counts.map_stored(np.multiply, 1e4 / np.load(data / "totals.npy")))


def totals(data: Data) -> None:
    with new_engine(data) as engine:
        np.save(data / "totals.npy", te.open(data / "counts", engine=engine).sum(axis=1, keepdims=True).todense())


def choose(data: Data) -> None:
    with new_engine(data) as engine:
        np.save(data / "chosen.npy", np.sort(np.argsort(logged(data, engine).var(axis=0).todense())[-CHOSEN:]))


def components(data: Data) -> None:
    with new_engine(data) as engine:
        result = te.pca(logged(data, engine)[:, np.load(data / "chosen.npy")], COMPONENTS, seed=0)
    # The variance of the scores is found from the entries again, and not from the decomposition.
    some = result.scores[:, [0, -1]].var(axis=0, ddof=1, dtype=np.float64)
    np.testing.assert_allclose(some, result.explained_variance[[0, -1]], 1e-3)


def transpose(data: Data) -> None:
    with new_engine(data) as engine:
        te.open(data / "counts", engine=engine).T.save(data / "turned")


def reduce(data: Data) -> None:
    """Compute the row and column sums of the transposed tensor in one pass, and check them."""
    with new_engine(data) as engine, np.load(data / "sums.npz") as expected:
        turned = te.open(data / "turned", engine=engine)
        sums = te.persist(*(turned.sum(axis=axis, dtype=np.float64) for axis in (0, 1)))
        for found, wanted in zip(sums, expected.values(), strict=True):
            np.testing.assert_array_equal(found.todense(), wanted)


def nbytes(folder: str) -> int:
    with suppress(FileNotFoundError):  # Scratch files come and go.
        return sum(file.stat().st_size for file in floors.files_of(folder))
    return 0


def run(phases: list[Callable[[Data], None]], folder: Path, entries: int) -> None:
    warm_up, data = (Data(folder / str(count), (count // PER_CELL, GENES), count) for count in (5 * 10**6, entries))
    print("\n| phase | s | ns an entry | peak MiB | scratch MiB | stored MiB |\n|---|---|---|---|---|---|")
    for phase in phases:
        scratch, done = [0], threading.Event()

        def watch(sizes: list[int] = scratch, done: threading.Event = done) -> None:
            while not done.wait(2):
                sizes.append(nbytes(data / "scratch"))

        threading.Thread(target=watch, daemon=True).start()
        result = measure(Contender(phase.__name__, phase), warm_up, data)
        done.set()
        count, made = te.open(data / "counts").nnz, {store: "counts", transpose: "turned"}.get(phase, "none")
        sizes = " | ".join(f"{each / MIB:,.0f}" for each in (result.peak, max(scratch), nbytes(data / made)))
        print(f"| {phase.__name__} | {result.seconds:.1f} | {result.seconds / count * 1e9:.1f} | {sizes} |", flush=True)
    print(f"\nThat was {data.shape[0]:,} x {GENES:,} with {count:,} entries, and the checks passed.")
    for each in warm_up, data:
        shutil.rmtree(each.folder)


def main() -> None:
    options = arguments(__doc__, 2.6e9, ["atlas", "long"])
    with workspace(options.folder) as folder:
        if "atlas" in options.jobs:
            run([store, totals, choose, components], folder, options.entries)
        for count in (10**8, options.entries * 17 // 10) if "long" in options.jobs else ():
            run([store, transpose, reduce], folder, count)


if __name__ == "__main__":
    main()
