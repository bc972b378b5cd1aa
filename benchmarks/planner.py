"""What building a very large tensor on a cluster would take. Calculated: nothing is sorted.

Run, block and part lengths, the fan-in, merge groups and windows come from the engine's own planning code, given sizes
only. The entries are taken to be distinct, uniform and incompressible, which is the worst case for space and requests.
"""

import argparse
import math
import pickle
import tracemalloc
import uuid
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from tensor_engine.execute.sort.sorter import Sorter
from tensor_engine.model.block import Field, Schema
from tensor_engine.model.duplicates import duplicates_aggregator
from tensor_engine.model.space import KeySpace
from tensor_engine.runtime import budget
from tensor_engine.runtime.budget import MinMemory, format_size
from tensor_engine.runtime.schedulers import Cluster, cluster_window
from tensor_engine.storage import LocalStorage
from tensor_engine.storage.objects import UPLOAD_PART_BYTES
from tensor_engine.store import manifest as documents
from tensor_engine.store.blocks import writer
from tensor_engine.store.blocks.layout import PartLayout
from tensor_engine.store.blocks.parts import StoredPart
from tensor_engine.store.manifest import FORMAT, Layer, Manifest
from tensor_engine.store.snapshot import describe_parts
from tensor_engine.store.writing import part_length

SPACE, DTYPE = KeySpace((10**7, 10**6, 10**5)), np.dtype("float32")
SUMS, STORED = Schema.of(SPACE, *duplicates_aggregator("sum", SPACE, DTYPE).fields), Schema.of(SPACE, Field(DTYPE))
_SAMPLE = 2000  # descriptors that are really made, to find the size of one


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
    """Per part: the bytes of its descriptor in the driver, of that while it is committed, and in the list of parts."""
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


def _parts(job: Any, schema: Schema, block: int, entries: float, length: float) -> int:
    """Those that tasks of `length` entries write to object storage."""
    longest = min(writer._PART_BLOCKS * block, job.memory // 8 // schema.entry_bytes + block)
    return math.ceil(entries / length) * math.ceil(min(entries, length) / longest)


def plan(count: int, workers: int, threads: int, memory: int) -> Plan:
    shares = budget.divide(memory, threads, MinMemory())
    job: Any = SimpleNamespace(
        budget=memory,
        memory=shares.working,
        parallel=workers * shares.threads,
        scheduler=Cluster,
        room=lambda lifetime: 0,
    )
    sorter = Sorter(job, SUMS, None, count, plain=True)
    block, files, arrays = sorter.block_length, len(PartLayout(SUMS).files), 1
    held, committing, listed = _descriptors()
    runs = [float(sorter.run_length)] * math.ceil(count / sorter.run_length)
    result = Plan(len(runs), in_flight=cluster_window(job.parallel), scratch=count * SUMS.entry_bytes)
    parts = most_parts = _parts(job, SUMS, block, count, sorter.run_length)
    # A put for each file, more for the pieces of large ones, and one request that deletes a part.
    result.requests = parts * (files + 1) + count * (SUMS.entry_bytes + STORED.entry_bytes) / UPLOAD_PART_BYTES

    def reads(entries: float, depth: int, length: float) -> float:
        """Each task reads an index and a partly wasted block of each run. Planning reads indexes, and maybe keys."""
        surveyed = entries / block if length / 8 / depth < block else 0
        return arrays * entries / block + math.ceil(entries / length) * depth * (arrays + 2) + surveyed

    while groups := sorter.merge_groups([1] * len(runs)):
        merged, total = [], sum(runs[: sum(groups)])
        length, before = sorter.merge_length(int(total)), parts
        for size in groups:
            merged.append(sum(runs[:size]))
            runs = runs[size:]
            written = _parts(job, SUMS, block, merged[-1], length)
            result.requests += reads(merged[-1], size, length) + written * (files + 1)
            parts += written - before * merged[-1] / count
        result.requests += total * SUMS.entry_bytes / UPLOAD_PART_BYTES
        # A group's input goes once the whole group is merged.
        twice = min(total, merged[0] + result.in_flight * length)
        result.scratch = max(result.scratch, (count + twice) * SUMS.entry_bytes)
        most_parts = max(most_parts, max(before, parts) * (1 + twice / count))
        runs, result.passes = merged + runs, result.passes + 1

    length = part_length(job, count)
    stored = _parts(job, STORED, writer._BLOCK_ENTRIES, count, length)
    result.requests += reads(count, len(runs), length) + stored * len(PartLayout(STORED, FORMAT).files)
    result.driver = max(most_parts * held, parts * held + stored * committing)
    ends = [size - 1 for size in SPACE.shape]
    layer = Layer("x" * 45, 2**32 - 1, count, writer._BLOCK_ENTRIES, list(SPACE.shape), "replace", ends, ends)
    identity = 1, uuid.uuid4().hex, None, 1767225600.123456
    manifest = Manifest(*identity, list(SPACE.shape), DTYPE.name, "00000000", count, None, [layer], [], None)
    result.manifest, result.part_list = len(manifest.dump()), stored * listed
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--memory", default="8GiB", help="the budget of a worker")
    parser.add_argument("--threads", type=int, default=4, help="of a worker")
    options = parser.parse_args()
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
