"""Sort, join, store and compute on sparse tensors that are larger than memory.

The names in ``__all__`` are public, and all others are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tensor_engine import graph
from tensor_engine.api.creation import eye, full, ones, random, zeros
from tensor_engine.api.dense import open_dense
from tensor_engine.api.factorize import cp_als, linear_operator, mttkrp, pca, svd, tucker
from tensor_engine.api.from_table import from_table
from tensor_engine.api.sparse import asarray, from_blocks, from_coords, open, vacuum, verify
from tensor_engine.api.sparse_tensor import SparseTensor
from tensor_engine.api.streams import gather, sorted_coords, sorted_values
from tensor_engine.errors import (
    BudgetError,
    ConflictError,
    CoordinateError,
    CorruptionError,
    DuplicateError,
    FormatError,
    TensorEngineError,
)
from tensor_engine.runtime import Engine
from tensor_engine.sources import DenseTensor
from tensor_engine.tensor import Stream, TableStream
from tensor_engine.tensor.arranging import diff, pad, repeat, roll, take, tril, triu, unstack
from tensor_engine.tensor.choosing import argtopk, split, topk
from tensor_engine.tensor.functions import align, concatenate, einsum, matmul, persist, stack, tensordot, where
from tensor_engine.tensor.products import dot, kron, outer, vecdot
from tensor_engine.tensor.quantiles import median, nanmedian, nanpercentile, nanquantile, percentile, quantile
from tensor_engine.tensor.ranking import rank, rank_test
from tensor_engine.tensor.searching import argwhere, nonzero, unique_counts, unique_values

if TYPE_CHECKING:
    from tensor_engine.api.formats import read, write
    from tensor_engine.api.sampling import sample
    from tensor_engine.api.scattering import scatter
    from tensor_engine.api.training import read_checkpoint, read_finalfusion, write_checkpoint, write_finalfusion
    from tensor_engine.loaders import JointLoader, RecordDataset

__version__ = "0.1.0"

__all__ = [
    "BudgetError",
    "ConflictError",
    "CoordinateError",
    "CorruptionError",
    "DenseTensor",
    "DuplicateError",
    "Engine",
    "FormatError",
    "JointLoader",
    "RecordDataset",
    "SparseTensor",
    "Stream",
    "TableStream",
    "TensorEngineError",
    "align",
    "argtopk",
    "argwhere",
    "asarray",
    "concatenate",
    "cp_als",
    "diff",
    "dot",
    "einsum",
    "eye",
    "from_blocks",
    "from_coords",
    "from_table",
    "full",
    "gather",
    "graph",
    "kron",
    "linear_operator",
    "matmul",
    "median",
    "mttkrp",
    "nanmedian",
    "nanpercentile",
    "nanquantile",
    "nonzero",
    "ones",
    "open",
    "open_dense",
    "outer",
    "pad",
    "pca",
    "percentile",
    "persist",
    "quantile",
    "random",
    "rank",
    "rank_test",
    "read",
    "read_checkpoint",
    "read_finalfusion",
    "repeat",
    "roll",
    "sample",
    "scatter",
    "sorted_coords",
    "sorted_values",
    "split",
    "stack",
    "svd",
    "take",
    "tensordot",
    "topk",
    "tril",
    "triu",
    "tucker",
    "unique_counts",
    "unique_values",
    "unstack",
    "vacuum",
    "vecdot",
    "verify",
    "where",
    "write",
    "write_checkpoint",
    "write_finalfusion",
    "zeros",
]

# Most programs need few of these, so their modules are imported on first use.
_DEFERRED = {
    "api.formats": ["read", "write"],
    "api.sampling": ["sample"],
    "api.scattering": ["scatter"],
    "api.training": ["read_checkpoint", "read_finalfusion", "write_checkpoint", "write_finalfusion"],
    "loaders": ["JointLoader", "RecordDataset"],
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name: str) -> Any:
        for module, names in _DEFERRED.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f"{__name__}.{module}"), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
