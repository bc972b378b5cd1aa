"""The Engine: its memory budget and scratch space, and running tasks on dask."""

from tensor_engine.runtime.budget import Lease, Need, Stay, format_size
from tensor_engine.runtime.engine import Engine, resolve_engine
from tensor_engine.runtime.graphs import Evaluator, Graph
from tensor_engine.runtime.job import Job
from tensor_engine.runtime.scratch import Area
from tensor_engine.runtime.task import Task

__all__ = [
    "Area",
    "Engine",
    "Evaluator",
    "Graph",
    "Job",
    "Lease",
    "Need",
    "Stay",
    "Task",
    "format_size",
    "resolve_engine",
]
