"""Shuffled epochs: CSR batches from a stored tensor, and dense batches from a record file.

annbatch (which needs Python 3.12) and torch are left out where they are not installed.
"""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import scipy.sparse
import zarr

import tensor_engine as te
from benchmarks.data import Data, count_rows
from benchmarks.harness import Contender, arguments, compare, reading, workspace

MEMORY = "512MiB"
BATCH = 1024
WIDTH, PER_ROW = 20_000, 200
FEATURES = 256
CLASSES = 100


def make_counts(folder: Path, entries: int, *, for_annbatch: bool) -> Data:
    """Store skewed counts, with about `PER_ROW` entries in a row."""
    matrix = scipy.sparse.vstack(list(count_rows((entries // PER_ROW, WIDTH), entries * 8 // 7)), "csr")
    data = Data(folder, matrix.shape, matrix.nnz)
    te.asarray(matrix).save(data / "tensor")
    if for_annbatch:  # The copy is sharded and compressed as annbatch recommends.
        attributes = {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": data.shape}
        group = zarr.create_group(data / "anndata", attributes=attributes)
        group.create_array("indptr", data=matrix.indptr)
        codec = zarr.codecs.BloscCodec(cname="lz4", clevel=3, shuffle="shuffle")
        for name in "indices", "data":
            layout = {"chunks": (256 * PER_ROW,), "shards": (2**13 * PER_ROW,)}
            group.create_array(name, data=getattr(matrix, name), compressors=codec, **layout)
    return data


def csr_loader(data: Data, order: str = "shuffle", memory: str = MEMORY) -> te.JointLoader:
    tensor = te.open(data / "tensor", engine=te.Engine(memory=memory))
    return te.JointLoader([tensor], batch_size=BATCH, order=order, seed=0, sparse_format="csr")


def scan(data: Data) -> Iterator:
    yield from te.open(data / "tensor", engine=te.Engine(memory=MEMORY)).blocks()


def csr_epoch(order: str, data: Data) -> Iterator:
    return ((batch.rows, batch.inputs[0]) for batch in csr_loader(data, order))


def annbatch_epoch(rows: int, chunks: int, data: Data) -> Iterator:
    import annbatch
    import anndata

    zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    options = {"chunk_size": rows, "preload_nchunks": chunks, "rng": np.random.default_rng(0)}
    loader = annbatch.Loader(batch_size=BATCH, shuffle=True, return_index=True, preload_to_gpu=False, **options)
    loader.add_dataset(anndata.io.sparse_dataset(zarr.open_group(data / "anndata", mode="r")))
    return ((batch["index"], batch["X"]) for batch in loader)


def scanned_sums(blocks: Iterator, data: Data) -> list:
    sums = np.zeros(data.shape[0])
    for coords, values in blocks:
        np.add.at(sums, coords[:, 0], coords[:, 1] * values.astype(float))
    return [(sums,)]


def batch_sums(batches: Iterator, data: Data) -> list:
    """Return for each row the sum of its values times their columns. It is exact, and counts a repeated row twice."""
    sums = np.zeros(data.shape[0])
    for rows, matrix in batches:
        matrix = np.asarray(matrix) if hasattr(matrix, "numpy") else matrix
        np.add.at(sums, np.asarray(rows, np.int64), matrix @ np.arange(data.shape[1], dtype=float))
    return [(sums,)]


def make_records(folder: Path, count: int) -> Data:
    """Write a file of records, each of which has its own number as its label."""
    data, random = Data(folder, (count, FEATURES), count), np.random.default_rng(0)
    with open(data / "records", "wb") as file:
        for start in range(0, count, 2**13):
            records = random.integers(0, 256, (min(2**13, count - start), FEATURES + 1)).astype(np.float32)
            records[:, -1] = start + np.arange(len(records))
            records.tofile(file)
    return data


def records(data: Data) -> te.RecordDataset:
    return te.RecordDataset.from_file(data / "records", FEATURES, (), "float32")


def record_loader(data: Data, memory: str = MEMORY) -> te.JointLoader:
    dataset, engine = records(data), te.Engine(memory=memory)
    return te.JointLoader([dataset.features], outputs=[dataset.labels], batch_size=BATCH, seed=0, engine=engine)


def record_epoch(memory: str, data: Data) -> Iterator:
    return ((batch.outputs[0], batch.inputs[0]) for batch in record_loader(data, memory))


def torch_epoch(workers: int, data: Data) -> Iterator:
    """Return an epoch from torch's DataLoader as it is commonly used, where it collates single samples."""
    from torch.utils.data import DataLoader

    start = {"multiprocessing_context": "fork"} if workers else {}
    loader = DataLoader(records(data), BATCH, shuffle=True, num_workers=workers, **start)
    return ((labels, features) for features, labels in loader)


def torch_batched_epoch(data: Data) -> Iterator:
    """Return an epoch from torch's DataLoader at its fastest, where a batch is one indexing of a memory map."""
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler

    table = np.asarray(np.memmap(data / "records", np.float32, "r", shape=(data.count, FEATURES + 1)))
    sampler = BatchSampler(RandomSampler(range(data.count)), BATCH, drop_last=False)
    return ((batch[:, -1], batch[:, :-1]) for batch in DataLoader(table, batch_size=None, sampler=sampler))


def mixing(title: str, loaders: dict[str, te.JointLoader], count: int) -> None:
    """Print how many classes a batch holds if the rows are stored class after class."""
    print(f"\n{title}, in {CLASSES} classes\n\n| | classes in a batch | effective classes |\n|---|---|---|")
    uniform = te.JointLoader([np.arange(count)], batch_size=BATCH, seed=0)
    for name, loader in {**loaders, "in memory": uniform}.items():
        shares = [np.unique(b.rows * CLASSES // count, return_counts=True)[1] / len(b.rows) for b in loader]
        entropy = np.mean([-(share * np.log(share)).sum() for share in shares])
        print(f"| {name} | {np.mean(list(map(len, shares))):.1f} | {np.exp(entropy):.1f} |", flush=True)


def main() -> None:
    options = arguments(__doc__, 2e8, ["csr", "records", "mixing"])
    budgets = "16MiB", "64MiB", MEMORY
    with workspace(options.folder) as folder:
        if {"csr", "mixing"} & {*options.jobs}:
            has_peer = "csr" in options.jobs and bool(find_spec("annbatch") and find_spec("zarrs"))
            sizes = {"few counts": 10**6, "counts": options.entries}
            warm_up, data = (make_counts(folder / name, n, for_annbatch=has_peer) for name, n in sizes.items())
            title = f"{data.shape[0]:,} x {WIDTH:,} with {data.count:,} entries"
            contenders = reading(
                ["tensor"],
                Contender("sequential scan: blocks()", scan, scanned_sums),
                Contender("JointLoader, shuffle", partial(csr_epoch, "shuffle"), batch_sums),
                Contender("JointLoader, sequential", partial(csr_epoch, "sequential"), batch_sums),
            )
            if has_peer:  # Its window is as large as the loader's, which is faster than its default.
                peer = partial(annbatch_epoch, 512, 128)
                contenders.append(Contender("annbatch, 128 x 512 rows", peer, batch_sums, reads=["anndata"]))
            if "csr" in options.jobs:
                compare(f"CSR batches of {BATCH} from {title}, at {MEMORY}", contenders, warm_up, data, options.rounds)
            if "mixing" in options.jobs:
                mixing(title, {memory: csr_loader(data, memory=memory) for memory in budgets}, data.shape[0])
        if {"records", "mixing"} & {*options.jobs}:
            warm_up = make_records(folder / "few records", 5000)
            data = make_records(folder / "records", min(2**24, options.entries // PER_ROW))
            title = f"{data.count:,} records of {FEATURES} float32 and a label"
            contenders = [Contender(f"JointLoader, {m}", partial(record_epoch, m), batch_sums) for m in budgets[:0:-1]]
            if find_spec("torch"):
                contenders += [
                    Contender(f"DataLoader, {n} workers", partial(torch_epoch, n), batch_sums) for n in (0, 2)
                ]
                contenders.append(Contender("DataLoader, whole batches from a memmap", torch_batched_epoch, batch_sums))
            if "records" in options.jobs:
                compare(
                    f"Batches of {BATCH} from {title}", reading(["records"], *contenders), warm_up, data, options.rounds
                )
            if "mixing" in options.jobs:
                mixing(title, {memory: record_loader(data, memory) for memory in budgets}, data.count)


if __name__ == "__main__":
    main()
