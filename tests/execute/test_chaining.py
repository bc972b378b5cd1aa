"""Scans that are read in turn, against the same scans merged."""

import itertools

import numpy as np

from tensor_engine.execute.chaining import Chained
from tensor_engine.execute.sort.merge import Merged
from tensor_engine.model import Block, Field, KeySpace, Schema
from tensor_engine.runtime import Job, Lifetime
from tensor_engine.store import Target, write_list


def test_every_key_range_matches_a_merge(engine):
    schema, lists = Schema.of(KeySpace((16,)), Field(np.dtype("u4"))), [[], [1, 2], [3], [], [6, 8, 11], [12, 15]]
    with Job(engine) as job:
        task, arrays = job.local_task(), [np.array(keys, "u4") for keys in lists]
        scans = [write_list(task, [Block(keys, keys)], schema, Target(Lifetime.JOB)) for keys in arrays]
        for low, high in itertools.product(range(17), [*range(17), None]):
            found, merged = (
                [key for block in scan.narrow(1, 14).narrow(low, high).read(task) for key in block.values.tolist()]
                for scan in (Chained(schema, scans, [0, 1, 3, 4, 5, 12]), Merged(schema, scans, None))
            )
            assert found == merged
