"""The shares into which memory is divided. No other module takes a fraction of a budget.

Code asks for the bytes of a share, as in ``TaskShare.BATCH.of(task.memory)``, and divides those by what one of its
items costs. The section on memory in docs/architecture.md shows which shares are in use at once and what they add up
to. A test compares its table with this module.
"""

from fractions import Fraction


class Share(Fraction):
    """A fraction of some amount of memory."""

    def __init__(self, numerator: int, denominator: int) -> None:
        self._terms = numerator, denominator  # Fraction's own properties are slow, and a plan asks for many shares.

    def of(self, memory: int) -> int:
        """Return this fraction of `memory`, in bytes."""
        return memory * self._terms[0] // self._terms[1]


class BudgetShare:
    """Constants for the fractions of an engine's memory limit that go to tasks, to data held in memory and so on."""

    #: All running tasks together get this, in equal amounts.
    TASKS = Share(1, 2)
    #: Running tasks and held data together get this. The rest is for one job's driver, and for the allocator.
    PLANNED = Share(23, 25)
    #: The driver gets this if no other job is open.
    ONE_DRIVER = Share(1, 16)
    #: The drivers of all open jobs together get this.
    DRIVERS = Share(1, 8)
    #: The allocator can waste this much under several jobs, as measured with 8 threads and 80 streams.
    HEAP_HOLES = Share(3, 10)

    #: This is for held data that waits for the next task, or for the caller.
    HELD_IN_TRANSIT = Share(21, 50)
    #: This is for held data that is needed until its job ends.
    HELD_FOR_JOB = Share(3, 10)
    #: This is for held data that is needed as long as a tensor is referenced.
    HELD_FOR_TENSORS = Share(1, 10)
    #: This is for operands and factors that a process holds whole. They count as data that is held for a job.
    OPERANDS = Share(1, 4)

    #: A task keeps this much working memory when it also needs room for something large, such as a chunk.
    MIN_WORKING = Share(1, 32)
    #: CP adds up whole factors in each task only if this much working memory is left to all tasks together.
    BESIDE_FACTOR_SUMS = Share(1, 16)
    #: CP begins from singular vectors only if this much working memory is left to all tasks together.
    BESIDE_SPECTRAL_START = Share(1, 8)
    #: A task fills a Gram matrix only if this much is left for reading the tensor.
    BESIDE_GRAM_MATRIX = Share(1, 4)


class TaskShare:
    """Constants for the fractions of one task's working memory that each kind of buffer or data may take."""

    #: This is for the entries that are worked on at once, with their temporaries.
    BATCH = Share(1, 8)
    #: This is for data in flight: the blocks, rows or bytes that were just read, or are about to be written.
    BLOCK = Share(1, 16)
    #: This is for data in flight that grows several times over while it is converted, as labels and table rows do.
    SMALL_BLOCK = Share(1, 32)
    #: This is for output that waits to be sent to one file.
    OUTPUT = Share(1, 8)
    #: This is for a step that needs more than a batch: making requests or lines of text, or sorting within rows.
    LARGE_BATCH = Share(1, 4)
    #: This is for a chunk of text. Parsing irregular text with short cells takes 48 times its size, or the whole task.
    TEXT_CHUNK = Share(1, 48)

    #: This is for what a task gathers as its result: a sort's run, accumulators, or entries with their labels.
    COLLECTED = Share(1, 2)
    #: A sort or a spool gets at least this much when several of them share a pass.
    MIN_BUFFER = Share(1, 64)
    #: This is for the loaded blocks of the sorted runs that a task reads as its input.
    CURSORS = Share(1, 4)
    #: This is for the loaded blocks of the sorted runs in a task that only merges and writes.
    MERGE_CURSORS = Share(3, 5)
    #: This is for a fibre that is held whole. It is declared as a need of the task, and so reduces its working memory.
    FIBRE = Share(1, 2)
    #: This is for the dictionaries in which labels are given codes.
    DICTIONARIES = Share(3, 5)
    #: This is for one segment of a sorted run of labels. A task reads up to one extra segment from every run.
    LABEL_SEGMENT = Share(1, 2048)

    #: This is for points, the values or factor rows that are fetched for them, and the cursors that they come from.
    POINTS = Share(3, 4)
    #: This is for the chunks of one slab, in a task that holds those in place of the slab's points.
    SLAB_CHUNKS = Share(1, 2)
    #: A slab may take at most this much when one task has the memory of all. The rest is for its cursors and a batch.
    LARGEST_SLAB = Share(5, 8)
    #: This is for the requests of an exchange, with their answers.
    REQUESTS = Share(3, 5)
    #: This is for the chunks that are read side by side to answer requests, or that dask computes for a task.
    CHUNKS = Share(1, 4)

    #: A partition of a flow has this many entries for each byte of memory. Its input may be waiting in memory too.
    FLOW_LENGTH = Share(1, 64)
    #: Work whose results are below this share of all tasks' memory is not kept for resuming, as it is quicker to redo.
    BRIEF_WORK = Share(1, 128)


class DriverShare:
    """Constants for the fractions of an engine's memory limit that work in the caller's thread may take."""

    #: This is for data in flight, such as a stretch of labels, a line of text or an array of indices.
    BLOCK = Share(1, 16)
    #: This is for a batch of results on its way to a file, a device or the caller, and for other small things.
    SMALL_BLOCK = Share(1, 32)
    #: This is for one chunk of an array whose chunks the engine chooses.
    CHUNK = Share(1, 64)
    #: This limits a line of libsvm text under a large budget. Parsing a line takes many times its size.
    LIBSVM_LINE = Share(1, 512)
    #: This is for the labels that are read and converted at once.
    BATCH = Share(1, 8)
    #: The driver has this much working memory when it does the work of a task, such as parsing or looking up labels.
    WORKING = Share(1, 4)
    #: This is for a slab of a dense source that is read in row-major order.
    SLAB = Share(1, 5)

    #: This is for whatever must be held for all the labels of an axis at once.
    LABELS = Share(1, 2)
    #: This is for the labels that are held whole while a tensor is listed as rows.
    ROW_LABELS = Share(1, 6)
    #: This is for records that grow with the work: the runs of a sort, the open jobs, or the footer of a Parquet file.
    BOOKKEEPING = Share(1, 4)
    #: This is for one chunk of a dask array that is given to the caller.
    DASK_CHUNK = Share(1, 2)

    #: This is for one of a loader's windows of rows. One is in use while the next is read.
    WINDOW = Share(1, 5)
    #: This limits the size of a row that a loader takes. Such a row has a window to itself.
    LARGEST_ROW = Share(1, 4)
    #: This is for the copies of a loader's data on a device that does not tell how much memory it has.
    DEVICE = Share(1, 2)


class RoomShare:
    """Constants for the fractions of an engine's currently free memory that certain kinds of data may take."""

    #: This is for input that is parsed or coded once and then read again. Larger input goes to scratch from the start.
    INPUT = Share(1, 2)
    #: This is for the requests and answers of an exchange. Larger ones go to scratch from the start.
    EXCHANGE = Share(3, 4)
    #: A job's driver gets this much of the room that the drivers of other open jobs have left.
    LATER_DRIVER = Share(1, 4)


class MachineShare:
    """Constants for how much of the memory of a machine, a container or a dask worker an engine's budget may take."""

    #: The default budget takes at most this much.
    DEFAULT_BUDGET = Share(2, 5)
    #: This is the largest budget that a worker accepts. dask pauses a worker at four fifths of its limit.
    WORKER_BUDGET = Share(3, 5)
