"""SparseTensor: building it, its stored versions and its operations."""

from tensor_engine.sparse.build import Destination, Recipe, destination, from_intake, from_stream
from tensor_engine.sparse.from_arrays import array_entries, differs
from tensor_engine.sparse.store import Snapshot, Store, vacuum, verify
from tensor_engine.sparse.tensor import SparseTensor, joined, required

__all__ = [
    "Destination",
    "Recipe",
    "Snapshot",
    "SparseTensor",
    "Store",
    "array_entries",
    "destination",
    "differs",
    "from_intake",
    "from_stream",
    "joined",
    "required",
    "vacuum",
    "verify",
]
