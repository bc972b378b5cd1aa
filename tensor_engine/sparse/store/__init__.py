"""Stored tensors: their files, versions and upkeep. docs/format.md describes what is written."""

from tensor_engine.sparse.store.append import append
from tensor_engine.sparse.store.snapshot import Snapshot
from tensor_engine.sparse.store.upkeep import vacuum, verify
from tensor_engine.sparse.store.versions import Store
from tensor_engine.sparse.store.writing import part_length, publish

__all__ = ["Snapshot", "Store", "append", "part_length", "publish", "vacuum", "verify"]
