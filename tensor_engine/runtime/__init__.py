"""The Engine: its memory budget and scratch space, and running tasks on dask."""

from tensor_engine.runtime.budget import Lifetime, MinMemory, Reservation, format_size
from tensor_engine.runtime.collections import Chunk, Collection, computed, portable_shuffles
from tensor_engine.runtime.engine import Engine, resolve_engine
from tensor_engine.runtime.fingerprints import NO_ORIGIN, Fingerprints, Origin, attributes, cells_checksum, digest
from tensor_engine.runtime.function_contents import NotFingerprintable, code_and_values, is_ours, pure_name
from tensor_engine.runtime.job import MIN_PARTITION, Job, partition_size
from tensor_engine.runtime.journal import Journal, Work
from tensor_engine.runtime.partition import Partition, grouped
from tensor_engine.runtime.records import Records
from tensor_engine.runtime.resumed_outputs import Output, is_unfinished_output, kept_output, note_input
from tensor_engine.runtime.schedulers import Scheduler, connect
from tensor_engine.runtime.scratch import ScratchDir
from tensor_engine.runtime.scratch_file import ScratchFile
from tensor_engine.runtime.shares import BudgetShare, DriverShare, RoomShare, Share, TaskShare
from tensor_engine.runtime.spilling import KeptBytes, Spiller
from tensor_engine.runtime.task import BLOCK_ENTRIES, Task, batch_length
from tensor_engine.runtime.watches import Watch, content_checksum
