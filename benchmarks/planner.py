"""Calculate what building a very large tensor on a cluster would take, without sorting anything.

Run, block and part lengths, the fan-in, merge groups and windows come from the engine's own planning code, given sizes
only. The entries are taken to be distinct, uniform and incompressible, which is the worst case for space and requests.
With `--check`, a small build runs on a local cluster and S3 server instead, and its requests are counted there.
"""

import argparse
import math
import pickle
import tracemalloc
import uuid
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import zarr

import tensor_engine as te
from benchmarks.harness import workspace
from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.execute.spool import writing_length
from tensor_engine.model.block import Field, Schema
from tensor_engine.model.duplicates import duplicates_aggregator
from tensor_engine.model.space import KeySpace
from tensor_engine.runtime import budget
from tensor_engine.runtime.budget import MinMemory, format_size
from tensor_engine.runtime.schedulers import Cluster, cluster_window
from tensor_engine.storage import LocalStorage
from tensor_engine.storage.objects import UPLOAD_CHUNK_BYTES
from tensor_engine.store import manifest as documents
from tensor_engine.store.blocks import writer
from tensor_engine.store.blocks.layout import PartLayout
from tensor_engine.store.blocks.parts import StoredPart
from tensor_engine.store.manifest import PART_FORMAT, Layer, Manifest
from tensor_engine.store.snapshot import describe_parts

SPACE, DTYPE = KeySpace((10**7, 10**6, 10**5)), np.dtype("float32")
SUMS, STORED = Schema.of(SPACE, *duplicates_aggregator("sum", SPACE, DTYPE).fields), Schema.of(SPACE, Field(DTYPE))
_SAMPLE = 2000  # This many descriptors are really made, to find the size of one.


@dataclass
class Plan:
    runs: int
    passes: int = 1
    in_flight: int = 0
    requests: float = 0
    scratch: float = 0
    manifest: int = 0
    part_list: float = 0
    driver: float = 0


def _descriptors() -> tuple[float, float, float]:
    """Return the bytes of one part's descriptor: in the driver, while it is committed, and in the list of parts."""
    fields = PartLayout(STORED), 2**24, SPACE.cells // 2, SPACE.cells - 1, 2**15, 2**32 - 1
    sent = [
        pickle.dumps(StoredPart(LocalStorage("s"), f"{'x' * 53}/{uuid.uuid4().hex}", *fields)) for _ in range(_SAMPLE)
    ]
    tracemalloc.start()
    parts = list(map(pickle.loads, sent))
    held = tracemalloc.get_traced_memory()[0]
    listed = len(documents.dump(describe_parts(parts)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return held / _SAMPLE, peak / _SAMPLE, listed / _SAMPLE


def _written(job: Any, nbytes: float, block: int, entries: float, length: float, files: int) -> tuple[int, float]:
    """Return the parts and the requests with which tasks of `length` entries of `nbytes` each write to object
    storage.
    """
    longest = min(writer._PART_BLOCKS * block, job.memory // 8 // nbytes + block)
    if files == 1:  # The index of a run's part is kept short.
        longest = min(longest, block * max(32, block * SUMS.entry_bytes // (40 * PartLayout(SUMS).index_width)))
    parts = math.ceil(entries / length) * math.ceil(min(entries, length) / longest)
    shards = min(files, 2)
    pieces = math.ceil(entries * nbytes / parts / shards / max(UPLOAD_CHUNK_BYTES, job.memory // 32))
    # An upload in pieces is begun and completed, and a part in scratch space is deleted.
    return parts, parts * (files + (files == 1) + shards * (pieces + 1) * (pieces > 1))


def plan(count: int, workers: int, threads: int, memory: int, packing: float = 1) -> Plan:
    """Calculate the cost of a build of `count` entries. `packing` is the share of their bytes that they take
    in files.
    """
    shares = budget.divide(memory, threads, MinMemory())
    job: Any = SimpleNamespace(
        budget=memory,
        memory=shares.working,
        parallel=workers * shares.threads,
        scheduler=Cluster,
        room=lambda lifetime: 0,
    )
    sorter = Sorter(job, SUMS, None, count, plain=True)
    block, nbytes = sorter.block_length, SUMS.entry_bytes * packing
    held, committing, listed = _descriptors()
    runs = [float(sorter.run_length)] * math.ceil(count / sorter.run_length)
    result = Plan(len(runs), in_flight=cluster_window(job.parallel), scratch=count * nbytes)
    parts, result.requests = _written(job, nbytes, block, count, sorter.run_length, 1)
    most_parts = parts

    def reads(entries: float, depth: int, length: float, is_last: bool) -> float:
        """Return the requests that it takes to read some runs.

        A task reads the index and the blocks of each part that it meets. Planning reads indexes, and maybe keys.
        """
        own, tasks = parts * entries / count, math.ceil(entries / length)
        met = own + (tasks - 1) * depth
        span = max(1, sorter.request_bytes(depth, is_last) // (block * nbytes))
        blocks = entries / block / met + (tasks > 1)
        surveys = own + is_last * (min(job.parallel, tasks, 256) - 1) * depth
        keys = entries / block if length / 2 / depth < block else 0
        return met * (1 + max(1, blocks / span + (span - 1) / span / 2)) + surveys + keys

    while groups := sorter.merge_groups([1] * len(runs)):
        merged, total = [], sum(runs[: sum(groups)])
        length, made = sorter.merge_length(int(total)), 0
        for size in groups:
            merged.append(sum(runs[:size]))
            runs = runs[size:]
            written, requests = _written(job, nbytes, block, merged[-1], length, 1)
            result.requests += reads(merged[-1], size, length, False) + requests
            made += written
        # A group's input goes once the whole group is merged.
        twice, before = min(total, merged[0] + result.in_flight * length), parts
        parts += made - round(before * total / count)
        result.scratch = max(result.scratch, (count + twice) * nbytes)
        most_parts = max(most_parts, int(max(before, parts) * (1 + twice / count)))
        runs, result.passes = merged + runs, result.passes + 1

    loaded = len(runs) * (2 * block + sorter.request_bytes(len(runs), True) // SUMS.entry_bytes)
    length, files = writing_length(job, count, loaded), len(PartLayout(STORED, PART_FORMAT).files)
    stored, requests = _written(job, STORED.entry_bytes * packing, writer.BLOCK_ENTRIES, count, length, files)
    result.requests += reads(count, len(runs), length, True) + requests
    result.driver = max(most_parts * held, parts * held + stored * committing)
    ends = [size - 1 for size in SPACE.shape]
    layer = Layer("x" * 45, 2**32 - 1, count, writer.BLOCK_ENTRIES, list(SPACE.shape), "replace", ends, ends)
    token = uuid.uuid4().hex
    identity, content = (1, token, None, 1767225600.123456), (list(SPACE.shape), DTYPE.name, "00000000", count, None)
    manifest = Manifest(*identity, *content, [layer], [], None, axes=None, store_id=token, duplicates="sum")
    result.manifest, result.part_list = len(manifest.dump()), stored * listed
    return result


def check(count: int, memory: str) -> None:
    """Run a small build, and print its counted and calculated requests. This needs the tests' S3 server."""
    from tests.storage.s3 import serving
    from tests.support import local_client

    random = np.random.default_rng(0)
    with workspace(None) as folder, serving() as server, local_client(folder) as client:
        points = random.integers(0, SPACE.shape, (count, SPACE.ndim), np.int32)
        coords = zarr.create_array(folder / "coords", data=points, chunks=(2**13, SPACE.ndim), compressors=None)
        values = zarr.create_array(
            folder / "values", data=random.random(count, DTYPE), chunks=(2**13,), compressors=None
        )
        server.new_bucket()
        options = {"storage_options": server.options}
        with te.Engine(
            memory=memory, scratch=f"{server.url}/scratch", scheduler=client, progress=False, **options
        ) as engine:
            tensor = te.from_coords(coords, values, SPACE.shape, store=f"{server.url}/t", engine=engine, **options)
        counted, storage = Counter(method for method, _ in server.requests), server.storage()
        nbytes = sum(storage.size(name) for name in storage.walk("t")) / tensor.nnz
    # A run's keys lie further apart than the result's, by about a byte.
    expected = plan(count, 2, 1, budget.parse_memory(memory), (nbytes + 1) / SUMS.entry_bytes)
    print(f"{count:,} entries at {memory}: {expected.runs} runs and {expected.passes} passes")
    print(f"calculated {expected.requests:,.0f} requests, counted {counted.total():,}: {dict(counted)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", default="8GiB", help="the budget of a worker")
    parser.add_argument("--threads", type=int, default=4, help="of a worker")
    parser.add_argument("--check", type=lambda text: int(float(text)), metavar="ENTRIES")
    options = parser.parse_args()
    if options.check:
        return check(options.check, options.memory)
    heads = (
        "entries, workers, runs, merge passes, tasks in flight, requests, scratch, manifest, part list, driver memory"
    )
    print(f"| {heads.replace(', ', ' | ')} |\n" + "|---" * 10 + "|")
    for power in (10, 11, 12):
        for workers in (10, 100, 1000):
            p = plan(10**power, workers, options.threads, budget.parse_memory(options.memory))
            counts = f"1e{power} | {workers:,} | {p.runs:,} | {p.passes} | {p.in_flight:,} | {p.requests / 1e6:.1f} M"
            print(f"| {counts} | {' | '.join(map(format_size, (p.scratch, p.manifest, p.part_list, p.driver)))} |")


if __name__ == "__main__":
    main()
