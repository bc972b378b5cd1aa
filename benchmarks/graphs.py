"""Graph algorithms on a stored graph with hubs, at 512 MiB, beside python-graphblas and scipy in memory."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

import tensor_engine as te
from benchmarks.data import Data, Popularity
from benchmarks.harness import Contender, arguments, compare, workspace
from benchmarks.stored import new_engine

MEAN_DEGREE, DAMPING, TOL = 20, 0.85, 1e-6
_BLOCK = 2**22


def edge_blocks(nodes: int, count: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield blocks of directed edges. The same few nodes have many in both directions, and a few edges come twice."""
    ends = Popularity(nodes, np.random.default_rng(0))
    for start in range(0, count, _BLOCK):
        length = min(_BLOCK, count - start)
        yield np.stack([ends.draw(length), ends.draw(length)], axis=1), np.ones(length, np.float32)


def prepare(folder: Path, count: int) -> Data:
    data = Data(folder, (count // MEAN_DEGREE,) * 2, count)
    graph = te.from_blocks(edge_blocks(data.shape[0], count), data.shape, store=data / "graph")
    scipy.sparse.save_npz(data / "graph.npz", graph.tocsr(), compressed=False)
    return data


def engine_runs(name: str, data: Data) -> np.ndarray:
    with new_engine(data) as engine:
        return getattr(te.graph, name)(te.open(data / "graph", engine=engine))


@functools.cache
def in_scipy(data: Data) -> Any:
    """Load the graph with float64 values, which scipy would otherwise convert in each call."""
    return scipy.sparse.load_npz(data / "graph.npz").astype(np.float64)


def scipy_pagerank(data: Data) -> np.ndarray:
    matrix, nodes = in_scipy(data), data.shape[0]
    totals, ranks, change = matrix @ np.ones(nodes), np.full(nodes, 1 / nodes), np.inf
    shares, turned = np.divide(DAMPING, totals, out=totals, where=totals > 0), matrix.T
    while change >= TOL:
        old, ranks = ranks, turned @ (ranks * shares)
        ranks += (1 - ranks.sum()) / nodes
        change = np.abs(np.subtract(old, ranks, out=old), out=old).sum()
    return ranks


def scipy_components(data: Data) -> np.ndarray:
    return scipy.sparse.csgraph.connected_components(in_scipy(data), connection="weak")[1]


def least_positions(numbers: np.ndarray, data: Data) -> Iterator[list[np.ndarray]]:
    yield [np.unique(numbers, return_index=True)[1][numbers]]


@functools.cache
def in_graphblas(data: Data) -> Any:
    import graphblas as gb

    gb.ss.config["nthreads"] = len(os.sched_getaffinity(0))
    matrix = gb.io.from_scipy_sparse(scipy.sparse.load_npz(data / "graph.npz"))
    return matrix.apply(gb.unary.one[bool]).new()


def graphblas_triangles(data: Data) -> np.ndarray:
    """Count each node's triangles, by sorting the nodes by degree and taking two masked products."""
    import graphblas as gb

    matrix = in_graphblas(data)
    both = matrix.ewise_add(matrix.T, gb.monoid.any).new()
    order = both.reduce_rowwise(gb.agg.count).new().to_dense(fill_value=0).argsort(kind="stable")
    up = gb.select.triu(both[order, order].new(), 1).new()
    plus_pair = gb.semiring.plus_pair[np.int64]
    first = plus_pair(up @ up.T).new(mask=up.S)
    last = plus_pair(up @ up).new(mask=up.S)
    sums = first.reduce_rowwise(), first.reduce_columnwise(), last.reduce_columnwise()
    counts = np.empty(len(order), np.int64)
    counts[order] = sum(each.new().to_dense(fill_value=0) for each in sums)
    return counts


def as_it_is(result: np.ndarray, data: Data) -> Iterator[list[np.ndarray]]:
    yield [result]


#: For each job: its share of the edges, its function, its peer, and the tolerance of their answers.
JOBS = {
    "triangles": (
        0.3,
        "triangles",
        Contender("python-graphblas in memory", graphblas_triangles, as_it_is, in_graphblas),
        0,
    ),
    "pagerank": (1, "pagerank", Contender("scipy in memory", scipy_pagerank, as_it_is, in_scipy), 1e-9),
    "components": (
        1,
        "connected_components",
        Contender("scipy in memory", scipy_components, least_positions, in_scipy),
        0,
    ),
}


def main() -> None:
    options = arguments(__doc__, 1e8, JOBS)
    with workspace(options.folder) as folder:
        made = functools.cache(lambda count: prepare(folder / str(count), count))
        for job in options.jobs:
            share, name, peer, tolerance = JOBS[job]
            ours = Contender("tensor_engine", functools.partial(engine_runs, name), as_it_is, reads=["graph"])
            count = int(options.entries * share)
            # The warm-up has enough nodes for keys of 64 bits, so that it loads the same kernels.
            compare(f"{job}, {count:,} edges", [ours, peer], made(1_400_000), made(count), options.rounds, tolerance)


if __name__ == "__main__":
    main()
